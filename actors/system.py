"""Starting the five actors around a store, and stopping them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

from affidavit.actors.client import System
from affidavit.actors.executors.actor import Executors
from affidavit.actors.mail import messages as m
from affidavit.actors.planner.actor import Planner
from affidavit.actors.recorder import Recorder
from affidavit.actors.settings import Settings
from affidavit.actors.store.holder import StoreHost
from affidavit.actors.usercode.errors.payloads import sole
from affidavit.actors.verifier.actor import Verifier
from affidavit.contracts.refusals import Refusal, closed_runtime
from affidavit.storage.disk import Disk
from affidavit.storage.local.owners import Owners
from affidavit.storage.payloads.protocol import PayloadStore

__all__ = ["System", "open_system"]


@asynccontextmanager
async def open_system(
    path: Path, settings: Settings, disk: Disk, payload_store: PayloadStore | None = None
) -> AsyncIterator[System]:
    """Closing interrupts the runs in flight and syncs them, even if the host is being cancelled."""
    system = System(settings)
    max_message_bytes = settings.limits.max_message_bytes
    store = StoreHost(path, disk, payload_store, system.inboxes.store, max_message_bytes)
    actors = _Actors(system, store, disk.owners(path))
    error: BaseException | None = None
    try:
        await actors.store.attach()
        system.unfit = actors.store.unfit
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
        error = sole(group.subgroup(KeyboardInterrupt) or group)
    finally:
        await actors.let_go()
    if error := error or actors.close_failure:
        raise error


class _Actors:
    def __init__(self, system: System, store: StoreHost, owners: Owners | None) -> None:
        self.store = store
        self.close_failure: Refusal | None = None
        self._system = system
        self._owners = owners
        self._executors = Executors(system.inboxes, system.settings)
        self._running = anyio.CancelScope(shield=True)

    async def run(self) -> None:
        system, inboxes = self._system, self._system.inboxes
        loops = (
            Planner(inboxes, system.settings, self._owners).serve,
            self._executors.serve,
            Recorder(inboxes).serve,
            Verifier(inboxes, system.settings).serve,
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
        try:
            # If the actors have stopped already, those who were waiting have been told.
            with anyio.CancelScope(shield=True), suppress(Refusal):
                await self._system.ask(self._system.inboxes.planner, m.Shutdown)
        finally:
            self._running.cancel()

    async def let_go(self) -> None:
        self._system.stop(closed_runtime())
        self._system.inboxes.close()
        try:
            await self.store.close()
        except Refusal as refusal:
            self.close_failure = refusal
        finally:
            self._release_runs()

    def _release_runs(self) -> None:
        """A run stays owned until the last of its writes has returned."""
        owners, self._owners = self._owners, None
        if owners is not None:
            executing = self._executors.writes_still_executing()
            owners.close([token.key for token, _ in executing])
            for token, outcome in executing:
                outcome.add_done_callback(lambda _, run=token.key: owners.release(run))  # type: ignore[misc]

    async def _watched(self, loop: Callable[[], Awaitable[None]]) -> None:
        try:
            await loop()
        except Exception as error:
            self._system.stop(_breakdown(sole(error)))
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
