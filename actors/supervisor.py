"""Starting the five actors around a store, and stopping them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio

from affidavit.actors.executors.actor import Executors
from affidavit.actors.executors.call_site import Workers
from affidavit.actors.executors.vault import Vault
from affidavit.actors.mail import messages as m
from affidavit.actors.planner.actor import Planner
from affidavit.actors.recorder import Recorder
from affidavit.actors.redaction import RedactorFeed
from affidavit.actors.settings import Settings
from affidavit.actors.store.fleet.member import FleetStore
from affidavit.actors.store.sharing.holder import SharedStore
from affidavit.actors.system import System
from affidavit.actors.usercode.errors.payloads import unwrap_group
from affidavit.actors.verifier.actor import Verifier
from affidavit.contracts.refusals import Refusal, closed_runtime
from affidavit.storage.addresses import Address
from affidavit.storage.disk import Disk
from affidavit.storage.protocols import PayloadStore


@asynccontextmanager
async def open_system(
    place: Path | Address,
    settings: Settings,
    disk: Disk,
    payload_store: PayloadStore | None = None,
    workers: Workers | None = None,
) -> AsyncIterator[System]:
    """Closing interrupts the runs in flight and syncs them, even if the host is being cancelled."""
    system = System(settings)
    max_message_bytes = settings.limits.max_message_bytes
    store: SharedStore | FleetStore
    if isinstance(place, Address):
        store = FleetStore(place, settings, payload_store, system.inboxes.store)
    else:
        store = SharedStore(place, disk, payload_store, system.inboxes.store, max_message_bytes)
    actors = _Actors(system, store, workers)
    error: BaseException | None = None
    try:
        await actors.store.attach()
        system.unwritable = actors.store.unwritable
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(actors.run)
            try:
                yield system
            except Exception as hosts_own:
                error = hosts_own
            finally:
                await actors.shut_down()
    except BaseExceptionGroup as group:
        # The task group wrapped it: a Ctrl-C, or such as the host's SystemExit.
        error = unwrap_group(group.subgroup(KeyboardInterrupt) or group)
    finally:
        await actors.let_go()
    if error := error or actors.close_failure:
        raise error


class _Actors:
    def __init__(
        self, system: System, store: SharedStore | FleetStore, workers: Workers | None
    ) -> None:
        self.store = store
        self.close_failure: Refusal | None = None
        self._system = system
        self._workers = workers
        self._verifiers_feed = RedactorFeed(system.settings.redactor)
        self._running = anyio.CancelScope(shield=True)

    async def run(self) -> None:
        system, inboxes = self._system, self._system.inboxes
        settings, feeds = system.settings, (system.redactor_feed, self._verifiers_feed)
        vault = Vault(settings.look_up_secret, settings.redactor, [feed.sender for feed in feeds])
        loops = (
            Planner(inboxes, settings, system.admission.allow_for_sleepers).serve,
            partial(
                Executors(inboxes, settings, vault, self._workers).serve,
                self.store.writes_at_shutdown,
            ),
            Recorder(inboxes).serve,
            Verifier(inboxes, settings, self._verifiers_feed).serve,
            self.store.serve,
            system.listen,
        )
        try:
            with self._running:
                async with anyio.create_task_group() as tasks:
                    for loop in loops:
                        tasks.start_soon(self._watched, loop)
        finally:
            # At once, so that a runtime that broke down doesn't keep others from the store.
            await self.let_go()

    async def shut_down(self) -> None:
        if isinstance(self.store, FleetStore):
            self.store.lose_patience()
        try:
            # If the actors have stopped already, those who were waiting have been told.
            with anyio.CancelScope(shield=True), suppress(Refusal):
                await self._system.ask(self._system.inboxes.planner, m.Shutdown)
        finally:
            self._running.cancel()

    async def let_go(self) -> None:
        self._system.stop(closed_runtime())
        self._system.inboxes.close()
        self._system.redactor_feed.close()
        self._verifiers_feed.close()
        try:
            await self.store.close()
        except Refusal as refusal:
            self.close_failure = refusal

    async def _watched(self, loop: Callable[[], Awaitable[None]]) -> None:
        try:
            await loop()
        except* Exception as error:  # On trio, its group may hold cancellations too.
            self._system.stop(_breakdown(unwrap_group(error)))
            self._running.cancel()


def _breakdown(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    refusal = Refusal(
        "runtime.broken",
        f"The runtime stopped on an internal error ({type(error).__name__}: {error}). Its open "
        "runs are interrupted: open it again and resume them.",
    )
    refusal.__cause__ = error
    return refusal
