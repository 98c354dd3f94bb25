"""Which of the runtime's errors a host has to expect."""

import errno
import traceback
from contextlib import contextmanager

TOO_SOON_OR_LATE = ("run.unknown", "run.busy", "run.sealed", "request.answered")
_OF_THE_DISK = {errno.ENOSPC: "store.full", errno.EIO: "store.io"}


@contextmanager
def expecting(world, *codes):
    """Any error but these refusals, or the one that names the disk's fault, is a violation."""
    try:
        yield
    except* Exception as group:
        for error in _leaves(group):
            code = getattr(error, "code", None)
            if code not in (*codes, _OF_THE_DISK.get(world.process.disk_error, "")):
                detail = "".join(traceback.format_exception(error.__cause__ or error, limit=-4))
                world.require(False, "unexpected error", f"{code}\n{detail}")


def _leaves(error):
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
