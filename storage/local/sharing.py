"""The socket on which the runtime that has a folder's lock, its holder, serves the others."""

import socket
from pathlib import Path

from affidavit.storage.platform import socket_address

_SOCKET_FILE = "store.socket"


def listen(folder: Path) -> socket.socket:
    """Only for the holder of the folder's lock. No other user can connect."""
    remove_socket(folder)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(folder / _SOCKET_FILE) as address:
            listener.bind(address)
        (folder / _SOCKET_FILE).chmod(0o600)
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
        with socket_address(folder / _SOCKET_FILE) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        return None
    return connection


def remove_socket(folder: Path) -> None:
    (folder / _SOCKET_FILE).unlink(missing_ok=True)
