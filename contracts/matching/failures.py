"""Whether a retry or a fork gets a recorded failure again, or makes the call anew."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import accumulate

from affidavit.contracts.matching.history import (
    History,
    MatchPolicy,
    RecordedCall,
    has_outcome,
    is_binding,
    is_paid_for,
)
from affidavit.contracts.names import CALL_SEGMENT, last_segment, lineage, parent
from affidavit.contracts.record.calls import NO_ORDER, Order, may_have_written
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.vocabulary import CallStatus, Effect, TurnKind


class Replacements:
    """Whether a later write may have been made in the place of one that failed.

    Making the failed one anew could then do the same thing twice. A different write is known to be
    no replacement only on a branch (a map item, child flow or tool) that had begun by the failure,
    or if it is by the same tool in another item of the same map, or if the failure ended its item
    and the map had yet to raise it, or if it was asked for before the code got the error.
    """

    def __init__(
        self,
        states: Iterable[CallState],
        children: Mapping[str, int],
        failed_items: Mapping[str, int],
        order: Order = NO_ORDER,
        counts: Callable[[CallState], bool] = may_have_written,
    ) -> None:
        """The two mappings give the sequence number of each child's start and each map's error.

        `counts` picks the later calls to look for, if they are other than writes.
        """
        self._failed_items = failed_items
        self._children = children
        self._began: dict[str, int] = {}
        self._last_same: dict[tuple[str, str], int] = {}
        self._last_on: dict[str, int] = {}
        self._branches: dict[str, dict[str, dict[tuple[str, str], int]]] = {}
        """By path, then by branch: when each step's each tool last wrote in that branch."""
        self._latest: dict[tuple[str, str, str, bool], int] = {}
        for path, opened in children.items():
            self._begin(path, opened)
        writes = []
        for state in states:
            asked = state.asked or state.opened
            self._begin(state.call.path, asked)
            if counts(state):
                self._add_write(state.call, asked)
                writes.append((asked, state.call.id))
        self._order, self._writes = order, writes

    def replaced(self, failed: CallState, later_maps: Iterable[str] = ()) -> bool:
        """`later_maps` are branches that are known to be of another map than the failure's."""
        call, since = failed.call, failed.closed
        if self._last_same.get((call.tool, call.digest), 0) > since:
            return True
        if self._deliveries.only_before(failed):
            return False
        for path in lineage(call.path):
            latest = self._latest_branch(path, call, beneath=path == call.path)
            if max(latest, self._last_on.get(path, 0)) > since:
                return True
            since = max(since, self._failed_items.get(path, 0))
        return any(
            self._began[branch] > since
            for branch in later_maps
            if branch in self._branches.get(parent(branch), ())
        )

    @cached_property
    def _deliveries(self) -> "_Deliveries":
        return _Deliveries(self._order, self._writes)

    def _latest_branch(self, path: str, failed: Call, *, beneath: bool) -> int:
        """The latest moment at which a branch of `path` could have been begun as a fallback."""
        key = path, failed.step, failed.tool, beneath
        if key not in self._latest:
            moments = [0]
            for branch, tools in self._branches.get(path, {}).items():
                if beneath and branch not in self._children:
                    moments += tools.values()
                elif beneath or tools.keys() - {(failed.step, failed.tool)}:
                    moments.append(self._began[branch])
            self._latest[key] = max(moments)
        return self._latest[key]

    def _begin(self, path: str, seq: int) -> None:
        for outer in lineage(path):
            self._began[outer] = min(seq, self._began.get(outer, seq))

    def _add_write(self, call: Call, seq: int) -> None:
        same, by = (call.tool, call.digest), (call.step, call.tool)
        self._last_same[same] = max(seq, self._last_same.get(same, 0))
        self._last_on[call.path] = max(seq, self._last_on.get(call.path, 0))
        for branch in filter(None, lineage(call.path)):
            tools = self._branches.setdefault(parent(branch), {}).setdefault(branch, {})
            tools[by] = max(seq, tools.get(by, 0))


