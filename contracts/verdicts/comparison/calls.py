"""How one step's calls differ between two records. Nothing here tolerates a write."""

from collections.abc import Iterator

from attrs import evolve

from affidavit.contracts.matching.differences import counterpart, describe_replacement, in_step
from affidavit.contracts.matching.history import is_own
from affidavit.contracts.names import lineage
from affidavit.contracts.record.calls import (
    arguments_of,
    may_have_written,
    same_bound,
    was_withheld,
)
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.record.state import StepState
from affidavit.contracts.record.undos import undoes_all
from affidavit.contracts.values.locations import Trail
from affidavit.contracts.verdicts.comparison.pair import Pair, Side, matched, was_cut
from affidavit.contracts.verdicts.reports import Difference
from affidavit.contracts.vocabulary import CallStatus, Effect, StepStatus, TurnKind

_ANSWERED = (CallStatus.RETURNED, CallStatus.FAILED, CallStatus.DENIED)


def call_differences(
    pair: Pair, before: StepState | None, after: StepState | None
) -> Iterator[Difference]:
    old, new = _calls(pair, pair.old, before), _calls(pair, pair.new, after)
    shared = {state.call.id for state in old} & {state.call.id for state in new}
    pairs = matched(
        (
            state
            for state in old
            if state.call.id in shared or _counts(pair, pair.old, state, before)
        ),
        (
            state
            for state in new
            if state.call.id in shared or _counts(pair, pair.new, state, after)
        ),
        lambda state: state.call.id,
        lambda state: (state.call.tool, state.call.digest),
        lambda state: state.call.tool,
    )
    missing = [was for was, now in pairs if was and not now]
    stray = after.stray if after else None
    stalled = after is not None and after.started.step in pair.stalled
    for was, now in pairs:
        if was and now:
            yield from _compared(pair, was, now)
        elif was and not (stray or stalled):
            yield _alone(pair, was.call, pair.old, pair.new)
        elif now and not (pair.is_replay and was_cut(before)):
            yield _alone(pair, now.call, pair.new, pair.old)
    if stray:
        yield from _strayed(pair, before, stray, missing)


def _calls(pair: Pair, side: Side, step: StepState | None) -> list[CallState]:
    states = side.calls.get(step.started.step, ()) if step else ()
    return [state for state in states if pair.sees(state.call.path) and not was_withheld(state)]


def _counts(pair: Pair, side: Side, state: CallState, step: StepState | None) -> bool:
    """Whether a call is part of what its step did, and not left over from an earlier pass."""
    assert step is not None
    turns = side.turns.get(step.started.step) if is_own(state.call.path, state.call.step) else None
    if may_have_written(state):
        # A last attempt that was cut short can't be held to what only an earlier one reached.
        reached = turns is None or (TurnKind.ASK, state.call.id) in turns
        return reached or step.finished is not None or not pair.is_replay
    if turns is not None and (TurnKind.ANSWER, state.call.id) not in turns:
        return False
    if state.left or (step.finished and state.call.id in step.finished.skipped):
        return False
    if pair.is_replay and step.status is StepStatus.FAILED and not _writes(state.call):
        return False  # One branch can fail a step before another has taken its answer.
    current = state.final and state.attempt == step.started.attempt
    if pair.is_replay:
        return state.status in _ANSWERED and (current or step.started.attempt < state.attempt)
    return current and state.status is not CallStatus.VOID


def _writes(*calls: Call) -> bool:
    return any(call.effect is Effect.WRITE for call in calls)


def _about(*calls: Call, kind: str = "call") -> Difference:
    call = calls[0]
    return Difference(
        kind="write" if _writes(*calls) else kind,
        message=f"{in_step(call.step)} the call to {call.tool} ({call.id[:8]})",
        step=call.step,
        tool=call.tool,
        effect=calls[-1].effect.value,
    )


def _place(*calls: Call, part: Trail = ()) -> Trail | None:
    harmless = all(call.effect in (Effect.READ, Effect.MODEL) for call in calls)
    return (f"tool:{calls[0].tool}", *part) if harmless else None


def _alone(pair: Pair, call: Call, has: Side, lacks: Side) -> Difference:
    about = _about(call)
    difference = evolve(
        about,
        message=f"{about.message} is in {has.words}, and not in {lacks.words}",
        recorded=call.tool if has is pair.old else None,
        replayed=call.tool if has is pair.new else None,
    )
    sides = (call, None) if has is pair.old else (None, call)
    return pair.whole(pair.with_calls(difference, *sides), _place(call))


