"""What lets several runtimes share a folder: a socket, and mailboxes.

The runtime that has the folder's lock is its holder. It serves the others on the socket, and keeps
their mailboxes.
"""

import socket
from pathlib import Path

from affidavit.contracts.record.indexes import AT_ONCE
from affidavit.storage.platform import socket_address
from affidavit.storage.protocols import (
    Due,
    ForwardedRequest,
    NewSecret,
    Notification,
    Owing,
    QuotaTenants,
)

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


class Mailboxes:
    """`Notifications` in the holder's memory. Its clients fetch theirs over the socket."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Notification]] = {}

    def subscribe(self, peer: int) -> None:
        self._waiting.setdefault(peer, [Due(AT_ONCE), Owing()])

    def unsubscribe(self, peer: int) -> None:
        self._waiting.pop(peer, None)

    def broadcast(self, notice: Due | NewSecret | QuotaTenants) -> None:
        for notices in self._waiting.values():
            if isinstance(notice, Due) and notices and isinstance(last := notices[-1], Due):
                notices[-1] = Due(min(last.at_us, notice.at_us))
            else:
                notices.append(notice)

    def send(self, peer: int, request: ForwardedRequest | Owing | QuotaTenants) -> bool:
        if peer in self._waiting:
            self._waiting[peer].append(request)
        return peer in self._waiting

    def take(self, peer: int) -> tuple[Notification, ...]:
        notices, self._waiting[peer] = self._waiting[peer], []
        return tuple(notices)
