"""Writes that one record puts in an order, and the other in the opposite one."""

from collections.abc import Iterator

from affidavit.contracts.judging.comparing.pair import Pair, Side
from affidavit.contracts.judging.reports import Difference
from affidavit.contracts.matching.history import is_own
from affidavit.contracts.names import join, lineage, parent
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.events import CallState
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import TurnKind


def reordered_writes(pair: Pair) -> Iterator[Difference]:
    yield from _within_a_path(pair)
    yield from _between_steps(pair)


def _within_a_path(pair: Pair) -> Iterator[Difference]:
    latest: dict[str, tuple[CallState, CallState]] = {}
    for now in sorted(pair.new.record.calls.values(), key=lambda state: state.closed):
        call, was = now.call, pair.old.record.calls.get(now.call.id)
        if was is None or not may_have_written(now) or not pair.sees(call.path):
            continue
        other_was, other_now = latest.get(call.path, (was, now))
        if _precedes(pair.old, was, other_was) and other_now.closed <= now.opened:
            other = other_was.call
            message = (
                f"In step {call.step!r}, {call.tool} ({call.id[:8]}) follows {other.tool} "
                f"({other.id[:8]}) in {pair.new.words}, and precedes it in {pair.old.words}"
            )
            yield Difference(kind="write", message=message, step=call.step, tool=call.tool)
        latest[call.path] = was, now


def _precedes(side: Side, first: CallState, second: CallState) -> bool:
    """Whether its step had the answer of one before it asked for the other."""
    turns = side.turns.get(first.call.step)
    if turns is None or not is_own(first.call.path, first.call.step):
        return 0 < first.closed < second.opened
    answered = turns.get((TurnKind.ANSWER, first.call.id))
    return answered is not None and answered < turns.get((TurnKind.ASK, second.call.id), 0)


def _between_steps(pair: Pair) -> Iterator[Difference]:
    """Only a dependency that was turned round counts: independent steps have no order."""
    old, new = pair.old.record, pair.new.record
    shared = [path for path in old.steps if path in new.steps]
    if all(old.steps[path].started.sources == new.steps[path].started.sources for path in shared):
        return
    writers = _writers(pair.old) & _writers(pair.new)
    now_after = {path: _ancestors(new, path) for path in shared if path in writers}
    for later in now_after:
        for earlier in sorted(_ancestors(old, later) & now_after.keys()):
            if later in now_after[earlier]:
                message = pair.both(f"Step {later!r} writes", f"after {earlier!r}", "before it")
                yield Difference(kind="write", message=message, step=later)
                break


def _writers(side: Side) -> set[str]:
    wrote = (state for state in side.record.calls.values() if may_have_written(state))
    return {path for state in wrote for path in lineage(state.call.step)}


def _ancestors(record: Record, step: str) -> set[str]:
    found: set[str] = set()
    pending = [step]
    while pending:
        path = pending.pop()
        sources = {join(parent(path), name) for name in record.steps[path].started.sources}
        unseen = {source for source in sources - found if source in record.steps}
        found |= unseen
        pending += unseen
    return found
