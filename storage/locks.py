"""Locks that the operating system drops when their process dies.

Each is unlocked explicitly, because closing alone would leave it with any forked child.
"""

import fcntl
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def lock_folder(folder: Path) -> Callable[[], None] | None:
    file = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    locked = False
    try:
        locked = _try_exclusive(file)
    finally:
        if not locked:
            os.close(file)
    return (lambda: _unlock(file)) if locked else None


def hold(path: Path) -> Callable[[], None]:
    """Holds are shared: the file is held until the last of them is released."""
    while True:
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(file, fcntl.LOCK_SH)
        if _still_named(file, path):
            break
        _unlock(file)
    once = threading.Lock()

    def release() -> None:
        if once.acquire(blocking=False):
            _unlock(file)
            with suppress(OSError):  # a file that is left behind holds nothing
                is_held(path)

    return release


def is_held(path: Path) -> bool:
    """Removes the file if nobody holds it."""
    while True:
        try:
            file = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            return False
        try:
            if not _try_exclusive(file):
                return True
            if _still_named(file, path):
                path.unlink()
                return False
        finally:
            _unlock(file)


def _try_exclusive(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _still_named(file: int, path: Path) -> bool:
    """False if the file was removed between opening and locking it."""
    try:
        return os.path.samestat(os.fstat(file), path.stat())
    except FileNotFoundError:
        return False


def _unlock(file: int) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_UN)
    finally:
        os.close(file)
