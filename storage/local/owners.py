"""One owner for each run, across runtimes: a lock on one byte of a file in the store's folder."""

import os
from collections.abc import Iterable
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from affidavit.contracts.names import RunKey
from affidavit.storage import failures
from affidavit.storage.locks import LockFile

FILE_NAME = "owners.lock"
_IN_USE = 0
"""The byte that each runtime with the file open holds a shared lock on."""


class Owners:
    """The locks of one runtime. Calls come one at a time, from any thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: LockFile | None = None

    def claim(self, key: RunKey) -> bool:
        with failures.refusing(self._folder, failures.write_refusal):
            self._file = self._file or _opened(self._folder / FILE_NAME)
            return self._file.try_lock(_offset(key), 1)

    def release(self, key: RunKey) -> None:
        if self._file is not None:
            self._file.unlock(_offset(key), 1)

    def close(self) -> None:
        """The last runtime to close removes the file."""
        if (file := self._file) is not None:
            self._file = None
            with closing(file), suppress(OSError):
                if file.try_lock(_IN_USE, 1):
                    (self._folder / FILE_NAME).unlink()


def _opened(path: Path) -> LockFile:
    while True:
        file = LockFile(path, os.O_RDWR | os.O_CREAT)
        file.share(_IN_USE, 1)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.descriptor), path.stat()):
                return file
        file.close()  # Its last user removed it in between.


def is_in_use(folder: Path) -> bool:
    """If not, no runtime owns a run there."""
    return (folder / FILE_NAME).exists()


def owned_among(folder: Path, keys: Iterable[RunKey]) -> set[RunKey]:
    """Those that any runtime owns now."""
    with (
        failures.refusing(folder, failures.read_refusal),
        suppress(FileNotFoundError),
        closing(LockFile(folder / FILE_NAME, os.O_RDONLY)) as file,
    ):
        return {key for key in keys if file.is_locked(_offset(key), 1)}
    return set()


def _offset(key: RunKey) -> int:
    return 1 + (int.from_bytes(sha256("\n".join(key).encode()).digest()[:8]) >> 2)
