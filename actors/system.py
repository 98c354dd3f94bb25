"""The host's side of the actors: asking them, and reaching a run that another runtime owns."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import anyio
from anyio.abc import TaskGroup
from attrs import evolve

from affidavit.actors.admission import AdmissionQueue
from affidavit.actors.instruments import log
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, InboxClosed, Reply
from affidavit.actors.mail.loop import backend
from affidavit.actors.packed_plans import PackedPlans
from affidavit.actors.planner.conflicts import check_same_run
from affidavit.actors.redaction import RedactorFeed
from affidavit.actors.settings import Settings
from affidavit.contracts.names import RunKey
from affidavit.contracts.record.chain import fold_run, read_events
from affidavit.contracts.record.events import RunSealed
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal, closed_runtime, running_run, unknown_run
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.vocabulary import Status
from affidavit.storage.protocols import (
    ForwardedRequest,
    Lost,
    NewSecret,
    Notification,
    Owing,
    Queries,
    QuotaTenants,
    Store,
    Undelivered,
)


class HostLoop:
    """The loop that is running where this is made.

    Channels and replies wake only tasks of that loop, so a caller on any other would wait for ever.
    """

    def __init__(self) -> None:
        self.backend = backend()
        self._running: Callable[[], object] = asyncio.get_running_loop
        if self.backend == "trio":
            import trio

            self._running = trio.lowlevel.current_trio_token
        self._loop = self._running()
        self._process = os.getpid()

    def is_current(self) -> bool:
        try:
            return self._running() is self._loop
        except RuntimeError:
            return False

    def is_in_this_process(self) -> bool:
        return os.getpid() == self._process

    def check_process(self) -> None:
        if not self.is_in_this_process():
            raise Refusal(
                "runtime.closed",
                "This runtime was opened before the process forked, and its event loop was left "
                "behind. Open one in each worker, after the fork.",
            )

    def check_awaiting(self) -> None:
        """Refuse a caller whom this loop could never wake."""
        self.check_process()
        if self.is_current():
            return
        if isinstance(self._loop, asyncio.AbstractEventLoop) and self._loop.is_closed():
            raise Refusal(
                "runtime.closed",
                "The event loop that this runtime was opened on has closed. Open another on this "
                "loop, or use `af.open_sync_runtime`, which keeps a loop of its own.",
            )
        raise Refusal(
            "call.on_loop",
            f"This runtime was opened on another event loop ({self.backend}), and can be awaited "
            "only there. Open one on this loop too, which can have the same store, or share an "
            "`af.open_sync_runtime` between threads. In a step, use `ctx.run` for a child flow.",
        )

    def check_blocking(self) -> None:
        """Refuse a caller whom this loop could never answer while they block."""
        self.check_process()
        if self.is_current():
            raise Refusal(
                "call.on_loop",
                "A blocking call from an async step or tool would stop the runtime that it waits "
                "for. Use `ctx.run` for a child flow, or make the step a plain `def`.",
            )


T = TypeVar("T")
M = TypeVar("M")
Arguments = TypeVarTuple("Arguments")

HANDOVER_SECONDS = 2.0
"""How long a run may be owned elsewhere without running, as while an answer is recorded."""
_RETRY_SECONDS = 0.02
_CLOSED = closed_runtime().code


class System:
    """The host's handle on the running actors. Make it on their event loop.

    Once they have stopped, every request is refused with the reason.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop = HostLoop()
        self.inboxes = m.Inboxes()
        self.redactor_feed = RedactorFeed(settings.redactor)
        self.admission = AdmissionQueue(settings.max_runs)
        self.packed_plans = PackedPlans()
        self.experiments: set[RunKey] = set()
        """Those that this runtime is running."""
        self.unwritable: Refusal | None = None
        self.stopped: Refusal | None = None
        self.on_due: Callable[[int], None] = lambda _: None
        self.on_owing: Callable[[], None] = lambda: None
        self.wake: Callable[[RunKey], Awaitable[bool]] | None = None
        """On a host with `flows`: resume a run if it is due, and say whether it is running."""
        self.heard: Reply[None] = Reply()
        """Answered once the store's first notices have been passed on, or the actors stop."""
        self._chores: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self._awaited: dict[Reply[Any], None] = {}
        self._tasks: TaskGroup | None = None

    def check_caller(self) -> None:
        """Refuse if the actors have stopped, or the caller is on another loop or process."""
        if self.stopped is not None:
            raise _copy(self.stopped)
        self.loop.check_awaiting()

    def redactor(self) -> Redactor:
        """One that masks every secret known so far. Use it on all that a caller gives to store."""
        self.check_caller()
        return self.redactor_feed.current()

    async def ask(self, inbox: Inbox[M], message_for: Callable[[Reply[T]], M]) -> T:
        """Send a request and wait for its reply. Once it is sent, a cancel does not undo it."""
        reply: Reply[T] = Reply()
        return await self._exchange(inbox, message_for(reply), reply)

    async def ask_store(self, request_for: Callable[[Reply[T]], sm.Request | sm.Claim]) -> T:
        """As `ask`, but by way of the planner, so that it follows the events held back there."""
        reply: Reply[T] = Reply()
        return await self._exchange(self.inboxes.planner, m.PassOn(request_for(reply)), reply)

    async def tell_store(self, message: sm.Release) -> None:
        await self._send(self.inboxes.planner, m.PassOn(message))

    async def query(self, method: Callable[[Store, *Arguments], T], *arguments: *Arguments) -> T:
        """Have the store actor call one of `sm.QUERIES`, in whichever process holds the store."""
        return await self.ask_store(lambda reply: sm.Query(method.__name__, arguments, reply))

    async def drive(self, request: m.HostRequest) -> Record:
        """Ask the planner, or else the runtime that owns the run."""
        give_up_at = None
        while True:
            try:
                return await self._exchange(self.inboxes.planner, request, request.reply)
            except sm.OwnedElsewhere as busy:
                request = evolve(request, reply=Reply())
                if isinstance(request, m.Start):  # It was begun here, and another host took it.
                    request = evolve(request, fresh_id=False)
                stored = await self._stored(request)
                # After a takeover, word that a run is live can come before its first event.
                running = stored.live and stored.entries
                if running and (record := await self._through_owner(request, stored)):
                    return record
                if give_up_at is None or stored.live:
                    give_up_at = anyio.current_time() + HANDOVER_SECONDS
                is_overdue = anyio.current_time() >= give_up_at
                if isinstance(busy, sm.Taken) and (record := _end(request, stored, is_overdue)):
                    return record
                if is_overdue:
                    hidden = not stored.entries and not isinstance(request, m.Start)
                    raise (
                        unknown_run(request.run_id, request.tenant) if hidden else _copy(busy)
                    ) from None
            await anyio.sleep(_RETRY_SECONDS)

    def alongside(self, chore: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have a loop of the host's run for as long as the actors do. Call it before any await."""
        self._chores.append(chore)

    def keep_place(self, key: RunKey, ended: Reply[Record]) -> None:
        """Count a run that goes on without its caller against `max_runs`, until it has `ended`."""
        if self._tasks is not None and not ended.answered:
            self.admission.take(key)
            self._tasks.start_soon(self._give_back_place, key, ended)

    async def learn_secrets(self) -> None:
        """Have the vault mask every secret that the store has used, wherever it turns up."""
        try:
            await self._learn(await self.query(Queries.secret_names))
        except Refusal as refusal:
            self.unwritable = self.unwritable or refusal

    async def listen(self) -> None:
        """Carry out what other runtimes ask of this one's runs, and pass on word of due runs."""
        async with anyio.create_task_group() as tasks:
            for chore in self._chores:
                tasks.start_soon(chore)
            self._tasks = tasks
            try:
                await self._heed(tasks)
            finally:
                self._tasks = None

    def stop(self, why: Refusal) -> None:
        """Fail every request that is waiting, and all later ones."""
        self.stopped = self.stopped or why
        for reply in self._awaited:
            reply.fail(_copy(self.stopped))
        self.heard.send(None)
        self.admission.dismiss()

    async def _give_back_place(self, key: RunKey, ended: Reply[Record]) -> None:
        with suppress(Refusal):
            await ended.wait()
        self.admission.give_back(key)

    async def _heed(self, tasks: TaskGroup) -> None:
        while True:
            notices: tuple[Notification, ...] = await self.ask_store(sm.Listen)
            for notice in notices:
                if isinstance(notice, ForwardedRequest):
                    tasks.start_soon(self._carry_out, notice)
                elif isinstance(notice, NewSecret):
                    await self._learn([notice.name])
                elif isinstance(notice, QuotaTenants):
                    await self._send(self.inboxes.planner, m.HaveQuotas(frozenset(notice.tenants)))
                elif isinstance(notice, Lost):
                    await self._send(self.inboxes.planner, m.RunLost(notice.run))
                elif isinstance(notice, Undelivered):
                    tasks.start_soon(self._deliver, notice.request)
                elif isinstance(notice, Owing):
                    self.on_owing()
                else:
                    self.on_due(notice.at_us)
            self.heard.send(None)

    async def _learn(self, names: Iterable[str]) -> None:
        await self.ask(self.inboxes.executors, partial(m.LearnSecrets, tuple(names)))

    async def _exchange(self, inbox: Inbox[M], message: M, reply: Reply[T]) -> T:
        self.check_caller()
        self._awaited[reply] = None
        try:
            await self._send(inbox, message)
            return await reply.wait()
        finally:
            del self._awaited[reply]

    async def _send(self, inbox: Inbox[M], message: M) -> None:
        try:
            return await inbox.send(message)
        except InboxClosed:
            pass
        raise _copy(self.stopped or closed_runtime())

    async def _stored(self, request: m.HostRequest) -> sm.Stored:
        read: tuple[sm.Stored, ...] = await self.ask_store(
            lambda reply: sm.Read(request.tenant, (request.run_id,), reply)
        )
        return read[0]

    async def _through_owner(self, request: m.HostRequest, stored: sm.Stored) -> Record | None:
        tenant, run_id = request.tenant, request.run_id
        if isinstance(request, m.Respond | m.Cancel):
            payloads = request.payloads if isinstance(request, m.Respond) else ()
            done = await self._relay(ForwardedRequest(tenant, run_id, request.order, payloads))
            return _record(await self._stored(request)) if done else None
        if isinstance(request, m.Upgrade):
            raise running_run(run_id)
        if isinstance(request, m.Start | m.Resume):
            check_same_run(_record(stored), request, None)
            if not request.wait:
                return _record(stored)
        seq = stored.entries[-1].seq
        while stored.live:
            stored = await self.ask_store(lambda r, seq=seq: sm.Watch(tenant, run_id, seq, r))  # type: ignore[misc]
            seq += len(stored.entries)
        record = _record(await self._stored(request))
        # If its owner died, or only lost the store for a moment, ask again.
        return None if record.status in (Status.INTERRUPTED, Status.RUNNING) else record

    async def _relay(self, forwarded: ForwardedRequest) -> bool:
        try:
            return await self.ask_store(lambda reply: sm.Forward(forwarded, reply))
        except Refusal as refusal:
            if refusal.code == _CLOSED and self.stopped is None:
                return False  # It is the owner that has let go of the run, not this runtime.
            raise

    async def _deliver(self, late: ForwardedRequest) -> None:
        """No event says when this runtime lets go of the run that it has lost."""
        while True:
            try:
                await self.drive(m.forwarded(late, Reply()))
                return
            except Refusal as refusal:
                if refusal.code != "run.busy":
                    what = "A call of run %s returned after another host took it, unrecorded: %s"
                    return log.warning(what, late.run_id, refusal)
            await anyio.sleep(_RETRY_SECONDS)

    async def _carry_out(self, forwarded: ForwardedRequest) -> None:
        refusal = None
        try:
            await self.ask(self.inboxes.planner, lambda reply: m.forwarded(forwarded, reply))
        except sm.OwnedElsewhere as moved:
            refusal = _CLOSED, moved.message
        except Refusal as refused:
            refusal = refused.code, refused.message
        self.check_caller()
        await self._send(self.inboxes.planner, m.PassOn(sm.Handled(forwarded.number, refusal)))


def _record(stored: sm.Stored) -> Record:
    first = stored.entries[0]
    record = fold_run(first.tenant, first.run_id, read_events(stored.entries)).freeze()
    cut = record.status is Status.RUNNING and not stored.live
    return evolve(record, status=Status.INTERRUPTED) if cut else record


def _end(request: m.HostRequest, stored: sm.Stored, is_overdue: bool) -> Record | None:
    """Where a lost run has got to, while a write keeps this runtime from letting go of it."""
    if not (isinstance(request, m.Start | m.Resume | m.Wait) and stored.entries) or stored.live:
        return None
    if not (is_overdue or stored.entries[-1].kind == RunSealed.kind):
        return None
    record = _record(stored)
    if isinstance(request, m.Start):
        check_same_run(record, request, None)
    return record


def _copy(refusal: Refusal) -> Refusal:
    copy = Refusal(refusal.code, refusal.message, refusal.problems)
    copy.__cause__ = refusal.__cause__
    return copy
