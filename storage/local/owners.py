"""One owner for each run, across runtimes: a lock on one byte of a file in the store's folder."""

import os
import threading
from collections import Counter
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
    """The runs that one runtime owns. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mutex = threading.Lock()
        self._file: LockFile | None = None
        self._claims: Counter[RunKey] = Counter()
        self._closed = False

    def claim(self, key: RunKey) -> bool:
        """Claims count: the run is owned until each has been released."""
        with self._mutex, failures.refusing(self._folder, failures.write_refusal):
            self._file = self._file or _opened(self._folder / FILE_NAME)
            if key not in self._claims and not self._file.try_lock(_offset(key), 1):
                return False
            self._claims[key] += 1
            return True

    def release(self, key: RunKey) -> None:
        with self._mutex:
            self._keep_only(key, self._claims[key] - 1)
            self._leave_if_done()

    def close(self, still_executing: list[RunKey]) -> None:
        """Give up all but one claim for each write that is still executing."""
        with self._mutex:
            self._closed, kept = True, Counter(still_executing)
            for key in list(self._claims):
                self._keep_only(key, kept[key])
            self._leave_if_done()

    def _keep_only(self, key: RunKey, claims: int) -> None:
        if claims > 0:
            self._claims[key] = claims
        elif self._claims.pop(key, None) and self._file is not None:
            self._file.unlock(_offset(key), 1)

    def _leave_if_done(self) -> None:
        if self._closed and not self._claims and (file := self._file) is not None:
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
