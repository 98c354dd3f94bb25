"""What a fork takes over from its parent, and how it knows a write that has moved since."""

from collections.abc import Iterable, Iterator, Sequence

from attrs import evolve, frozen

from affidavit.contracts.matching.failures import Replacements
from affidavit.contracts.matching.history import has_outcome, is_own
from affidavit.contracts.matching.recorded_order import (
    implied_turns,
    is_branch,
    is_lost_race,
    without_stale_lanes,
)
from affidavit.contracts.matching.undone_writes import check_partly_undone, without_undone
from affidavit.contracts.names import ROOT, lineage, within
from affidavit.contracts.record.calls import (
    NO_ORDER,
    SLEEP,
    enclosing_calls,
    is_unreleased,
    may_have_written,
)
from affidavit.contracts.record.events import (
    Call,
    CallInherited,
    CallsMatched,
    CallsOrdered,
    CallState,
    Drawn,
    SecretUsed,
    SignalSent,
    Turn,
)
from affidavit.contracts.record.state import Record
from affidavit.contracts.record.waits import when_met
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, StepStatus, TurnKind, Withdrawal

_SHORTEST_PREFIX = 6
_INHERITED_TURNS = (TurnKind.ASK, TurnKind.ANSWER, TurnKind.SKIP)
_FAILURES = (CallStatus.FAILED, CallStatus.DENIED)


@frozen
class Inheritance:
    events: tuple[
        CallInherited | CallsMatched | CallsOrdered | Drawn | SecretUsed | SignalSent, ...
    ]
    repeats: tuple[tuple[str, str], ...]
    children: tuple[str, ...]


def fork_id(first_run: str, number: int) -> str:
    """Forks form one chain, so that each knows of every write that those before it made."""
    return f"{first_run}.fork{number}"


def inheritance(
    parent: Record,
    fork: str,
    *,
    adopt: Sequence[str],
    repeat: Sequence[str],
    set_aside: Sequence[str],
) -> Inheritance:
    """Receipts and clock readings pass on, and a failure only if a write may depend on it."""
    parent, anew = without_undone(parent)
    unclaimed = [event.state for event in parent.inherited.values()]
    own = sorted(_without_lost_races(parent), key=lambda state: state.closed)
    replaced = _replaced_failures(parent) | _outlived_timeouts(own)
    passed_on = (s for s in own if s.status is CallStatus.RETURNED or s.call.id in replaced)
    receipts = {state.call.id: state for state in (*unclaimed, *passed_on)}
    writes = list(filter(may_have_written, receipts.values()))
    failed = [state for state in receipts.values() if state.status in _FAILURES]
    adopted, aside = _chosen(adopt, writes), _chosen(set_aside, writes)
    repeated = _chosen(repeat, writes, failed)
    if both := (adopted & repeated) | (adopted & aside) | (repeated & aside):
        raise Refusal(
            "option.invalid",
            f"Write {min(both)[:8]} is named by more than one of adopt, repeat and set_aside.",
        )
    check_partly_undone(parent, adopted | aside | repeated)
    owed = _owed_writes(parent, excused=adopted | aside)
    calls = [
        CallInherited(state, adopt=call in adopted, set_aside=call in aside, owed=call in owed)
        for call, state in receipts.items()
        if call not in repeated
    ]
    calls.sort(key=lambda each: parent.undos.standing.get(each.state.call.id, 0))  # Oldest first.
    clock = [draw for draws in parent.draws.values() for draw in draws if draw.value is not None]
    repeats = dict(parent.started.repeats) | dict.fromkeys(sorted(repeated | anew), fork)
    children = sorted({*parent.started.children, *parent.flows} - {ROOT})
    secrets = map(SecretUsed, parent.secrets)
    orders = _orders(parent, [inherited_call.state for inherited_call in calls])
    pairs = tuple(parent.upgrades.pairs.items())
    paired = [CallsMatched(pairs=pairs)] if pairs else []
    return Inheritance(
        (*calls, *paired, *orders, *clock, *secrets, *parent.signals),
        tuple(repeats.items()),
        tuple(children),
    )


