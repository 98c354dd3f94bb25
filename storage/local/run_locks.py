"""The locks that give each run one owner. The operating system drops those of a dead process."""

import os
from collections.abc import Iterable
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from affidavit.contracts.names import RunKey
from affidavit.storage import failures
from affidavit.storage.locks import LockFile

_LOCK_FILE = "owners.lock"
_IN_USE = 0
"""The byte that each runtime with the file open holds a shared lock on."""


class FileRunLocks:
    """`RunLocks` as locks on single bytes of one file, chosen by the hash of the run's key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: LockFile | None = None

    def acquire(self, key: RunKey) -> bool:
        try:
            self._file = self._file or _opened(self._folder / _LOCK_FILE)
            return self._file.try_lock(_offset(key), 1)
        except OSError as error:
            raise failures.write_refusal(self._folder, error) from error

    def release(self, key: RunKey) -> None:
        if self._file is not None:
            self._file.unlock(_offset(key), 1)

    def close(self) -> None:
        """The last runtime to close removes the file."""
        if (file := self._file) is not None:
            self._file = None
            with closing(file), suppress(OSError):
                if file.try_lock(_IN_USE, 1):
                    (self._folder / _LOCK_FILE).unlink()

    def in_use(self) -> bool:
        return (self._folder / _LOCK_FILE).exists()

    def locked_among(self, keys: Iterable[RunKey]) -> set[RunKey]:
        # Opened anew, because a file's own locks never count as being in its way.
        with (
            failures.refusing(self._folder, failures.read_refusal),
            suppress(FileNotFoundError),
            closing(LockFile(self._folder / _LOCK_FILE, os.O_RDONLY)) as file,
        ):
            return {key for key in keys if file.is_locked(_offset(key), 1)}
        return set()


def _opened(path: Path) -> LockFile:
    while True:
        file = LockFile(path, os.O_RDWR | os.O_CREAT)
        file.share(_IN_USE, 1)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.descriptor), path.stat()):
                return file
        file.close()  # Its last user removed it in between.


def _offset(key: RunKey) -> int:
    return 1 + (int.from_bytes(sha256("\n".join(key).encode()).digest()[:8]) >> 2)