def _compared(pair: Pair, was: CallState, now: CallState) -> Iterator[Difference]:
    calls = was.call, now.call
    about = _about(*calls)
    if was.call.effect is not now.call.effect and _writes(*calls):
        yield _restated(pair, about, f"is a {was.call.effect}", f"is a {now.call.effect}")
    if pair.is_replay and not (was.call.undo or was.source) and _would_be_undone(pair, now.call):
        yield _restated(pair, about, "stands", f"would be undone by {now.call.undo}")
    if (was.call.arguments, was.call.bound) != (now.call.arguments, now.call.bound) or (
        was.edited != now.edited and not pair.is_replay
    ):
        about = pair.with_calls(about, *calls)
    # A tool's `identity` can leave an argument out, but a write is still sent with all of them.
    is_paired = pair.is_replay and was.call.id == now.call.id and was.call.id in pair.paired
    if (was.call.digest != now.call.digest and not is_paired) or _writes(*calls):
        place = _place(*calls, part=("arguments",))
        yield from pair.values(about, place, was.call.arguments, now.call.arguments)
    # Two runs may have asked for the same, and sent what different people made of it.
    if was.edited != now.edited and not pair.is_replay:
        place = _place(*calls, part=("arguments",))
        yield from pair.values(about, place, arguments_of(was), arguments_of(now))
    if was.call.bound and now.call.bound and not is_paired:
        yield from pair.values(
            about, _place(*calls, part=("arguments",)), was.call.bound, now.call.bound
        )
    if pair.is_replay and not (was.status in _ANSWERED or may_have_written(now)):
        return
    if was.status is CallStatus.RETURNED is now.status and was.result and now.result:
        subject = f"{in_step(was.call.step)} the result of {was.call.tool} ({was.call.id[:8]})"
        about = evolve(_about(*calls), kind="result", message=subject)
        yield from pair.values(about, _place(*calls, part=("result",)), was.result, now.result)
    elif (ended := _ending(pair, was)) != (ends := _ending(pair, now)):
        difference = _restated(pair, _about(*calls, kind="result"), ended, ends)
        yield pair.whole(difference, _place(*calls))


def _would_be_undone(pair: Pair, call: Call) -> bool:
    replay = pair.new.record
    if call.id not in replay.undos.standing or pair.old.record.undos.handed_over:
        return False
    stops = (replay.flows[path].stop for path in lineage(call.step) if path in replay.flows)
    return call.id in replay.undos.due or any(map(undoes_all, stops))


def _restated(pair: Pair, about: Difference, was: str, now: str) -> Difference:
    return evolve(about, message=pair.both(about.message, was, now), recorded=was, replayed=now)


def _ending(pair: Pair, state: CallState) -> str:
    match state.status:
        case CallStatus.RETURNED:
            return "returned"
        case CallStatus.FAILED:
            return f"failed{pair.error_text(state.error)}"
        case CallStatus.DENIED:
            return "was denied"
        case CallStatus.REQUESTED | CallStatus.VOID:
            return "was not sent"
        case _:
            return "has no outcome"


def _strayed(
    pair: Pair, before: StepState | None, stray: Call, missing: list[CallState]
) -> Iterator[Difference]:
    """A replayed step made a call that the record can't answer, and went no further."""
    twin = pair.old.record.calls.get(stray.id)
    if twin and twin.call.bound and stray.bound and not same_bound(twin.call, stray):
        about = pair.with_calls(_about(stray), twin.call, stray)
        yield from pair.values(about, None, twin.call.bound, stray.bound)
        return
    if not missing and was_cut(before):
        missing = [] if twin else _unsent_in_its_place(pair, stray)
        if not missing:
            return
    recorded = twin.call if twin in missing and twin else counterpart(stray, missing)
    if recorded is None:
        yield evolve(_alone(pair, stray, pair.new, pair.old), tolerated=False)
    elif twin and recorded is twin.call:
        about = pair.with_calls(_about(stray), twin.call, stray)
        yield _restated(pair, about, _ending(pair, twin), "would be sent")
    else:
        yield _in_place_of(pair, recorded, stray)
    for state in missing:
        if _writes(state.call) and state.call is not recorded:
            message = f"{_about(state.call).message} was not reached in {pair.new.words}"
            missed = _alone(pair, state.call, pair.old, pair.new)
            yield evolve(missed, message=message, unreached=True)


def _unsent_in_its_place(pair: Pair, stray: Call) -> list[CallState]:
    """The write that a stopped run had put to a person, where another is now proposed."""
    return [
        state
        for state in pair.old.calls.get(stray.step, ())
        if state.status is CallStatus.REQUESTED
        and (state.call.path, state.call.tool) == (stray.path, stray.tool)
        and _writes(state.call)
    ]


def _in_place_of(pair: Pair, recorded: Call, made: Call) -> Difference:
    about = pair.with_calls(_about(recorded, made), recorded, made)
    if made.tool == recorded.tool:
        for difference in pair.values(about, None, recorded.arguments, made.arguments):
            return difference
    return evolve(
        about,
        message=describe_replacement(made, recorded, pair.old.words),
        tool=made.tool,
        recorded=recorded.tool,
        replayed=made.tool,
        unreached=_writes(recorded) and not _writes(made),
    )