def _without_lost_races(parent: Record) -> Iterator[CallState]:
    """The parent's calls. An answer that its step never got passes on only if it still waited.

    In the fork it is delivered at once, so it must also have been the next to be released.
    """
    last = {turn.key: turn.kind for order in parent.orders.values() for turn in order.turns}
    for state in parent.calls.values():
        if not state.held:
            yield state
        elif last.get(state.call.id) is TurnKind.ASK and not parent.steps[state.call.step].finished:
            around = (*lineage(state.call.path), *enclosing_calls(state.call.path))
            is_given_up = any(last.get(key) is TurnKind.LEAVE for key in around)
            if not (is_given_up or _may_be_overtaken(parent, state)):
                yield evolve(state, held=False)


def _may_be_overtaken(parent: Record, answered: CallState) -> bool:
    """Whether another open wait of its code, or of the code around that, may have come first."""
    asked = {state.request.call.id: state for state in parent.requests if state.request.call}
    received = {state.signal for state in parent.calls.values()}
    unreceived = {s.name: s for s in reversed(parent.signals) if s.id not in received}
    own, at_us = answered.call, asked[answered.call.id].answered_us
    for state in parent.calls.values():
        call, inside = state.call, enclosing_calls(state.call.path)
        is_beside = (call.step, inside) == (own.step, enclosing_calls(own.path))
        if not within(own.step, call.step) or (is_beside and state.held):
            continue
        # How long a sleep lasts is in a payload, which this doesn't have.
        if call.tool == SLEEP and state.cut in (Cut.STOPPED, Cut.CRASH) and not has_outcome(state):
            return True
        if is_unreleased(state) and (request := asked.get(call.id)):
            if request.withdrawn is Withdrawal.ENDED:  # By this very fork.
                request = evolve(request, withdrawn=None)
            met = when_met(call.id, request, unreceived.get(request.request.signal or ""))
            if met is not None and met.at_us < at_us:
                return True
    return False


def _outlived_timeouts(states: Sequence[CallState]) -> set[str]:
    """Waits that timed out before a signal was received. Made anew, one could get a later one."""
    last = max((state.closed for state in states if state.signal), default=0)
    return {s.call.id for s in states if s.call.effect is Effect.WAIT and s.closed < last}


def _orders(parent: Record, passed_on: Sequence[CallState]) -> Iterator[CallsOrdered]:
    """For each step, the order in which it met the calls that the fork inherits."""
    by_step: dict[str, dict[str, CallState]] = {}
    for state in passed_on:
        if is_own(state.call.path, state.call.step):
            by_step.setdefault(state.call.step, {})[state.call.id] = state
    for step, states in by_step.items():
        order = parent.orders.get(step, NO_ORDER)
        implied = implied_turns(states.values(), parent.started.format)
        turns, seen = list[Turn](), set[tuple[TurnKind, str]]()
        skipped = {turn.key for turn in order.turns if turn.kind is TurnKind.SKIP}
        older = (turn for turn in (*order.earlier, *implied) if turn.key not in skipped)
        asked = {turn.key for turn in order.turns if turn.kind is TurnKind.ASK}
        for turn in (*order.turns, *without_stale_lanes(older, asked)):
            is_new = turn.kind in _INHERITED_TURNS and (turn.kind, turn.key) not in seen
            if turn.key in states and is_lost_race(turn, states[turn.key], seen):
                seen.discard((TurnKind.ASK, turn.key))
                turns.append(turn)
            elif is_new and (turn.key in states or is_branch(turn.key)):
                seen.add((turn.kind, turn.key))
                turns.append(turn)
        yield CallsOrdered(step, turns=tuple(turns))


def _owed_writes(parent: Record, excused: set[str]) -> set[str]:
    """The writes that the fork must ask for again, which are those of steps that never finished.

    One may undo another, as a refund in `except` does.
    """

    def is_unfinished(step: str) -> bool:
        steps = (parent.steps[path] for path in lineage(step) if path in parent.steps)
        return any(state.status is not StepStatus.FINISHED for state in steps)

    calls = [
        inherited_call.state.call
        for inherited_call in parent.inherited.values()
        if inherited_call.owed
    ]
    writes = (state.call for state in parent.calls.values() if may_have_written(state))
    calls += (call for call in writes if is_unfinished(call.step))
    return {c.id for c in calls if excused.isdisjoint((c.id, *enclosing_calls(c.path)))}


