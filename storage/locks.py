"""The lock on a store's folder, which the operating system drops when its process dies."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path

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
