"""The Unix socket in a store's folder, on which its holder serves other processes."""

import socket
from pathlib import Path

from affidavit.storage.platform import socket_address

FILE_NAME = "store.socket"


def listen(folder: Path) -> socket.socket:
    """Only for the holder of the folder's lock. No other user can connect."""
    remove(folder)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(folder / FILE_NAME) as address:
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
        with socket_address(folder / FILE_NAME) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        return None
    return connection


def remove(folder: Path) -> None:
    (folder / FILE_NAME).unlink(missing_ok=True)