class _Deliveries:
    """A failure is recorded before its code gets it, and another task may write in between."""

    def __init__(self, order: Order, writes: Iterable[tuple[int, str]]) -> None:
        """Each write's id comes after the sequence number by which it was asked for."""
        self._asked: dict[str, int] = {}
        self._ended: dict[str, int] = {}
        turns = (*order.turns, *order.earlier)
        for place, turn in enumerate(turns):
            (self._asked if turn.kind is TurnKind.ASK else self._ended).setdefault(turn.key, place)
        ordered = sorted(writes)
        self._seqs = [seq for seq, _ in ordered]
        places = [self._asked.get(write, len(turns)) for _, write in reversed(ordered)]
        self._spans = [*zip(accumulate(places, min), accumulate(places, max), strict=True)][::-1]
        """For each write, the first and last turn at which it or a later one was asked for."""

    def only_before(self, failed: CallState) -> bool:
        """Whether there are later writes, and all were asked for while the call was awaited."""
        asked, ended = self._asked.get(failed.call.id), self._ended.get(failed.call.id)
        index = bisect_right(self._seqs, failed.closed)
        if asked is None or ended is None or failed.given_up or index == len(self._spans):
            return False
        first, last = self._spans[index]
        return asked < first and last < ended


class RecordedOutcomes:
    def __init__(self, history: History, policy: MatchPolicy) -> None:
        self._history = history
        self._attempt = policy.attempt

    def answers_again(self, recorded: RecordedCall, later_maps: Iterable[str]) -> bool:
        """Whether the call is answered with its recorded outcome, and not made anew.

        An earlier attempt's failure is kept only if the step then got past it in another way.
        """
        state, call = recorded.state, recorded.state.call
        if state.status is not CallStatus.FAILED or not state.final:
            return has_outcome(state)
        if recorded.inherited or state.source or state.attempt == self._attempt:
            return True
        if call.effect is Effect.WAIT:
            return True  # A timeout counts from when the wait was first recorded.
        if self._model_calls.replaced(state) and self._was_seen_first(call):
            return True  # The model may have been told of it, and the step is held to that call.
        if call.effect is Effect.WRITE:
            return self._replacements.replaced(state, later_maps)
        return self._last_tries.get((call.path, call.tool, call.digest), 0) > call.occurrence

    @cached_property
    def _replacements(self) -> Replacements:
        history = self._history
        children, failed_items = dict(history.children), dict(history.failed_items)
        return Replacements(history.calls, children, failed_items, history.order)

    def _was_seen_first(self, failed: Call) -> bool:
        """Whether its error had been delivered when a model call was asked for on its path.

        `Replacements` can't tell: it goes by when a failure was recorded, and delivery comes later.
        """
        if not self._history.order.is_known:
            return True
        answered, last_asked = self._places
        since = answered.get(failed.id)
        return since is not None and any(last_asked.get(p, 0) > since for p in lineage(failed.path))

    @cached_property
    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        """Positions among the turns: each call's answer, and by path the last model call."""
        order, paths = self._history.order, {}
        for state in filter(is_paid_for, self._history.calls):
            paths[state.call.id] = state.call.path
            for inner in filter(None, lineage(state.call.path)):
                # A child flow's turn has its path for a key, and a tool's has the call's id.
                paths[inner] = paths[last_segment(inner).removeprefix(CALL_SEGMENT)] = parent(inner)
        answered: dict[str, int] = {}
        last_asked: dict[str, int] = {}
        for place, turn in enumerate((*order.turns, *order.earlier)):
            if turn.kind is TurnKind.ANSWER:
                answered.setdefault(turn.key, place)
            elif turn.kind is TurnKind.ASK and turn.key in paths:
                last_asked[paths[turn.key]] = place
        return answered, last_asked

    @cached_property
    def _model_calls(self) -> Replacements:
        history = self._history
        children, failed_items = dict(history.children), dict(history.failed_items)
        return Replacements(history.calls, children, failed_items, counts=is_paid_for)

    @cached_property
    def _last_tries(self) -> dict[tuple[str, str, str], int]:
        """The last binding occurrence of each call: where the step's own retry loop ended."""
        calls = (state.call for state in self._history.calls if is_binding(state))
        ordered = sorted(calls, key=lambda call: call.occurrence)
        return {(call.path, call.tool, call.digest): call.occurrence for call in ordered}