def _replaced_failures(parent: Record) -> set[str]:
    """The calls that failed or were denied, and because of which a write may have been made.

    Every step runs again in a fork, so that is any write after a step that got past the failure.
    Within its step, a failed write may have been replaced, and any failure may have chosen a write.
    Where the step didn't finish, the write may only be clearing up, and the fork must ask for it.
    """
    by_top_step: dict[str, list[CallState]] = {}
    for state in parent.calls.values():
        by_top_step.setdefault(state.call.step.partition("/")[0], []).append(state)
    children = {path: flow.opened for path, flow in parent.flows.items() if path != ROOT}
    last_write = max((s.opened for s in parent.calls.values() if may_have_written(s)), default=0)

    searches = {
        step: Replacements(states, children, parent.failed_items, parent.orders.get(step, NO_ORDER))
        for step, states in by_top_step.items()
    }

    def passes_on(state: CallState, search: Replacements) -> bool:
        steps = (parent.steps[path] for path in lineage(state.call.step) if path in parent.steps)
        finished = [step.closed for step in steps if step.status is StepStatus.FINISHED]
        if state.source or any(closed < last_write for closed in finished):
            return True
        return (bool(finished) or state.call.effect is Effect.WRITE) and search.replaced(state)

    return {
        state.call.id
        for step, states in by_top_step.items()
        for state in states
        if state.status in _FAILURES and state.final and passes_on(state, searches[step])
    }


def _chosen(
    names: Iterable[str], made: Sequence[CallState], failed: Sequence[CallState] = ()
) -> set[str]:
    """Each name is a tool, for all the writes that it made, or the start of one write's id.

    A tool's name stands for its failed calls only if it made no write.
    """
    chosen: set[str] = set()
    writes = [*made, *failed]
    for name in [names] if isinstance(names, str) else names:
        by_tool = {state.call.id for state in made if state.call.tool == name}
        by_tool = by_tool or {state.call.id for state in failed if state.call.tool == name}
        by_id = {state.call.id for state in writes if state.call.id.startswith(name)}
        if not by_tool and (len(by_id) != 1 or len(name) < _SHORTEST_PREFIX):
            known = [f"{state.call.tool} ({state.call.id[:8]})" for state in writes[:10]]
            raise Refusal(
                "call.unknown",
                f"{name!r} names no single recorded write."
                f"{suggestion(name, {state.call.tool for state in writes})}"
                f" The run's writes: {', '.join(known) or 'none'}.",
            )
        chosen |= by_tool or by_id
    return chosen


class MovedWrites:
    """The inherited writes that a fork's step may now make elsewhere, or with other arguments.

    A pass through `step` shares one with the tools that it calls.
    """

    def __init__(
        self, step: str, inherited_calls: Iterable[CallInherited], unowned: frozenset[str]
    ) -> None:
        """`unowned` has the ids of other steps' writes that those steps will not ask for."""
        self._unowned = unowned
        self._adoptable: dict[str, CallInherited] = {}
        self._elsewhere: dict[tuple[str, str | None], Call] = {}
        for inherited_call in inherited_calls:
            call = inherited_call.state.call
            if inherited_call.adopt:
                self._adoptable[call.id] = inherited_call
            elif may_have_written(inherited_call.state) and not (
                inherited_call.set_aside or within(call.step, step)
            ):
                digest = None if call.id in unowned else call.digest
                self._elsewhere.setdefault((call.tool, digest), call)

    def same_write_elsewhere(self, call: Call) -> Call | None:
        """Another step's write that `call` looks like a repeat of."""
        found = self._elsewhere
        return found.get((call.tool, call.digest)) or found.get((call.tool, None))

    def claim(self, call_id: str) -> None:
        self._adoptable.pop(call_id, None)

    def adopt(self, call: Call) -> CallInherited | None:
        """The write that the fork was told to take in place of one that differs, nearest first."""
        root = call.step.partition("/")[0]
        nearest, least = None, None
        for inherited_call in self._adoptable.values():
            old = inherited_call.state.call
            alike = old.digest == call.digest or old.id in self._unowned or within(old.step, root)
            if old.path == call.path or (old.tool == call.tool and alike):
                distance = old.tool != call.tool, old.digest != call.digest, old.path != call.path
                if least is None or distance < least:
                    nearest, least = inherited_call, distance
        if nearest is not None:
            self.claim(nearest.state.call.id)
        return nearest


NO_MOVED_WRITES = MovedWrites("", (), frozenset())
