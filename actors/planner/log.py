"""One run's fold, and the way from its new events to the recorder."""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import anyio
from attrs import frozen

from affidavit.actors.instruments import Instruments
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.budgets import Budget, Exhaustion
from affidavit.contracts.names import ROOT, RunKey, last_segment, parent
from affidavit.contracts.record import events as e
from affidavit.contracts.record.events import Event
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.record.requests import request_id
from affidavit.contracts.vocabulary import RequestKind, Status

TICK_SECONDS = 0.1


class Stalls:
    """Time is given back tick by tick, so code that blocks the loop can't pass for the store."""

    def __init__(self) -> None:
        self._waits: list[tuple[RunKey, Reply[Any]]] = []
        self._watching = False

    def note(self, key: RunKey, reply: Reply[Any]) -> None:
        self._waits.append((key, reply))

    def needs_watching(self) -> bool:
        """If so, the caller starts `watch`."""
        needed = bool(self._waits) and not self._watching
        self._watching |= needed
        return needed

    async def watch(self, tell: Callable[[tuple[RunKey, ...], float], Awaitable[None]]) -> None:
        while waits := [wait for wait in self._waits if not wait[1].answered]:
            self._waits = list(waits)
            await anyio.sleep(TICK_SECONDS)
            if stalled := {key: None for key, reply in waits if not reply.answered}:
                await tell(tuple(stalled), TICK_SECONDS)
        self._waits, self._watching = [], False


class Outbox:
    """The planner's rules never await, so nothing can come between a check and its event."""

    def __init__(self, inboxes: m.Inboxes, instruments: Instruments) -> None:
        self.instruments = instruments
        self.stalls = Stalls()
        self._inboxes = inboxes
        self.recorder: list[m.Recordable] = []
        self.executors: list[m.ToExecutors] = []
        self.verifier: list[m.ToVerifier] = []

    def happened(self, tenant: str, run_id: str, event: Event, at_us: int) -> None:
        self.recorder.append(m.NewEvent(tenant, run_id, event, at_us))
        self.instruments.happened(tenant, run_id, event, at_us)

    async def flush(self) -> None:
        if self.recorder:
            await self._inboxes.recorder.send(m.Batch(tuple(self.recorder)))
            self.recorder.clear()
        for order in self.executors:
            await self._inboxes.executors.send(order)
        self.executors.clear()
        for request in self.verifier:
            await self._inboxes.verifier.send(request)
        self.verifier.clear()


@frozen
class Deadline:
    """On the event loop's clock, with the budget that set it."""

    at: float = math.inf
    account: str = ROOT
    budget: Budget | None = None


_NO_DEADLINE = Deadline()


class RunLog:
    def __init__(self, fold: Fold, outbox: Outbox, wall_us: int, backed_up: int = 0) -> None:
        self.fold = fold
        self.outbox = outbox
        self.backed_up = backed_up
        """If set, the run may have had other events after this many, in the store that was lost."""
        self.settling: set[str] = set()
        """Unknown writes that `reconcile` is yet to be asked about again, and so no person."""
        self.last_outcome: Reply[m.Recorded] | None = None
        """It is answered once the latest outcome that matters, and so every one, is written."""
        self._stalled_us = 0
        """Time to be given back, which goes on record with the next event."""
        # Times advance with the loop's clock, so a jump of the system's can't move a budget.
        self._offset_us = max(wall_us, fold.at_us) - round(loop.now() * 10**6)

    def now_us(self) -> int:
        return self._offset_us + round(loop.now() * 10**6)

    def emit(self, event: e.Event, at_us: int | None = None) -> None:
        fold, at_us = self.fold, self.now_us() if at_us is None else at_us
        if self._stalled_us:
            stalled, self._stalled_us = e.RunStalled(self._stalled_us), 0
            self.emit(stalled, at_us)
        fold.apply(event, at_us)
        self.outbox.happened(fold.tenant, fold.run_id, event, at_us)

    def note(self, notices: Iterable[m.StepEvent]) -> None:
        """A pass that comes the same way again adds no second warning or citation."""
        for notice in notices:
            if notice not in self.fold.noted:
                self.emit(notice)

    def acknowledge(self, reply: Reply[Any], value: object, durability: sm.Durability) -> None:
        self.outbox.recorder.append(sm.Ack(durability, reply, value))
        self.outbox.stalls.note(self.fold.key, reply)

    def excuse(self, seconds: float) -> None:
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
    ) -> None:
        """Put a request to a person, unless the same one is open."""
        fold = self.fold
        account, dimension = (shortfall.account, shortfall.dimension) if shortfall else (None, None)
        if not fold.is_asked(kind, call.id if call else f"{account}\n{dimension}"):
            request = request_id(fold.run_id, len(fold.requests))
            why = shortfall.explained() if shortfall else None
            self.emit(
                e.RequestOpened(request, kind, step, call, account, dimension, None, repeats, why)
            )

    def escalate(self, flow: str, rule: str) -> None:
        fold, kind = self.fold, RequestKind.ESCALATION
        if not fold.is_asked(kind, f"{flow}\n{rule}"):
            request = request_id(fold.run_id, len(fold.requests))
            self.emit(e.RequestOpened(request, kind, flow or None, account=flow, rule=rule))

    def ask_about_unknown_writes(self, under: str = ROOT) -> None:
        for state in self.fold.unknown_writes_under(under):
            if state.call.id not in self.settling:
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
