"""A call's outcome as the record has it, which is all that a step ever gets."""

from functools import partial
from typing import Any

import anyio

from affidavit.actors.aside import are_large, aside
from affidavit.actors.executors.attempt import Attempt, Place
from affidavit.actors.executors.calls.flights import launch
from affidavit.actors.executors.divergence import diverge, stall
from affidavit.actors.executors.tape import Cue
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.usercode.errors import rebuild_error
from affidavit.contracts.calls import Denied
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.reading.arguments import read_result
from affidavit.contracts.reading.details import read_detail
from affidavit.contracts.record import events as e
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, Visibility

NOT_SENT = (CallStatus.REQUESTED, CallStatus.VOID)


async def look_up(
    place: Place, tool: str, effect: Effect, digest: str, arguments: Payload
) -> tuple[e.Call, Cue | None]:
    if effect is Effect.WRITE:
        place.before_write(tool)
    call = place.track.identify(place.attempt.token.step, tool, effect, digest, arguments.ref)
    cue = place.track.claim(call)
    if not place.attempt.may_begin(place, recorded=cue is not None):
        await place.attempt.park(place)
    return call, cue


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
    except anyio.get_cancelled_exc_class():
        if track.tape.was_overtaken(cue):
            # The run sent this write before another branch cancelled its caller, so it counts.
            flight = attempt.take_off(Effect.WRITE, place, recorded=True)
            launch(place, flight, partial(_recorded_ruling, attempt, call, arguments, cue))
        raise
    finally:
        track.end_turn(cue)
    if cue.state.failed_again:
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


def was_abandoned(place: Place, cue: Cue | None) -> bool:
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
    unsent = cue.state.status in NOT_SENT
    return unsent and place.track.tape.replaying and not place.attempt.order.cut


async def wait_out_abandoned(place: Place, cue: Cue | None) -> None:
    """The step gave up on this call before, say by its own timeout. Let it do so again."""
    if cue is None or cue.waited_out:
        return
    this_attempt = cue.loan is not None or cue.state.attempt == place.attempt.token.attempt
    if (cue.state.left and this_attempt) or was_abandoned(place, cue) or was_outrun(place, cue):
        cue.waited_out = True
        place.track.end_turn(cue)
        took_us = max(cue.state.waited_us, cue.state.ended_us - cue.state.started_us)
        await anyio.sleep(took_us / 10**6 + place.track.tape.patience_seconds)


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
