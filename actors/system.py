"""Starting the five actors around an open store, and stopping them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio

from affidavit.actors import messages as m
from affidavit.actors.channels import Inbox, Reply
from affidavit.actors.errors import sole
from affidavit.actors.executors.actor import Executors
from affidavit.actors.planner.actor import Planner, closed_runtime
from affidavit.actors.recorder import Recorder
from affidavit.actors.settings import Settings
from affidavit.actors.store import StoreActor
from affidavit.actors.verifier.actor import Verifier
from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Disk
from affidavit.storage.payloads.protocol import PayloadStore
from affidavit.storage.store import Store

T = TypeVar("T")
M = TypeVar("M")


class System:
    """The host's side of the actors. Once they have stopped, every request gets the reason."""

    def __init__(self, settings: Settings, unfit: Refusal | None) -> None:
        self.settings = settings
        self.inboxes = m.Inboxes()
        self.unfit = unfit
        self.stopped: Refusal | None = None
        self._awaited: dict[Reply[Any], None] = {}

    async def ask(self, inbox: Inbox[M], message_for: Callable[[Reply[T]], M]) -> T:
        """If cancelled once the message is sent, what it asked for still happens."""
        reply = Reply[T]()
        self._awaited[reply] = None
        try:
            await self.tell(inbox, message_for(reply))
            return await reply.wait()
        finally:
            del self._awaited[reply]

    async def tell(self, inbox: Inbox[M], message: M) -> None:
        try:
            if self.stopped is None:
                return await inbox.send(message)
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):
            pass
        raise _copy(self.stopped or closed_runtime())

    def stop(self, why: Refusal) -> None:
        self.stopped = self.stopped or why
        for reply in self._awaited:
            reply.fail(_copy(self.stopped))


def _copy(refusal: Refusal) -> Refusal:
    copy = Refusal(refusal.code, refusal.message, refusal.problems)
    copy.__cause__ = refusal.__cause__
    return copy


async def _blocking(disk: Disk, work: Callable[[], T], if_abandoned: Callable[[T], object]) -> T:
    """`work` always runs to its end. An asyncio cancellation can only stop the wait for it."""
    if not disk.blocking:
        return work()
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(work)
        try:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(done.exception, limiter=anyio.CapacityLimiter(1))
        except BaseException:
            if done.exception() is None:
                if_abandoned(done.result())
            raise
    return done.result()


@asynccontextmanager
async def open_system(
    path: Path, settings: Settings, disk: Disk, payload_store: PayloadStore | None = None
) -> AsyncIterator[System]:
    """Closing interrupts the runs in flight and syncs them, even if the host is being cancelled."""
    opening = partial(Store.open, path, disk=disk, payload_store=payload_store)
    store = await _blocking(disk, opening, Store.close)
    system = System(settings, store.unfit)
    inboxes = system.inboxes
    executors = Executors(inboxes, settings)
    actors = (
        Planner(inboxes, settings).serve,
        executors.serve,
        Recorder(inboxes).serve,
        Verifier(inboxes, settings).serve,
        StoreActor(inboxes, store, blocking=disk.blocking).serve,
    )
    running = anyio.CancelScope(shield=True)
    error: BaseException | None = None
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_supervise, system, actors, running)
            try:
                yield system
            except Exception as hosts_own:
                error = hosts_own
            finally:
                await _shut_down(system, running)
    except BaseExceptionGroup as group:
        # Such as the host's SystemExit, which the task group wrapped.
        interrupt = group.subgroup(KeyboardInterrupt)
        group = interrupt or group
        error = (
            sole(group)
            if interrupt
            else group.exceptions[0]
            if len(group.exceptions) == 1
            else group
        )
    finally:
        for token, outcome in executors.writes_still_executing():
            release = store.hold(token.tenant, token.run_id)
            outcome.add_done_callback(lambda _, release=release: release())  # type: ignore[misc]
        await _blocking(disk, store.close, lambda _: None)
    if error is not None:
        raise error


async def _supervise(
    system: System, actors: tuple[Callable[[], Awaitable[None]], ...], running: anyio.CancelScope
) -> None:
    async def watched(serve: Callable[[], Awaitable[None]]) -> None:
        try:
            await serve()
        except Exception as error:
            system.stop(_breakdown(sole(error)))
            running.cancel()

    try:
        with running:
            async with anyio.create_task_group() as tasks:
                for serve in actors:
                    tasks.start_soon(watched, serve)
    finally:
        system.stop(closed_runtime())
        inboxes = system.inboxes
        for inbox in (
            inboxes.planner,
            inboxes.executors,
            inboxes.recorder,
            inboxes.verifier,
            inboxes.store,
        ):
            inbox.close()


async def _shut_down(system: System, running: anyio.CancelScope) -> None:
    try:
        with anyio.CancelScope(shield=True):
            await system.ask(system.inboxes.planner, m.Shutdown)
    except Refusal:
        pass  # The actors had already stopped, and those who were waiting have been told.
    finally:
        running.cancel()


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
