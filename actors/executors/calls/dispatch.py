"""Sending one call: intent, the tool's code, receipt, and what follows if no receipt comes.

It runs in a task of its own, so that no cancellation of the caller can come between a tool's
effect and the recording of it.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
from attrs import evolve

from affidavit.actors.aside import aside
from affidavit.actors.executors.attempt import Flight, Place, current_place
from affidavit.actors.executors.calls.binding import Bound
from affidavit.actors.executors.calls.simulation import simulation
from affidavit.actors.executors.calls.streaming import Chunks, as_stream
from affidavit.actors.executors.track import Track
from affidavit.actors.links import after_loss
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.usercode.containment import (
    Cancelled,
    Error,
    Leash,
    Outcome,
    Value,
    wait_for_late,
)
from affidavit.actors.usercode.errors import record_error, says_nothing_happened, sole, was_lost
from affidavit.contracts.budgets import NO_COST, Cost, Retry
from affidavit.contracts.calls import Happened, NotHappened, ToolError
from affidavit.contracts.names import CALL_SEGMENT, join
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import lease_left_seconds
from affidavit.contracts.record.state import is_unknown_write
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.bulk import LARGE_BYTES, is_large
from affidavit.contracts.values.codec import read, write
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, Mode, RequestKind

if TYPE_CHECKING:
    from affidavit.actors.executors.remote.workers import Workers

_Settlement: TypeAlias = e.CallReceipt | e.CallFailed | e.CallUnknown | e.CallVoid

RECOVERY_SECONDS = 30.0
"""How long `reconcile` may take, and how long it waits for a write's thread to end."""
_RESENDS = Retry()
_RECONCILE = "reconcile"


