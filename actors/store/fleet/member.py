"""Opening a store in PostgreSQL, as one of its hosts."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio

from affidavit.actors.mail import loop
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox
from affidavit.actors.settings import Settings
from affidavit.actors.store.fleet.actor import FOLLOWED_KINDS, FleetActor
from affidavit.actors.store.ownership import Ownership
from affidavit.actors.store.thread import StoreThread
from affidavit.contracts.refusals import Refusal
from affidavit.storage.addresses import Address
from affidavit.storage.protocols import PayloadStore


class FleetStore:
    """One runtime's store actor, and all that it has open."""

    def __init__(
        self,
        address: Address,
        settings: Settings,
        payload_store: PayloadStore | None,
        inbox: Inbox[sm.ToStore],
    ) -> None:
        from affidavit.storage.postgres.store import PostgresStore  # It needs the extra.

        assert settings.lease_seconds is not None
        self._store = PostgresStore(address, settings.lease_seconds, payload_store)
        self._inbox = inbox
        self._ownership = Ownership(inbox, self._store.locks)
        self.writes_at_shutdown = self._ownership.writes_at_shutdown
        self._thread = StoreThread(blocking=True)
        self._nudged = loop.new_event()
        self._is_closed = False
        self.unwritable: Refusal | None = None

    async def attach(self) -> None:
        self._store.subscribe(FOLLOWED_KINDS, partial(self._nudge, loop.from_thread()))
        await self._thread.finish(self._store.open, lambda _: None)
        self.unwritable = self._store.unwritable

    async def serve(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._pass_on_nudges)
            actor = FleetActor(self._inbox, self._store, self._thread)
            await actor.serve([sm.Nudge()], self._ownership.receive_batch)

    def lose_patience(self) -> None:
        """The runtime is closing, and must not wait for ever for a server that is away."""
        self._store.lose_patience()

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.lose_patience()
        try:
            self._ownership.close()
            await self._thread.finish(self._store.close, lambda _: None)
        finally:
            self._thread.close()

    def _nudge(self, soon: Callable[[Callable[[], object]], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            soon(lambda: self._nudged.set())

    async def _pass_on_nudges(self) -> None:
        while True:
            await self._nudged.wait()
            self._nudged = loop.new_event()
            await self._inbox.send(sm.Nudge())
