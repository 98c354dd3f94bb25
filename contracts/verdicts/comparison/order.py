"""Writes that one record puts in an order, and the other in the opposite one."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial

from attrs import evolve, frozen

from affidavit.contracts.matching.differences import in_step
from affidavit.contracts.matching.history import is_own
from affidavit.contracts.matching.recorded_order import MAIN_LANE
from affidavit.contracts.names import join, lineage, parent, step_name
from affidavit.contracts.record.calls import NO_ORDER, may_have_written
from affidavit.contracts.record.events import CallState
from affidavit.contracts.record.state import Record
from affidavit.contracts.verdicts.comparison.pair import Pair, Side
from affidavit.contracts.verdicts.reports import Difference
from affidavit.contracts.vocabulary import TurnKind

_BY_TASKS = (
    ". Two tasks made them, and the record can't say whether one had to wait for the other. If "
    "they only share a lock or a semaphore, use ctx.map(limit=), whose items have no order"
)


def reordered_writes(pair: Pair) -> Iterator[Difference]:
    yield from _within_a_path(pair)
    yield from _between_steps(pair)


def _within_a_path(pair: Pair) -> Iterator[Difference]:
    latest: dict[str, tuple[CallState, CallState]] = {}
    askings = cache(partial(_askings, pair.old.record))
    for now in sorted(pair.new.record.calls.values(), key=lambda state: state.closed):
        call, was = now.call, pair.old.record.calls.get(now.call.id)
        if was is None or not may_have_written(now) or not pair.sees(call.path):
            continue
        other_was, other_now = latest.get(call.path, (was, now))
        if precedes(pair.old, was, other_was) and other_now.closed <= now.opened:
            other = other_was.call
            message = (
                f"{in_step(call.step)} {call.tool} ({call.id[:8]}) follows {other.tool} "
                f"({other.id[:8]}) in {pair.new.words}, and precedes it in {pair.old.words}"
            )
            one, two = (askings(call.step).get(each.id) for each in (call, other))
            found = Difference(kind="write", message=message, step=call.step, tool=call.tool)
            if one is not None and two is not None and one.is_sibling_of(two):
                found = evolve(found, message=message + _BY_TASKS)
                found = evolve(found, kind="evidence") if one.stretch == two.stretch else found
            yield found
        latest[call.path] = was, now


@frozen
class _Asking:
    """Which task asked for a call, and when."""

    lane: int
    stretch: int
    """Numbers the stretches in which its path always had a call under way."""

    def is_sibling_of(self, other: "_Asking") -> bool:
        return self.lane != other.lane and min(self.lane, other.lane) > MAIN_LANE


def _askings(record: Record, step: str) -> dict[str, _Asking]:
    """By call id. A call that a resume skipped and then asked for is under way in between."""
    turns = record.orders.get(step, NO_ORDER).turns
    asked = {turn.key for turn in turns if turn.kind is TurnKind.ASK}
    found: dict[str, _Asking] = {}
    under_way: defaultdict[str, set[str]] = defaultdict(set)
    stretches: Counter[str] = Counter()
    for turn in turns:
        if turn.key not in asked or (state := record.calls.get(turn.key)) is None:
            continue
        path = state.call.path
        if turn.kind is TurnKind.ASK or (turn.kind is TurnKind.SKIP and turn.key not in found):
            stretches[path] += not under_way[path]
            under_way[path].add(turn.key)
            found[turn.key] = _Asking(turn.lane, stretches[path])
        else:
            under_way[path].discard(turn.key)
    return found


def precedes(side: Side, first: CallState, second: CallState) -> bool:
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
                subject = f"Step {step_name(later)!r} writes"
                message = pair.both(subject, f"after {step_name(earlier)!r}", "before it")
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
