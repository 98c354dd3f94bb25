"""Opening a folder store: as its holder, or as a client of the process that holds it.

When the holder goes, its clients race to take its place, and the others connect to the winner.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox
from affidavit.actors.store.actor import StoreActor
from affidavit.actors.store.mailboxes import Mailboxes
from affidavit.actors.store.ownership import Ownership
from affidavit.actors.store.sharing.client import StoreClient, shake_hands
from affidavit.actors.store.sharing.server import serve_peers
from affidavit.actors.store.sharing.wire import Greeting, Hangup, Wire, refusal_of
from affidavit.actors.store.thread import StoreThread
from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.disk import Disk
from affidavit.storage.local import sharing
from affidavit.storage.local.folder import FolderLocked
from affidavit.storage.local.run_locks import FileRunLocks
from affidavit.storage.local.store import FolderStore
from affidavit.storage.locks import keep_from_forks
from affidavit.storage.protocols import PayloadStore

ATTACH_SECONDS = 30.0
"""How long another process may take to open or close the store."""
_RETRY_SECONDS = 0.02


class SharedStore:
    """One runtime's store actor, in whichever of the two roles it has."""

    def __init__(
        self,
        path: Path,
        disk: Disk,
        payload_store: PayloadStore | None,
        inbox: Inbox[sm.ToStore],
        max_message_bytes: int,
    ) -> None:
        self._path = path
        self._disk = disk
        self._payload_store = payload_store
        self._inbox = inbox
        self._max_message_bytes = max_message_bytes
        self._client = StoreClient()
        # No other runtime can reach a simulated disk.
        self._locks = FileRunLocks(path) if disk.blocking else None
        self._ownership = Ownership(inbox, self._locks)
        self.writes_at_shutdown = self._ownership.writes_at_shutdown
        self._thread = StoreThread(blocking=disk.blocking)
        self._wire: Wire | None = None
        self._store: FolderStore | None = None
        self._listener: socket.socket | None = None
        self._forget_listener: Callable[[], None] = lambda: None
        self.unwritable: Refusal | None = None

    async def attach(self) -> None:
        """Join the store's holder, or become it."""
        deadline = anyio.current_time() + ATTACH_SECONDS
        while True:
            try:
                if not (self._disk.blocking and await self._join()):
                    await self._hold()
                return
            except FolderLocked:
                if anyio.current_time() >= deadline:
                    raise
            await anyio.sleep(_RETRY_SECONDS)

    async def serve(self) -> None:
        async with anyio.create_task_group() as tasks:
            receive = self._ownership.receive_batch
            while self._wire is not None:
                wire, self._wire = self._wire, None
                await self._client.serve(wire, receive)
                await self.attach()
            assert self._store is not None
            actor = StoreActor(self._inbox, self._store, self._locks, Mailboxes(), self._thread)
            unwritable = (
                (self.unwritable.code, self.unwritable.message) if self.unwritable else None
            )
            greeting = Greeting(
                unwritable, self._payload_store is not None, self._max_message_bytes
            )
            if self._listener is not None:
                tasks.start_soon(serve_peers, self._listener, self._inbox, greeting)
            await actor.serve(list(self._client.backlog()), receive)

    async def close(self) -> None:
        """Clients that remain then find no holder, and one of them takes over."""
        wire, store, listener = self._wire, self._store, self._listener
        self._wire = self._store = self._listener = None
        if listener is not None:
            self._forget_listener()
            listener.close()
            with suppress(OSError):
                sharing.remove_socket(self._path)
        try:
            if wire is not None:
                wire.close()
            if store is not None:
                await self._thread.finish(store.close, lambda _: None)
        finally:
            self._thread.close()
            self._ownership.close()

    async def _join(self) -> bool:
        connection = sharing.connect(self._path)
        if connection is None:
            return False
        wire = Wire(connection)
        try:
            with anyio.fail_after(ATTACH_SECONDS):
                greeting = await shake_hands(wire, self._max_message_bytes)
            if self._payload_store is not None and not greeting.own_payload_store:
                raise FolderLocked(
                    "store.locked",
                    f"The store {self._path} is held by a process that has no payload_store, and "
                    "would keep this one's payloads in the folder. Stop it, or give it the same.",
                )
            self.unwritable = refusal_of(*greeting.unwritable) if greeting.unwritable else None
            self._wire = wire
        except (Hangup, TimeoutError):
            return False
        finally:
            if self._wire is None:
                wire.close()
        return True

    async def _hold(self) -> None:
        opening = partial(
            FolderStore.open,
            self._path,
            disk=self._disk,
            payload_store=self._payload_store,
            lock_wait_seconds=0,
        )
        self._store = await self._thread.finish(opening, FolderStore.close)
        self.unwritable = self._store.unwritable
        if self._disk.blocking:
            try:
                self._listener = sharing.listen(self._path)
            except OSError as error:
                self.unwritable = self.unwritable or failures.write_refusal(self._path, error)
            else:
                self._forget_listener = keep_from_forks(self._listener.fileno())
