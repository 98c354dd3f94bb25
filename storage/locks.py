"""Locks on a store's folder and files, which the operating system drops when their process dies."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path

from affidavit.storage import platform

_unshared: set[int] = set()


def keep_from_forks(file: int) -> Callable[[], None]:
    """Until the result is called, a forked child doesn't get this descriptor.

    A child that outlived its parent would otherwise keep a lock or a socket open for nobody.
    """
    _unshared.add(file)
    return lambda: _unshared.discard(file)


def _drop_in_child() -> None:
    # Replaced, not closed: the child's copies of our objects still think the numbers theirs.
    if _unshared:
        nothing = os.open(os.devnull, os.O_RDONLY)
        while _unshared:
            os.dup2(nothing, _unshared.pop(), inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_drop_in_child)


def lock_folder(folder: Path) -> Callable[[], None] | None:
    file = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(file)
        if isinstance(error, BlockingIOError):
            return None
        raise
    forget = keep_from_forks(file)

    def unlock() -> None:
        forget()
        try:
            fcntl.flock(file, fcntl.LOCK_UN)
        finally:
            os.close(file)

    return unlock


class LockFile:
    """A file with locks on its bytes. A length of 0 reaches to any end.

    They belong to this opening of it. A POSIX lock would be lost as soon as any code in the process
    closed that file, such as a tool that searches the project's folder.
    """

    def __init__(self, path: Path, flags: int) -> None:
        self.descriptor = os.open(path, flags, 0o600)
        self._forget = keep_from_forks(self.descriptor)

    def try_lock(self, start: int, length: int, kind: int = fcntl.F_WRLCK) -> bool:
        try:
            platform.lock_bytes(self.descriptor, platform.TRY_LOCK, kind, start, length)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def share(self, start: int, length: int) -> None:
        platform.lock_bytes(self.descriptor, platform.WAIT_FOR_LOCK, fcntl.F_RDLCK, start, length)

    def unlock(self, start: int, length: int) -> None:
        self.try_lock(start, length, fcntl.F_UNLCK)

    def is_locked(self, start: int, length: int) -> bool:
        """By another opening."""
        found = platform.lock_bytes(
            self.descriptor, platform.FIND_LOCK, fcntl.F_WRLCK, start, length
        )
        return found != fcntl.F_UNLCK

    def close(self) -> None:
        self._forget()
        try:
            self.unlock(0, 0)  # A child that is being started has the descriptor for a moment.
        finally:
            os.close(self.descriptor)
