"""One owner for each run, across processes: a lock on one byte of a file in the store's folder.

One file serves any number of runs. The kernel drops such locks when their process dies and
gives none to a forked child. It tells processes apart but not runtimes, and drops all of a
process's locks if any of its descriptors of the file is closed. So a process keeps one descriptor
for each store, and a table of which runtime has which run.
"""

import fcntl
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from affidavit.storage import failures

FILE_NAME = "owners.lock"
_IN_USE = 0
"""The byte that each process with the file open holds a shared lock on."""


class _LockFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.owners: dict[int, Owners] = {}
        self.users = 0
        while True:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH, 1, _IN_USE)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self.descriptor), path.stat()):
                    return
            os.close(self.descriptor)  # Its last user removed it in between.

    def try_lock(self, offset: int) -> bool:
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def is_locked(self, offset: int) -> bool:
        if offset in self.owners or not self.try_lock(offset):
            return True
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, offset)
        return False

    def close(self) -> None:
        with suppress(OSError):
            if self.try_lock(_IN_USE):
                self.path.unlink()
        os.close(self.descriptor)


_mutex = threading.RLock()
_files: dict[Path, _LockFile] = {}


def _start_afresh() -> None:
    global _mutex
    _mutex = threading.RLock()
    _files.clear()


os.register_at_fork(after_in_child=_start_afresh)


class Owners:
    """The runs that one runtime owns. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: _LockFile | None = None
        self._claims: Counter[int] = Counter()
        self._closed = False

    def claim(self, run_id: str) -> bool:
        """Claims count: the run is owned until each has been released."""
        offset = _offset(run_id)
        with _mutex, failures.refusing(self._folder, failures.write_refusal):
            file = self._file or self._open()
            if file.owners.get(offset, self) is not self:
                return False
            if offset not in file.owners and not file.try_lock(offset):
                return False
            file.owners[offset] = self
            self._claims[offset] += 1
            return True

    def release(self, run_id: str) -> None:
        with _mutex:
            offset = _offset(run_id)
            self._claims[offset] -= 1
            if self._claims[offset] <= 0:
                self._unlock(offset)

    def close(self, still_executing: list[str]) -> None:
        """Give up all but one claim for each write that is still executing."""
        with _mutex:
            self._closed = True
            kept = Counter(map(_offset, still_executing))
            for offset in list(self._claims):
                if offset in kept:
                    self._claims[offset] = kept[offset]
                else:
                    self._unlock(offset)
            self._leave_if_done()

    def _open(self) -> _LockFile:
        path = self._folder.resolve() / FILE_NAME
        self._file = _files[path] = _files.get(path) or _LockFile(path)
        self._file.users += 1
        return self._file

    def _unlock(self, offset: int) -> None:
        del self._claims[offset]
        if self._file is not None and self._file.owners.get(offset) is self:
            del self._file.owners[offset]
            fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN, 1, offset)
        self._leave_if_done()

    def _leave_if_done(self) -> None:
        if self._closed and not self._claims and (file := self._file) is not None:
            self._file = None
            file.users -= 1
            if not file.users:
                _files.pop(file.path, None)
                file.close()


def is_in_use(folder: Path) -> bool:
    """If not, no runtime owns a run there."""
    return (folder / FILE_NAME).exists()


def owned_among(folder: Path, run_ids: Iterable[str]) -> set[str]:
    """Those that any runtime owns now."""
    with _mutex, failures.refusing(folder, failures.write_refusal), _borrowed(folder) as file:
        return {run_id for run_id in run_ids if file.is_locked(_offset(run_id))}


@contextmanager
def _borrowed(folder: Path) -> Iterator[_LockFile]:
    path = folder.resolve() / FILE_NAME
    file = _files.get(path) or _LockFile(path)
    try:
        yield file
    finally:
        if not file.users:
            file.close()


def _offset(run_id: str) -> int:
    return 1 + (int.from_bytes(sha256(run_id.encode()).digest()[:8]) >> 2)
