"""What lets several runtimes share a folder: locks on runs, a socket, and mailboxes.

The runtime that has the folder's lock is its holder. It serves the others on the socket, and keeps
their mailboxes. Each runtime takes its own locks on runs, so that they die with its process.
"""

import os
import socket
from collections.abc import Iterable
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from affidavit.contracts.names import RunKey
from affidavit.storage import failures
from affidavit.storage.locks import LockFile
from affidavit.storage.platform import socket_address
from affidavit.storage.protocols import Answered, ForwardedRequest, NewSecret, Notice

_SOCKET_FILE = "store.socket"
_LOCK_FILE = "owners.lock"
_IN_USE = 0
"""The byte that each runtime with the file open holds a shared lock on."""
_MOST_NOTICES = 10_000


class FileRunLocks:
    """`RunLocks` as locks on single bytes of one file, chosen by the hash of the run's key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: LockFile | None = None

    def acquire(self, key: RunKey) -> bool:
        with failures.refusing(self._folder, failures.write_refusal):
            self._file = self._file or _opened(self._folder / _LOCK_FILE)
            return self._file.try_lock(_offset(key), 1)

    def release(self, key: RunKey) -> None:
        if self._file is not None:
            self._file.unlock(_offset(key), 1)

    def close(self) -> None:
        """The last runtime to close removes the file."""
        if (file := self._file) is not None:
            self._file = None
            with closing(file), suppress(OSError):
                if file.try_lock(_IN_USE, 1):
                    (self._folder / _LOCK_FILE).unlink()

    def in_use(self) -> bool:
        return (self._folder / _LOCK_FILE).exists()

    def locked_among(self, keys: Iterable[RunKey]) -> set[RunKey]:
        # Opened anew, because a file's own locks never count as being in its way.
        with (
            failures.refusing(self._folder, failures.read_refusal),
            suppress(FileNotFoundError),
            closing(LockFile(self._folder / _LOCK_FILE, os.O_RDONLY)) as file,
        ):
            return {key for key in keys if file.is_locked(_offset(key), 1)}
        return set()


def _opened(path: Path) -> LockFile:
    while True:
        file = LockFile(path, os.O_RDWR | os.O_CREAT)
        file.share(_IN_USE, 1)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.descriptor), path.stat()):
                return file
        file.close()  # Its last user removed it in between.


def _offset(key: RunKey) -> int:
    return 1 + (int.from_bytes(sha256("\n".join(key).encode()).digest()[:8]) >> 2)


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
        self._waiting: dict[int, list[Notice]] = {}

    def subscribe(self, peer: int) -> None:
        self._waiting.setdefault(peer, [Answered(None, None)])

    def unsubscribe(self, peer: int) -> None:
        self._waiting.pop(peer, None)

    def broadcast(self, notice: Answered | NewSecret) -> None:
        for notices in self._waiting.values():
            if len(notices) < _MOST_NOTICES:
                notices.append(notice)

    def send(self, peer: int, request: ForwardedRequest) -> bool:
        if peer in self._waiting:
            self._waiting[peer].append(request)
        return peer in self._waiting

    def take(self, peer: int) -> tuple[Notice, ...]:
        notices, self._waiting[peer] = self._waiting[peer], []
        return tuple(notices)
