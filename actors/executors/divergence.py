"""Holding a new call until the record is matched, and stopping a pass that has left it."""

from typing import NoReturn

import anyio

from affidavit.actors.executors.attempt import Attempt, Place
from affidavit.actors.executors.tape import POLL_SECONDS, Idleness
from affidavit.actors.executors.track import Track
from affidavit.actors.mail import messages as m
from affidavit.contracts.judging.differences import call_difference, counterpart
from affidavit.contracts.payloads import Payload
from affidavit.contracts.reading.details import detail_of
from affidavit.contracts.record.events import Call
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Effect

_WAY_ON = (
    "Make the step repeat its recorded calls (use ctx.now, ctx.uuid and ctx.random, or a tool's "
    "identity=) and resume, or fork the run and say which writes to adopt, repeat or set aside"
)
PASSING = ("payload.unavailable", "worker.unavailable", "worker.mismatch")


async def hold(place: Place, call: Call | None, arguments: Payload | None = None) -> None:
    """Wait until a new write, model call or child can't be a changed copy of a recorded one."""
    attempt, track, tape = place.attempt, place.track, place.track.tape
    is_write = call is None or call.effect is Effect.WRITE
    rival = tape.rival(call) if call is not None and is_write else None

    def is_held() -> bool:
        if not is_write:
            # A fork may change its prompts freely. Only this run's own calls bind a model call.
            return track.owes() and any(cue.loan is None for cue in track.debts(outer=True))
        return track.owes() or (call is not None and tape.has_twin(call))

    if rival is None and not is_held():
        return
    for flight in place.flights():
        flight.held_inside += 1
    try:
        while rival is None and is_held() and not attempt.gone:
            # The clock is the tape's, so that neither retrying nor polling can keep resetting it.
            if (
                tape.held_since is None
                or tape.answering
                or attempt.is_advancing(through_record=True)
            ):
                tape.held_since = anyio.current_time()
            if anyio.current_time() - tape.held_since >= tape.patience_seconds:
                break
            await tape.wait_for_release()
    finally:
        for flight in place.flights():
            flight.held_inside -= 1
    if attempt.gone:
        await attempt.park(place)
    if rival is not None or is_held():
        if arguments is not None:
            await attempt.shop.custody.keep(attempt.token.tenant, arguments)
        cues = [rival] if rival else list(track.debts(outer=True)) or list(tape.unclaimed())
        states = [cue.state for cue in cues]
        await diverge(place, call, counterpart(call, states) if call else states[0].call)


async def diverge(
    place: Place, made: Call | None, recorded: Call | None, *, because: str | None = None
) -> NoReturn:
    attempt = place.attempt
    if attempt.tape.replaying:
        leave_replay(attempt, made)
    else:
        attempt.doom(await divergence(attempt, made, recorded, because))
        await attempt.shop.planner.send(m.Revoke(attempt.token, None))
    await attempt.park(place)


def leave_replay(attempt: Attempt, stray: Call | None) -> None:
    attempt.stray = attempt.stray or stray
    if not attempt.order.cut:
        attempt.doom(m.Suspended(attempt.stray))


async def stall(place: Place, obstacle: Refusal) -> NoReturn:
    """A step must not take for a failure what is no fault of its own, and may pass."""
    attempt = place.attempt
    if attempt.tape.replaying and obstacle.code not in PASSING:
        await diverge(place, None, None)
    attempt.doom(await obstruction(attempt, obstacle))
    await attempt.shop.planner.send(m.Revoke(attempt.token, None))
    await attempt.park(place)


async def obstruction(attempt: Attempt, obstacle: Refusal) -> m.Diverged:
    ending = await divergence(attempt, None, None, obstacle.message)
    if obstacle.code not in PASSING:
        return ending
    return m.Diverged(ending.detail, obstacle.code, "The run can't go on yet")


def unpaid(track: Track) -> Call | None:
    """The first of this run's binding calls that a path has ended without making."""
    states = [cue.state for cue in track.debts(outer=False) if cue.loan is None]
    return min(states, key=lambda state: state.opened).call if states else None


async def divergence(
    attempt: Attempt, made: Call | None, recorded: Call | None, because: str | None = None
) -> m.Diverged:
    custody, tenant = attempt.shop.custody, attempt.token.tenant
    if because is None:
        try:
            payloads = await custody.fetch(
                tenant, (side.arguments for side in (made, recorded) if side)
            )
            because = f"{call_difference(made, recorded, payloads).message}. {_WAY_ON}"
        except Refusal as lost:
            because = lost.message
    return m.Diverged((await attempt.keep(detail_of(because), "a difference")).ref)


async def stop_where_the_record_ends(attempt: Attempt) -> None:
    """Replay a step that was cut short only as far as it got."""
    tape, idleness = attempt.tape, Idleness(attempt.tape)
    while not attempt.gone:
        exhausted = attempt.stray is not None or next(tape.unclaimed(), None) is None
        limit = 2 * POLL_SECONDS if exhausted else tape.patience_seconds
        if not attempt.is_advancing() and idleness.seconds >= limit:
            attempt.doom(m.Suspended(attempt.stray))
            return
        await anyio.sleep(POLL_SECONDS)
        idleness.after_pause(POLL_SECONDS)
