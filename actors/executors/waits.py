"""`ctx.sleep` and `ctx.ask`: calls that the runtime answers itself, recorded like any other."""

from collections.abc import Mapping
from typing import Any

import anyio

from affidavit.actors.executors.attempt import Flight, Place
from affidavit.actors.executors.calls.authority import check_authority, proceed
from affidavit.actors.executors.calls.flights import fly
from affidavit.actors.executors.calls.recorded import (
    answer_from_record,
    deliver,
    look_up,
    settled_state,
    was_outrun,
)
from affidavit.actors.executors.calls.simulation import simulated_answer
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import ASK, SLEEP
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest, dumps, loads
from affidavit.contracts.vocabulary import Cut, Effect, Mode, RequestKind

_NOTHING = Payload.of(dumps(None))


async def sleep(place: Place, seconds: float) -> None:
    await _wait(place, SLEEP, {"seconds": seconds}, seconds)


async def ask(place: Place, question: object, choices: list[Any] | None) -> Any:
    return await _wait(place, ASK, {"question": question, "choices": choices}, None)


async def _wait(place: Place, name: str, values: Mapping[str, Any], seconds: float | None) -> Any:
    await check_authority(place)
    limits = place.attempt.limits
    data = dumps({key: encode(value, path=key, limits=limits) for key, value in values.items()})
    limits.check_payload("The question", len(data))
    arguments = place.attempt.pack(data, "a question")
    call, cue = await look_up(place, name, Effect.WAIT, digest(loads(arguments.data)), arguments)
    if cue is not None and cue.answers:
        return await deliver(place, await answer_from_record(place, call, arguments, cue), None)
    if cue is not None and cue.loan is not None and cue.state.cut is Cut.ABANDONED:
        await anyio.sleep(seconds or 0)
    if cue is not None and was_outrun(place, cue):
        await anyio.sleep(place.track.tape.patience_seconds)
    result = _NOTHING
    if place.attempt.token.run.mode is Mode.DRY_RUN:
        answer = simulated_answer(values, place.attempt.order.simulators) if name == ASK else None
        result, seconds = place.attempt.pack(dumps(encode(answer)), "an answer"), 0.0
    await proceed(place, recorded=cue is not None)
    flight = place.attempt.take_off(Effect.WAIT, place, recorded=cue is not None)
    ruling = await fly(
        place, flight, lambda: _send(place, flight, call, arguments, seconds, result)
    )
    return await deliver(place, await settled_state(place, call, ruling), None)


async def _send(
    place: Place,
    flight: Flight,
    call: e.Call,
    arguments: Payload,
    seconds: float | None,
    result: Payload,
) -> m.Ruling:
    attempt, token = place.attempt, place.attempt.token
    await attempt.shop.custody.keep(token.tenant, arguments, result)
    needs = RequestKind.QUESTION if seconds is None else None
    reply: Reply[m.Ruling] = Reply()
    await attempt.tell_planner(m.Propose(token, call, NO_COST, needs, reply))
    ruling = await reply.wait()
    if seconds is None or not isinstance(ruling, m.Granted):
        return ruling
    # Counted from the first intent, so a sleep that a restart cut sleeps only what is left.
    slept_seconds = (ruling.now_us - ruling.state.started_us) / 10**6
    with flight.leash.scope() as scope:
        await anyio.sleep(max(0.0, seconds - slept_seconds))
    outcome: e.CallReceipt | e.CallUnknown = e.CallReceipt(call.id, result.ref)
    if scope.cancelled_caught:
        outcome = e.CallUnknown(call.id, flight.cut or Cut.STOPPED)
    settled: Reply[m.Settled] = Reply()
    await attempt.tell_planner(m.Settle(token.run_id, outcome, False, settled))
    state = await settled.wait()
    return m.Parked() if scope.cancelled_caught else state
