"""Where a call gets its outcome: from the record, or by being sent once it is safe to."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import anyio
from attrs import evolve

from affidavit.actors.aside import are_large, aside
from affidavit.actors.executors.attempt import Attempt, Flight, Place
from affidavit.actors.executors.calls.binding import Bound, bind
from affidavit.actors.executors.calls.dispatch import Dispatch
from affidavit.actors.executors.calls.streaming import Chunks
from affidavit.actors.executors.divergence import diverge, hold, stall
from affidavit.actors.executors.tape import Cue
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.usercode.errors import rebuild_error
from affidavit.contracts.calls import Denied
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import GrantedTool, Tool
from affidavit.contracts.reading.arguments import read_result
from affidavit.contracts.reading.details import read_detail
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.codec import decode
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, Mode, Visibility

T = TypeVar("T")

_NOT_SENT = (CallStatus.REQUESTED, CallStatus.VOID)


async def check_authority(place: Place) -> None:
    if refusal := place.attempt.refusal(place):
        # Code that retries in a loop must not keep the event loop from others.
        await anyio.lowlevel.checkpoint()
        raise refusal


def grant_of(
    step: str, known: Mapping[str, GrantedTool], tool: Tool, args: tuple[Any, ...]
) -> GrantedTool:
    granted = known.get(tool.spec.name)
    if (
        granted is None
        or granted.tool is not tool
        or (granted.receiver and not (args and args[0] is granted.receiver[0]))
    ):
        raise undeclared(step, known, tool.spec.name)
    return granted


def undeclared(step: str, known: Mapping[str, GrantedTool], name: str) -> Refusal:
    other = " It has another tool of that name." if name in known else suggestion(name, known)
    return Refusal(
        "call.undeclared",
        f"Step {step!r} did not declare tool {name!r}.{other} Add it to the step's tools=[...].",
    )


def check_may_write(place: Place, what: str) -> None:
    if place.call is not None and place.call.effect is not Effect.WRITE:
        raise Refusal(
            "call.nested_write",
            f"Tool {place.call.tool!r} is declared as {place.call.effect}, so it can't use {what}, "
            'which writes. Declare it with effect="write".',
        )


class ToolCall:
    def __init__(self, place: Place, context_at: Callable[[Place], object]) -> None:
        self._place = place
        self._context_at = context_at
        self._began = loop.now()

    async def result(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place, flight = self._place, None
        call, bound, cue = await self._begin(tool, args, kwargs)
        try:
            await _wait_out_abandoned(place, cue)
            cue = await self._clear(call, bound, cue)
            if cue is not None and cue.answers:
                state = await answer_from_record(place, call, bound.arguments, cue)
            else:
                dispatch = await self._dispatch(call, bound, cue, None)
                flight = dispatch.flight
                state = await settled_state(place, call, await fly(place, flight, dispatch.send))
            return await deliver(place, state, tool)
        except Exception:
            raise
        except BaseException:
            self._left(call, bound, cue, flight)
            raise

    def _left(self, call: e.Call, bound: Bound, cue: Cue | None, flight: Flight | None) -> None:
        """The step's own code, say by a timeout, stopped waiting for a call and may try again."""
        place, attempt = self._place, self._place.attempt
        if attempt.refusal(place):
            return
        if call.effect is Effect.WRITE:
            if flight is not None and flight.dispatched:
                # It can't go on in the belief that the write didn't happen.
                return attempt.doom(m.Suspended(again=True))
            place.track.give_back(call, cue)
            if flight is not None:
                attempt.forsaken[call.id] = flight
        if not (cue and (cue.loan or may_have_written(cue.state))):
            attempt.unkept.append(bound.arguments)
            waited_us = round((loop.now() - self._began) * 10**6)
            attempt.unnoted.append(e.CallLeft(call, waited_us))

    async def chunks(
        self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        """A write's chunks come after its receipt, since a step never sees an unknown outcome."""
        if tool.spec.effect is Effect.WRITE or self._place.attempt.token.run.mode is Mode.DRY_RUN:
            for chunk in await self.result(tool, args, kwargs) or ():
                yield chunk
            return
        call, bound, cue = await self._begin(tool, args, kwargs)
        untouched = True
        try:
            async with aclosing(self._stream(call, bound, cue)) as stream:
                async for chunk in stream:
                    untouched = False
                    yield chunk
        except Exception:
            raise
        except BaseException:
            if untouched:
                self._left(call, bound, cue, None)
            raise

    async def _stream(
        self, call: e.Call, bound: Bound, cue: Cue | None
    ) -> AsyncGenerator[Any, None]:
        place, tool = self._place, bound.tool
        if cue is not None and (cue.state.left or was_outrun(place, cue)):
            await _wait_out_abandoned(place, cue)
        cue = await self._clear(call, bound, cue)
        if cue is not None and (cue.answers or _was_abandoned(place, cue)):
            state = await answer_from_record(place, call, bound.arguments, cue)
            if state.result is not None:
                payloads = await place.attempt.shop.custody.fetch(
                    place.attempt.token.tenant, [state.result]
                )
                for chunk in read_result(payloads[state.result], tool):
                    yield chunk
            if not cue.answers:
                await _wait_out_abandoned(place, cue)
                await diverge(place, call, None)
            await place.track.wait_for_end(cue)
        else:
            live = Chunks()
            dispatch = await self._dispatch(call, bound, cue, live)
            reply = launch(place, dispatch.flight, dispatch.send, live.wake)
            seen = 0
            try:
                while seen < len(live.trees) or dispatch.flight in place.attempt.flights:
                    if seen < len(live.trees):
                        seen += 1
                        yield decode(live.trees[seen - 1], tool.function.returns)
                    else:
                        await live.more.wait()
            finally:
                _abandon(place, dispatch.flight)
            state = await settled_state(place, call, await reply.wait())
        if state.status is not CallStatus.RETURNED:
            await deliver(place, state, tool)

    async def _begin(
        self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[e.Call, Bound, Cue | None]:
        place, spec = self._place, tool.spec
        await check_authority(place)
        grant_of(place.attempt.order.spec.id, place.attempt.tools, tool, args)
        if spec.effect is Effect.WRITE:
            check_may_write(place, f"tool {spec.name!r}")
        bound = await bind(tool, args, kwargs, place.attempt.shop.settings)
        call, cue = await look_up(place, spec.name, spec.effect, bound.digest, bound.arguments)
        return call, bound, cue

    async def _clear(self, call: e.Call, bound: Bound, cue: Cue | None) -> Cue | None:
        """Hold a new write or model call until it is safe. In a fork, another may answer it."""
        place, tape = self._place, self._place.track.tape
        if forsaken := place.attempt.forsaken.get(call.id):
            await place.attempt.wait_for_landing(forsaken)
        is_new = cue is None or cue.state.status in _NOT_SENT
        if not is_new or call.effect is Effect.READ or tape.replaying:
            return cue
        if tape.is_blank:
            return cue
        if call.effect is Effect.WRITE and cue is None and (adopted := tape.adopt(call)):
            return adopted
        await hold(place, call, bound.arguments)
        return cue

    async def _dispatch(
        self, call: e.Call, bound: Bound, cue: Cue | None, live: Chunks | None
    ) -> Dispatch:
        attempt = self._place.attempt
        recorded = cue.state if cue and cue.loan is None else None
        pinned = recorded is not None and (
            call.effect is Effect.WRITE or recorded.approved or not recorded.tries
        )
        if recorded and pinned and recorded.call.arguments != call.arguments:
            # `identity` lets arguments vary. What was approved, or sent before, is what is sent.
            call, ref = recorded.call, recorded.call.arguments
            payloads = await attempt.shop.custody.fetch(attempt.token.tenant, [ref])
            bound = evolve(bound, arguments=Payload(ref, payloads[ref]))
        await proceed(self._place, recorded=cue is not None)
        return Dispatch(self._place, call, bound, recorded, self._context_at, live)


async def look_up(
    place: Place, tool: str, effect: Effect, digest: str, arguments: Payload
) -> tuple[e.Call, Cue | None]:
    call = place.track.identify(place.attempt.token.step, tool, effect, digest, arguments.ref)
    cue = place.track.claim(call)
    if not place.attempt.may_begin(place, recorded=cue is not None):
        await place.attempt.park(place)
    return call, cue


async def proceed(place: Place, *, recorded: bool) -> None:
    """The last look before a flight takes off: the step may have been stopped in the meantime."""
    if not place.attempt.may_begin(place, recorded=recorded):
        await place.attempt.park(place)
    await check_authority(place)


async def answer_from_record(
    place: Place, call: e.Call, arguments: Payload, cue: Cue
) -> e.CallState:
    attempt, track = place.attempt, place.track
    try:
        if cue.answers:
            await track.wait_for_turn(cue)
        ruling = await _recorded_ruling(attempt, call, arguments, cue)
    except Refusal as lost:
        await stall(place, lost)
    finally:
        track.end_turn(cue)
    if track.tape.replaying and cue.state.status is CallStatus.FAILED:
        await track.let_earlier_answers_by(cue)
    return await settled_state(place, call, ruling)


async def _recorded_ruling(
    attempt: Attempt, call: e.Call, arguments: Payload, cue: Cue
) -> m.Ruling:
    attempt.tape.answering += 1
    try:
        if cue.loan is None:
            await anyio.lowlevel.checkpoint()
            ruling: m.Ruling = m.Settled(cue.state)
        else:
            await attempt.shop.custody.keep(attempt.token.tenant, arguments)
            reply: Reply[m.Ruling] = Reply()
            await attempt.tell_planner(m.Reuse(attempt.token, call, cue.state.call.id, reply))
            ruling = await reply.wait()
        if isinstance(ruling, m.Settled):
            # Fetched within the turn, so that `deliver` finds them at hand and keeps the order.
            refs = ruling.state.result, ruling.state.error
            await attempt.shop.custody.fetch(attempt.token.tenant, refs)
        return ruling
    finally:
        attempt.tape.answering -= 1


def _was_abandoned(place: Place, cue: Cue | None) -> bool:
    return (
        cue is not None
        and cue.state.cut is Cut.ABANDONED
        and cue.state.call.effect is not Effect.WRITE
        and (
            cue.loan is not None
            or cue.state.attempt == place.attempt.token.attempt
            or place.track.tape.was_acted_on(cue)
        )
    )


def was_outrun(place: Place, cue: Cue) -> bool:
    """In a replay, whether the recorded step came to its end without this call's answer."""
    unsent = cue.state.status in _NOT_SENT
    return unsent and place.track.tape.replaying and not place.attempt.order.cut


async def _wait_out_abandoned(place: Place, cue: Cue | None) -> None:
    """The step gave up on this call before, say by its own timeout. Let it do so again."""
    if cue is None or cue.waited_out:
        return
    this_attempt = cue.loan is not None or cue.state.attempt == place.attempt.token.attempt
    if (cue.state.left and this_attempt) or _was_abandoned(place, cue) or was_outrun(place, cue):
        cue.waited_out = True
        place.track.end_turn(cue)
        took_us = max(cue.state.waited_us, cue.state.ended_us - cue.state.started_us)
        await anyio.sleep(took_us / 10**6 + place.track.tape.patience_seconds)


def launch(
    place: Place,
    flight: Flight,
    work: Callable[[], Awaitable[T]],
    on_landing: Callable[[], None] | None = None,
) -> Reply[T]:
    attempt = place.attempt
    reply: Reply[T] = Reply()

    async def run() -> None:
        try:
            outcome = await work()
            # A call that was cut along with the tool that made it leaves the rest to that tool.
            with_its_tool = flight.outer and (flight.leash.pulled or flight.leash.expired)
            if isinstance(outcome, m.Parked) and not (with_its_tool or flight.cut is Cut.ABANDONED):
                attempt.suspend(answerable=outcome.answerable)
            reply.send(outcome)
        except Refusal as refusal:
            reply.fail(refusal)
        attempt.land(flight)
        if on_landing is not None:
            on_landing()

    attempt.shop.tasks.start_soon(run)
    return reply


async def fly(place: Place, flight: Flight, work: Callable[[], Awaitable[T]]) -> T:
    """Await `work` in its own task. If the caller is cancelled, the work is cut and still lands."""
    reply = launch(place, flight, work)
    try:
        return await reply.wait()
    except Refusal:
        raise
    except BaseException:
        _abandon(place, flight)
        raise


def _abandon(place: Place, flight: Flight) -> None:
    flight.stop(Cut.STOPPED if place.attempt.refusal(place) else Cut.ABANDONED)


async def settled_state(place: Place, call: e.Call, ruling: m.Ruling) -> e.CallState:
    match ruling:
        case m.Settled(state):
            return state
        case m.Unrecorded():
            await diverge(place, call, None)
    if not (place.flight and place.attempt.refusal(place)):
        answerable = isinstance(ruling, m.Parked) and ruling.answerable
        place.attempt.suspend(answerable=answerable)
    await place.attempt.park(place)


async def deliver(place: Place, state: e.CallState, tool: Tool | None) -> Any:
    """The step gets a copy made from the record, on the first pass as on any other."""
    attempt = place.attempt
    try:
        payloads = await attempt.shop.custody.fetch(
            attempt.token.tenant, (state.result, state.error)
        )
        if state.status is CallStatus.RETURNED and state.result is not None:
            result = partial(read_result, payloads[state.result], tool, by_person=bool(state.by))
            return await aside(are_large(payloads.values()), result)
    except Refusal as lost:
        await stall(place, lost)
    if state.status is CallStatus.DENIED:
        reason = read_detail(payloads, state.error, Visibility.OPERATOR)
        name = state.call.tool
        message = f"{state.by!r} denied the call to {name}" + (f": {reason}" if reason else "")
        raise Denied(message, tool=name, by=state.by or "")
    assert state.error is not None
    raise rebuild_error(payloads[state.error], tool.raises if tool else ())
