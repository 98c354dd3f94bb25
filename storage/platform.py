"""All that a store does differently on Linux and on macOS."""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

_LONGEST_ADDRESS_BYTES = 100
_LONGEST_TEMPORARY_BYTES = 60

if sys.platform == "darwin":
    # Python names these only if it was built with a recent SDK.
    TRY_LOCK, WAIT_FOR_LOCK, FIND_LOCK = 90, 91, 92
    _LOCK, _LOCK_FIELDS = struct.Struct("qqihh"), ("start", "length", "pid", "kind", "whence")
else:
    TRY_LOCK, WAIT_FOR_LOCK, FIND_LOCK = fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW, fcntl.F_OFD_GETLK
    _LOCK, _LOCK_FIELDS = struct.Struct("hhqqi0q"), ("kind", "whence", "start", "length", "pid")


def lock_bytes(file: int, command: int, kind: int, start: int, length: int) -> int:
    """An open file description lock. Gives the kind that `FIND_LOCK` found in the way."""
    fields = {"kind": kind, "whence": os.SEEK_SET, "start": start, "length": length, "pid": 0}
    answer = fcntl.fcntl(file, command, _LOCK.pack(*map(fields.get, _LOCK_FIELDS)))
    return int(_LOCK.unpack(answer)[_LOCK_FIELDS.index("kind")])


def sync(file: int, *, metadata: bool = True) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is None:
        return os.fsync(file) if metadata else os.fdatasync(file)
    try:
        fcntl.fcntl(file, full_sync)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
            raise
        os.fsync(file)  # This file system has no more to offer.


def sync_folder(path: Path) -> None:
    file = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync(file)
    finally:
        os.close(file)


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """An address is far shorter than a path may be, so a deep folder is reached by a link."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS_BYTES:
        yield str(path)
        return
    is_short = len(os.fsencode(gettempdir())) <= _LONGEST_TEMPORARY_BYTES
    with TemporaryDirectory(dir=None if is_short else "/tmp") as private:
        Path(private, "s").symlink_to(path.parent.absolute())
        yield str(Path(private, "s", path.name))
