"""The Unix socket in a store's folder, on which its holder serves other processes."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FILE_NAME = "store.socket"
_LONGEST_ADDRESS_BYTES = 100


@contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's address is far shorter than a path may be, so a deep folder goes by descriptor."""
    if len(os.fsencode(folder / FILE_NAME)) <= _LONGEST_ADDRESS_BYTES:
        yield str(folder / FILE_NAME)
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{FILE_NAME}"
    finally:
        os.close(descriptor)


def listen(folder: Path) -> socket.socket:
    """Only for the holder of the folder's lock. No other user can connect."""
    remove(folder)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _address(folder) as address:
            listener.bind(address)
        (folder / FILE_NAME).chmod(0o600)
        listener.listen(128)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


def connect(folder: Path) -> socket.socket | None:
    """`None` if no holder is listening."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        with _address(folder) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        return None
    return connection


def remove(folder: Path) -> None:
    (folder / FILE_NAME).unlink(missing_ok=True)