class Dispatch:
    def __init__(
        self,
        place: Place,
        call: e.Call,
        bound: Bound,
        recorded: e.CallState | None,
        context_at: Callable[[Place], object],
        chunks: Chunks | None = None,
    ) -> None:
        self._place, self._attempt, self._shop = place, place.attempt, place.attempt.shop
        self._call, self._bound, self._tool = call, bound, bound.tool
        self._context_at = context_at
        self._state = self._previous = recorded
        self._simulated = place.attempt.token.run.mode is Mode.DRY_RUN
        for name in () if self._simulated else bound.secrets:
            # One that can't be resolved is refused here, while nothing has been sent.
            bound.vault.reveal(name)
            place.attempt.unnoted.append(e.SecretUsed(name))
        self._reserve = bound.reserve()
        asked = recorded is not None and recorded.status is CallStatus.REQUESTED
        self._needs = RequestKind.APPROVAL if asked or bound.needs_approval() else None
        self._workers = (
            None if self._simulated or not bound.tool.spec.remote else self._shop.workers
        )
        self._lease_us = (
            self._workers.lease_us if self._workers and call.effect is Effect.WRITE else 0
        )
        self._may_linger = False
        """A worker was given the latest send, and has not said that it is over."""
        self._live = chunks
        self._chunks: Chunks | None = None
        self._sends = 0
        self._late: Reply[m.Settled | None] | None = None
        self.flight: Flight = place.attempt.take_off(
            call.effect, place, recorded=recorded is not None
        )
        self.flight.dispatched = recorded is not None and is_unknown_write(recorded)

    async def send(self) -> m.Ruling:
        """Make the call until it has an outcome for the step, or can't get one."""
        await self._shop.custody.keep(self._attempt.token.tenant, self._bound.arguments)
        while True:
            if self._state is not None and is_unknown_write(self._state):
                if (ruling := await self._recover()) is not None:
                    return ruling
            elif self._sends and not await self._back_off():
                if self.flight.cut is Cut.ABANDONED and self._call.effect is not Effect.WRITE:
                    await self._settle(e.CallUnknown(self._call.id, Cut.ABANDONED))
                return m.Parked()
            ruling = await self._propose()
            if not isinstance(ruling, m.Granted):
                return ruling
            settled = await self._execute()
            if settled.overrun:
                return m.Parked()
            state = settled.state
            if state.status is CallStatus.RETURNED or (
                state.status is CallStatus.FAILED and state.final
            ):
                return settled
            if state.status is not CallStatus.FAILED and not is_unknown_write(state):
                return m.Parked()

    async def _propose(self) -> m.Ruling:
        if self._stopped():
            return m.Parked()
        reply: Reply[m.Ruling] = Reply()
        token = self._attempt.token
        await self._attempt.tell_planner(
            m.Propose(token, self._call, self._reserve, self._needs, reply, self._lease_us)
        )
        ruling = await reply.wait()
        self._attempt.tape.awaited.discard(self._call.id)
        if isinstance(ruling, m.Granted):
            self._previous, self._state = self._state, ruling.state
        elif isinstance(ruling, m.Settled):
            self._attempt.tape.note(ruling.state)
        return ruling

    def _stopped(self) -> bool:
        return self.flight.leash.pulled or self.flight.leash.expired

    async def _execute(self) -> m.Settled:
        flight, spec = self.flight, self._tool.spec
        deadline = flight.leash.deadline
        if spec.timeout_seconds is not None:
            flight.leash.deadline = min(deadline, anyio.current_time() + spec.timeout_seconds)
        if spec.effect is Effect.WRITE:
            self._shop.writing[flight.leash] = self._attempt.token
        flight.dispatched = flight.dispatched or not self._stopped()
        self._sends += 1
        flight.parked_inside = False
        self._attempt.show(self._call, "arguments", self._bound.arguments)
        if self._simulated:
            work, is_async = simulation(
                self._bound, self._attempt.order.simulators, self._attempt.limits
            )
            outcome = await self._run(lambda _: work, flight.leash, is_async)
        elif self._workers:
            outcome = await self._run_on(self._workers)
        else:
            outcome = await self._run(self._work, flight.leash, self._tool.function.is_async)
        flight.leash.deadline = deadline
        if isinstance(outcome, Cancelled) and outcome.late is not None and outcome.late.done():
            late = outcome.late.result()
            outcome = (
                late if isinstance(late, Value) or self._is_harmless(late.error) else Cancelled()
            )
        late_future = outcome.late if isinstance(outcome, Cancelled) else None
        executing = late_future is not None and spec.effect is Effect.WRITE
        if not executing:
            self._shop.writing.pop(flight.leash, None)
        settled = await self._settle(await self._settlement(outcome), executing=executing)
        if executing and late_future is not None:
            self._late = Reply()
            self._shop.tasks.start_soon(self._keep_late_outcome, late_future, self._late)
        return settled

    async def _run(
        self, work_for: Callable[[object], Callable[[], Any]], leash: Leash, is_async: bool
    ) -> Outcome:
        place = self._enter()
        try:
            large = len(self._bound.arguments.data) > LARGE_BYTES
            work = await aside(large, partial(work_for, self._context_at(place)))
        except Refusal as refusal:
            return Error(ToolError(refusal.message))
        depth = 2 if self._place.flight else self._attempt.depth + 1
        return await self._shop.containment.run(work, leash, is_async=is_async, depth=depth)

    async def _run_on(self, workers: "Workers") -> Outcome:
        outcome, self._may_linger = await workers.run_tool(self._enter(), self._bound)
        if self._tool.streams and isinstance(outcome, Value):
            self._chunks = self._live or Chunks()
            stream = partial(as_stream, outcome.value)
            await self._chunks.drain(stream, self._attempt, self._call, self._tool)
        elif self._tool.streams:
            self._chunks = None
        return outcome

    def _enter(self) -> Place:
        outer = self._place.track
        path = join(outer.path, CALL_SEGMENT + self._call.id)
        place = Place(
            self._attempt, Track(outer.tape, path, outer, afresh=True), self._call, self.flight
        )
        current_place.set(place)
        self._shop.settings.instruments.tell("entered", self._attempt.token.run_id, self._call.id)
        return place

    def _work(self, context: object) -> Callable[[], Any]:
        run_tool = self._shop.settings.run_tool
        invoke = partial(run_tool, self._tool, self._call, self._bound.invocation(context))
        if not self._tool.streams:
            return invoke
        self._chunks = self._live or Chunks()
        return partial(self._chunks.drain, invoke, self._attempt, self._call, self._tool)

    async def _settlement(self, outcome: Outcome, *, last: bool = False) -> _Settlement:
        call = self._call
        match outcome:
            case Value(value):
                try:
                    return await self._receipt(
                        value, streamed=self._tool.streams and not self._simulated
                    )
                except Exception as unstorable:
                    return await self._failure(unstorable, Cut.ERROR, harmless=False, last=True)
            case Error(error):
                harmless = self._is_harmless(error)
                return await self._failure(sole(error), Cut.ERROR, harmless=harmless, last=last)
            case Cancelled(started=False) if not self._was_unknown():
                if self._stopped():
                    return e.CallVoid(call.id, "runtime")
                return await self._failure(self._timeout(), Cut.TIMEOUT, harmless=True, last=last)
            case _ if self._stopped():
                return e.CallUnknown(
                    call.id, self.flight.cut or Cut.STOPPED, None, await self._partial()
                )
        return await self._failure(self._timeout(), Cut.TIMEOUT, harmless=False, last=last)

    def _was_unknown(self) -> bool:
        """Whether an earlier send may have taken effect, which no later failure can rule out."""
        return self._previous is not None and is_unknown_write(self._previous)

    def _timeout(self) -> TimeoutError:
        spec = self._tool.spec
        return TimeoutError(f"{spec.name} took more than its {spec.timeout_seconds} seconds")

    def _is_harmless(self, error: BaseException) -> bool:
        error = sole(error)
        if self._simulated:
            return True
        if not says_nothing_happened(error, self._tool.raises):
            return False
        # A tool can't say that nothing happened when the record shows a write inside it.
        inside = join(self._call.path, CALL_SEGMENT + self._call.id)
        return not (self.flight.ran_writing_child or self._attempt.tape.wrote_under(inside))

    async def _receipt(self, value: Any, *, streamed: bool, by: str | None = None) -> e.CallReceipt:
        returns = self._tool.function.returns
        annotation = GenericAlias(list, returns) if self._tool.streams else returns
        if streamed and self._chunks:
            data = dumps(self._chunks.trees)
        else:
            writing = partial(write, value, annotation, path="result", limits=self._attempt.limits)
            data = await aside(is_large(value), writing)
        result = await self._attempt.keep(data, f"a result of {self._call.tool}")
        self._attempt.show(self._call, "result", result)
        cost, estimated = self._cost(lambda: read(data, annotation) if streamed else value)
        return e.CallReceipt(self._call.id, result.ref, cost, estimated, by)

    def _cost(self, result: Callable[[], Any]) -> tuple[Cost, bool]:
        """What to charge, and whether any of that is a guess."""
        reserve, rule = self._reserve, self._tool.cost
        if rule is None:
            return reserve, self._call.effect is Effect.MODEL and reserve != NO_COST
        try:
            cost = rule(result())
        except (Exception, SystemExit):
            cost = None
        if not isinstance(cost, Cost):
            return reserve, True
        known = Cost(
            tokens=reserve.tokens if cost.tokens is None else cost.tokens,
            usd=reserve.usd if cost.usd is None else cost.usd,
        )
        return known, known != cost

    async def _failure(
        self, error: BaseException, cut: Cut, *, harmless: bool, last: bool
    ) -> _Settlement:
        call = self._call
        detail = await self._attempt.keep(record_error(error), f"an error of {call.tool}")
        if call.effect is Effect.WRITE and (not harmless or self._was_unknown()):
            return e.CallUnknown(call.id, cut, detail.ref)
        retry, seen = self._tool.spec.retry, self._live is not None and self._live.trees
        retry = after_loss(retry) if was_lost(error) else retry
        assert self._state is not None
        final = last or bool(seen) or retry is None or self._state.failures + 1 >= retry.attempts
        cost = NO_COST if harmless and not (self._chunks and self._chunks.trees) else self._reserve
        return e.CallFailed(
            call.id, detail.ref, cost, cost != NO_COST, final, await self._partial()
        )

    async def _partial(self) -> str | None:
        if self._live is None or not self._live.trees:
            return None
        return (await self._attempt.keep(dumps(self._live.trees), "a stream")).ref

    async def _settle(self, outcome: _Settlement, *, executing: bool = False) -> m.Settled:
        if self._may_linger and isinstance(outcome, e.CallUnknown):
            outcome = evolve(outcome, lease_us=self._lease_us)
        reply: Reply[m.Settled] = Reply()
        run_id = self._attempt.token.run_id
        await self._attempt.tell_planner(m.Settle(run_id, outcome, executing, reply))
        settled = await reply.wait()
        self._state = settled.state
        self._attempt.tape.note(settled.state)
        if is_unknown_write(settled.state):
            self._attempt.unsure.add(self._call.id)
        else:
            self._attempt.unsure.discard(self._call.id)
        return settled

    async def _keep_late_outcome(
        self, late: "Future[Value | Error]", reply: Reply[m.Settled | None]
    ) -> None:
        settlement = await self._settlement(await wait_for_late(late), last=True)
        self._shop.writing.pop(self.flight.leash, None)
        if isinstance(settlement, e.CallUnknown):
            await self._shop.planner.send(m.Exited(self._attempt.token.run_id, self._call.id))
            reply.send(None)
        else:
            reply.send(await self._settle(settlement))

    async def _back_off(self) -> bool:
        with self.flight.leash.scope():
            await anyio.sleep((self._tool.spec.retry or _RESENDS).pause_after(self._sends))
        return not self._stopped() and self._attempt.may_begin(self._place, recorded=True)

    async def _recover(self) -> m.Ruling | None:
        """Deal with a write of unknown outcome. `None` means that it is safe to send again."""
        tool = self._tool
        if not (tool.spec.idempotent or tool.reconcile):
            return m.Parked(answerable=True)
        with self.flight.leash.scope():
            await self._attempt.wait_for_children(self.flight)
        if self._late is not None:
            with self.flight.leash.scope(), anyio.move_on_after(RECOVERY_SECONDS):
                late = await self._late.wait()
                self._late = None
            if self._late is not None:
                return m.Parked()
            if late is not None:
                return m.Parked() if late.overrun else late
        assert self._state is not None
        if seconds := lease_left_seconds(self._state, self._shop.settings.now_us()):
            with self.flight.leash.scope() as scope:
                await anyio.sleep(seconds)
            if scope.cancelled_caught:
                return m.Parked()
        spent = self._sends >= (tool.spec.retry or _RESENDS).attempts
        if tool.spec.idempotent and not (spent or self._stopped()):
            return None if not self._sends or await self._back_off() else m.Parked()
        finding = await self._reconcile()
        if finding is None:
            return m.Parked(answerable=True)
        assert self._state is not None
        if isinstance(finding, e.CallVoid) and (error := await self._last_error(spent=spent)):
            finding = e.CallFailed(self._call.id, error)
        settled = await self._settle(finding)
        if isinstance(finding, e.CallVoid):
            return None if not self._sends or await self._back_off() else m.Parked()
        return m.Parked() if settled.overrun else settled

    async def _last_error(self, *, spent: bool) -> str | None:
        """What the step is told of a write that didn't happen, once it has had all its tries."""
        assert self._state is not None
        if self._state.cut is not Cut.ABANDONED:
            return self._state.error if spent else None
        if self._state.tries < (self._tool.spec.retry or _RESENDS).attempts:
            return None
        error = TimeoutError(f"the step gave up on {self._call.tool} each time that it was sent")
        return (await self._attempt.keep(record_error(error), "an error")).ref

    async def _reconcile(self) -> _Settlement | None:
        rule = self._tool.reconcile
        if rule is None or self._simulated:
            return None
        # Also after a stop: otherwise the run could not be sealed without a person.
        stopped = self._stopped()
        seconds = self._shop.settings.grace_seconds if stopped else RECOVERY_SECONDS
        leash = Leash(anyio.current_time() + seconds) if stopped else self.flight.leash
        deadline = leash.deadline
        leash.deadline = min(deadline, anyio.current_time() + seconds)
        outcome = await self._run(
            lambda context: self._bound.asking(rule, context), leash, rule.is_async
        )
        leash.deadline = deadline
        match outcome:
            case Value(NotHappened()):
                return e.CallVoid(self._call.id, _RECONCILE)
            case Value(Happened(result)):
                try:
                    return await self._receipt(result, streamed=False, by=_RECONCILE)
                except Exception:
                    return None
        return None
