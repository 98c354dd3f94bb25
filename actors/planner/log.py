"""How the planner records: it applies each event to the run's state, and queues it to be sent."""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import anyio
from attrs import evolve, frozen

from affidavit.actors.instruments import Instruments
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.budgets import Budget, Exhaustion
from affidavit.contracts.names import ROOT, RunKey, last_segment, parent
from affidavit.contracts.once.changes import changes_after
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record import events as e
from affidavit.contracts.record.events import Event
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.record.requests import request_id
from affidavit.contracts.record.state import Record
from affidavit.contracts.record.waits import NO_TERMS, Terms
from affidavit.contracts.vocabulary import RequestKind, Status, Withdrawal

TICK_SECONDS = 0.1
_HOLD_SECONDS = 0.01
_MOST_HELD = 256
_ROUTINE = frozenset({e.StepStarted, e.StepFinished, e.CallIntent, e.CallReceipt, e.Found})
_OUTCOMES = (e.CallReceipt, e.CallFailed, e.CallVoid, e.CallIntent, e.CallDenied, e.CallRefused)


class StallWatcher:
    """Measures how long the store keeps runs waiting, since that time isn't charged to them.

    It counts ticks and not elapsed time, so that code which blocks the loop is still charged.
    """

    def __init__(self) -> None:
        self._waits: list[tuple[RunKey, Reply[Any]]] = []
        self._watching = False
        self.is_planner_held_up = False
        """It then counts the time itself, since it can't be told."""

    def note(self, key: RunKey, reply: Reply[Any]) -> None:
        self._waits.append((key, reply))

    def needs_watching(self) -> bool:
        """If so, the caller starts `watch`."""
        needed = bool(self._waits) and not self._watching
        self._watching |= needed
        return needed

    async def watch(self, tell: Callable[[tuple[RunKey, ...], float], Awaitable[None]]) -> None:
        tick = loop.now()
        while waits := [wait for wait in self._waits if not wait[1].answered]:
            self._waits = list(waits)
            await anyio.sleep_until(tick := next_tick(tick))
            stalled = {key: None for key, reply in waits if not reply.answered}
            if stalled and not self.is_planner_held_up:
                await tell(tuple(stalled), TICK_SECONDS)
        self._waits, self._watching = [], False


def next_tick(last: float) -> float:
    """Timers are a little late, which must not add up. Ticks that were missed are left out."""
    now = loop.now()
    return (last if now < last + TICK_SECONDS else now) + TICK_SECONDS


class Outbox:
    """The messages that the planner has decided on, and sends after each batch.

    Its rules never await, so nothing can come between a check and the event that it allows.
    Routine events that no one waits for are held back to go with the next that someone does, or for
    `_HOLD_SECONDS`, which saves waking the recorder and the store actor for each.
    """

    def __init__(self, inboxes: m.Inboxes, instruments: Instruments, *, is_leased: bool) -> None:
        self.instruments = instruments
        self.is_leased = is_leased
        """Only the store knows whether a run is still this host's, and which quotas bind it."""
        self.clock = loop.clock()
        self.stalls = StallWatcher()
        self._inboxes = inboxes
        self.recorder: list[m.Recordable] = []
        self.executors: list[m.ToExecutors] = []
        self.verifier: list[m.ToVerifier] = []
        self._held = 0
        """How many of the items for the recorder can wait."""
        self._timer_is_set = False
        self._alarms: list[tuple[RunKey, float, loop.CancelScope]] = []
        self._rooms: list[tuple[sm.AwaitRoom, float, loop.CancelScope]] = []
        self.quota_tenants: frozenset[str] = frozenset()

    def set_alarm(self, key: RunKey, seconds: float) -> loop.CancelScope:
        """The planner is sent `WaitDue` after so long, unless the scope is cancelled."""
        self._alarms.append((key, seconds, scope := loop.cancel_scope(math.inf)))
        return scope

    def await_room(self, asked: sm.AwaitRoom, seconds: float) -> loop.CancelScope:
        """The planner is sent `RoomNews` at the answer or after so long, unless it is cancelled."""
        self.recorder.append(asked)
        self._rooms.append((asked, seconds, scope := loop.cancel_scope(math.inf)))
        return scope

    def offer(self, key: RunKey, payloads: tuple[Payload, ...]) -> None:
        self.recorder.append(m.OfferPayloads(key, payloads))
        self._held += 1

    def happened(self, fold: Fold, event: Event, at_us: int) -> None:
        key = fold.key
        self.recorder.append(m.NewEvent(key, event, at_us))
        self._held += type(event) in _ROUTINE
        self.instruments.happened(key[0], key[1], event, at_us, fold.calls)

    def stop_holding(self) -> None:
        self._held, self._timer_is_set = 0, False

    async def flush(self, tasks: loop.TaskGroup, stall_all: Callable[[float], None]) -> None:
        """`stall_all` is told of the seconds for which the recorder has no room."""
        if len(self.recorder) > min(self._held, _MOST_HELD):
            if not self._inboxes.recorder.offer(batch := m.Batch(tuple(self.recorder))):
                await self._wait_for_room(batch, stall_all)
            self.recorder.clear()
            self._held = 0
        elif self.recorder and not self._timer_is_set:
            self._timer_is_set = True
            tasks.start_soon(self._remind)
        while self._alarms:
            tasks.start_soon(self._ring, *self._alarms.pop())
        while self._rooms:
            tasks.start_soon(self._tell_of_room, *self._rooms.pop())
        if self.executors:
            await self._send_orders()
        for request in self.verifier:
            await self._inboxes.verifier.send(request)
        self.verifier.clear()

    async def _wait_for_room(self, batch: m.Batch, stall_all: Callable[[float], None]) -> None:
        self.stalls.is_planner_held_up, tick = True, next_tick(loop.now())
        while not self._inboxes.recorder.offer(batch):
            await anyio.sleep(_HOLD_SECONDS)
            if loop.now() >= tick:
                tick = next_tick(tick)
                stall_all(TICK_SECONDS)
                await self._send_orders()
        self.stalls.is_planner_held_up = False

    async def _send_orders(self) -> None:
        for order in self.executors:
            await self._inboxes.executors.send(order)
        self.executors.clear()

    async def _ring(self, key: RunKey, seconds: float, scope: loop.CancelScope) -> None:
        with scope:
            await anyio.sleep(seconds)
            await self._inboxes.planner.send(m.WaitDue(key))

    async def _tell_of_room(
        self, asked: sm.AwaitRoom, seconds: float, scope: loop.CancelScope
    ) -> None:
        with scope:
            with loop.cancel_scope(loop.now() + seconds):
                await asked.reply.wait()
            await self._inboxes.planner.send(m.RoomNews(asked))

    async def _remind(self) -> None:
        await anyio.sleep(_HOLD_SECONDS)
        await self._inboxes.planner.send(m.SendHeld())


@frozen
class Deadline:
    """When a `seconds` budget runs out, on the event loop's clock, and which budget that is."""

    at: float = math.inf
    account: str = ROOT
    budget: Budget | None = None


_NO_DEADLINE = Deadline()


class RunLog:
    """One run's state (its `fold`) and clock. Every event of the run goes through `emit`."""

    __slots__ = (
        "_clock", "_offset_us", "_stalled_us", "awaiting_reconcile", "backed_up", "fold",
        "last_outcome", "outbox", "session_signals",
    )  # fmt: skip

    def __init__(self, fold: Fold, outbox: Outbox, wall_us: int, backed_up: int = 0) -> None:
        self.fold = fold
        self.outbox = outbox
        self.backed_up = backed_up
        """This run's number of events in the backup that the store was restored from, or 0."""
        self.awaiting_reconcile: dict[str, None] = {}
        """Unknown writes that `reconcile` will be asked about again. No person is asked yet."""
        self.last_outcome: Reply[m.Recorded] | None = None
        """Once this is answered, the outcome of every write and paid call is in the journal."""
        self.session_signals: tuple[e.SignalSent, ...] = ()
        """During its turn, those of its session that no run had received when last looked for."""
        self._stalled_us = 0
        """Time spent waiting for the store, which goes on record with the next event."""
        self._clock = outbox.clock
        # Times advance with the loop's clock, so a jump of the system's can't move a budget.
        self._offset_us = max(wall_us, fold.at_us) - round(self._clock() * 10**6)

    def now_us(self) -> int:
        return self._offset_us + round(self._clock() * 10**6)

    def emit(self, event: e.Event, at_us: int | None = None) -> None:
        """Apply `event` to the run's state now, and put it in the outbox for the recorder."""
        fold, at_us = self.fold, self.now_us() if at_us is None else at_us
        if self._stalled_us:
            stalled, self._stalled_us = e.RunStalled(self._stalled_us), 0
            self.emit(stalled, at_us)
        fold.apply(event, at_us)
        self.outbox.happened(fold, event, at_us)
        if fold.unclosed:
            self._withdraw_after(event)
        if fold.claims:
            for change in changes_after(fold, event):
                self.emit(change, max(at_us, fold.at_us))

    def withdraw(self, request: str, why: Withdrawal) -> None:
        if request in self.fold.unclosed:
            self.emit(e.RequestWithdrawn(request, why))

    def _withdraw_after(self, event: e.Event) -> None:
        """Withdraw the requests whose answers `event` has made needless."""
        fold = self.fold
        if isinstance(event, _OUTCOMES):
            call = event.call.id if hasattr(event, "call") else event.id
            for request in fold.overtaken_by(call):
                self.withdraw(request, Withdrawal.OVERTAKEN)
        elif isinstance(event, e.RequestOpened):
            self._withdraw_needless([event.id])
        elif isinstance(event, e.StepFinished | e.StepFailed):
            self._withdraw_needless(fold.unclosed_under(event.step))
        elif isinstance(event, e.FlowStopped | e.ChildEnded):
            self._withdraw_needless(fold.unclosed_under(event.flow))

    def _withdraw_needless(self, unclosed: list[str]) -> None:
        needed = {each.id for each in self.fold.pending_among(unclosed)}
        for request in unclosed:
            if request not in needed:
                self.withdraw(request, Withdrawal.ENDED)

    def emit_at_once(self, events: Iterable[e.Event]) -> None:
        """Exactly these, and all at one moment, so that they take up no `seconds`.

        A run that has come due since they were drafted is due from that moment.
        """
        now_us = self.now_us()
        for event in events:
            if isinstance(event, e.RunPaused) and event.due_us is not None:
                event = evolve(event, due_us=max(event.due_us, now_us))
            self.fold.apply(event, now_us)
            self.outbox.happened(self.fold, event, now_us)

    def note(self, notices: Iterable[m.StepEvent | e.CallUnanswered]) -> None:
        """Emit those that are not on record yet, since a later pass would repeat them."""
        for notice in notices:
            if notice not in self.fold.noted:
                self.emit(notice)

    def acknowledge(
        self,
        reply: Reply[Any],
        value: object,
        durability: sm.Durability,
        intent: tuple[str, str, int] | None = None,
    ) -> None:
        """Have the store actor send `value` once all events so far are that durable."""
        self.outbox.recorder.append(sm.Ack(durability, reply, value, intent))
        self.outbox.stalls.note(self.fold.key, reply)

    def report(self, reply: Reply[Record], record: Record) -> None:
        """Have the store actor send the run's record once all its events are synced."""
        key = self.fold.key
        self.outbox.recorder.append(sm.Ack(sm.Durability.SYNCED, reply, record, reports=key))
        self.outbox.stalls.note(key, reply)

    def extend_deadlines(self, seconds: float) -> None:
        """Don't count these seconds, for which the store kept the run waiting."""
        self._stalled_us += round(seconds * 10**6)

    def deadline(self, path: str) -> Deadline:
        fold = self.fold
        nearest = fold.accounts[path].time_left(fold.active_us)
        if nearest is None:
            return _NO_DEADLINE
        left_us, account = nearest
        at_us = fold.at_us + self._stalled_us + left_us - self._offset_us
        return Deadline(at_us / 10**6, account.path, account.budget)

    def ask(
        self,
        kind: RequestKind,
        step: str | None,
        call: e.Call | None = None,
        shortfall: Shortfall | None = None,
        *,
        repeats: str | None = None,
        editable: Ref | None = None,
        why: str | None = None,
        objection: Ref | None = None,
        terms: Terms = NO_TERMS,
        key: str | None = None,
    ) -> None:
        """Open a request, unless the same one is open."""
        fold = self.fold
        account, dimension = (shortfall.account, shortfall.dimension) if shortfall else (None, None)
        if not fold.is_asked(kind, call.id if call else f"{account}\n{dimension}"):
            request = request_id(fold.run_id, len(fold.requests))
            why = shortfall.explained() if shortfall else why
            opened = e.RequestOpened(
                request,
                kind,
                step,
                call,
                account,
                dimension,
                None,
                repeats,
                why,
                editable=editable,
                objection=objection,
                once_key=key,
            )
            now_us = self.now_us()
            self.emit(
                evolve(opened, expires_us=terms.deadline_us(now_us), signal=terms.signal), now_us
            )

    def escalate(self, flow: str, rule: str) -> None:
        fold, kind = self.fold, RequestKind.ESCALATION
        if not fold.is_asked(kind, f"{flow}\n{rule}"):
            request = request_id(fold.run_id, len(fold.requests))
            self.emit(e.RequestOpened(request, kind, flow or None, account=flow, rule=rule))

    def ask_about_unknown_writes(self, under: str = ROOT) -> None:
        for state in self.fold.unknown_writes_under(under):
            if state.call.id not in self.awaiting_reconcile:
                self.ask(RequestKind.UNKNOWN_OUTCOME, state.call.step, state.call)

    def waits_for(self, shortfall: Shortfall) -> bool:
        budget = self.fold.accounts[shortfall.account].budget
        return budget is not None and budget.on_exhaustion is Exhaustion.WAIT

    def budget_stop(self, shortfall: Shortfall, why: str | None = None) -> tuple[str, e.Stop]:
        """The flow that an exhausted budget stops, and why."""
        path, dimension = shortfall.account, shortfall.dimension
        limit = getattr(self.fold.accounts[path].budget, dimension)
        if path in self.fold.flows:
            flow, step, owner = path, None, f"flow {self.fold.flows[path].admission.name!r}"
        else:
            flow, step, owner = parent(path), path, f"step {last_segment(path)!r}"
        summary = f"The {dimension} budget of {owner} ran out at its limit of {limit}"
        summary += f": {why}" if (why := why or shortfall.explained()) else ""
        return flow, e.Stop(Status.FAILED, f"budget.{dimension}", summary, step)
