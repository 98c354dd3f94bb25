"""The outcomes that a fork or a replay can borrow from another run."""

from collections.abc import Iterable, Mapping

from attrs import evolve

from affidavit.actors.planner.state import Frame
from affidavit.contracts.matching.history import NO_HISTORY, History
from affidavit.contracts.names import CALL_SEGMENT, RECONCILE_SEGMENT, join, lineage, within
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import NO_ORDER, enclosing_calls, may_have_written
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import CallStatus, StepStatus, Visibility


class Loans:
    def __init__(self, fold: Fold, source: Record | None) -> None:
        self._fold = fold
        self._source = source
        self._offers = fold.inherited if source is None else _all_calls(source)
        self._asked_again = frozenset() if source is None else _refused_by_guards(source)
        """Offered only so that each keeps its turn among the answers, and never lent."""
        self._by_step: dict[str, list[str]] = {}
        self._nested: dict[str, list[str]] = {}
        self._writes: list[str] = []
        for call_id, offer in self._offers.items():
            call = offer.state.call
            for path in lineage(call.step):
                self._by_step.setdefault(path, []).append(call_id)
            for outer in enclosing_calls(call.path):
                self._nested.setdefault(outer, []).append(call_id)
            if source is None and may_have_written(offer.state):
                self._writes.append(call_id)
        self._children: dict[str, list[str]] = {}
        for child in filter(None, fold.started.children if source is None else source.flows):
            for path in lineage(child):
                self._children.setdefault(path, []).append(child)

    def history(self, step: str) -> History:
        """All that a pass through `step` is held to or answered from."""
        fold, source = self._fold, self._source
        inherited = self._offered(self._by_step.get(step, ()))
        children = tuple((child, 0) for child in self._children.get(step, ()))
        if source is not None:
            order = source.orders.get(step, NO_ORDER)
            return History(
                inherited=inherited, children=children, order=order, format=source.started.format
            )
        states = (s for s in fold.calls_under(step) if RECONCILE_SEGMENT not in s.call.path)
        history = History(
            calls=tuple(states),
            inherited=inherited,
            children=(*children, *fold.children_under(step)),
            failed_items=tuple(each for each in fold.failed_items.items() if within(each[0], step)),
            order=fold.order(step),
            format=fold.started.format,
        )
        return NO_HISTORY if history == NO_HISTORY else history

    def inside(self, call: e.Call) -> History:
        """The same for the code of a tool that is about to be sent."""
        path = join(call.path, CALL_SEGMENT + call.id)
        states, children = self._fold.inside(call.id)
        children += ((child, 0) for child in self._children.get(path, ()))
        inherited = self._offered(self._nested.get(call.id, ()))
        if not (states or children or inherited):
            return NO_HISTORY
        order = self._fold.order(path)
        return History(calls=(*states,), inherited=inherited, children=(*children,), order=order)

    def foreign(
        self, step: str, tools: frozenset[str], frames: Mapping[str, Frame]
    ) -> tuple[tuple[e.CallInherited, ...], frozenset[str]]:
        """In a fork, other steps' writes that this one could repeat, and which are orphans."""
        offers = tuple(
            offer
            for offer in self._offered(self._writes)
            if offer.state.call.tool in tools and not within(offer.state.call.step, step)
        )
        calls = (offer.state.call for offer in offers)
        return offers, frozenset(call.id for call in calls if self._is_orphan(call, frames))

    def _offered(self, ids: Iterable[str]) -> tuple[e.CallInherited, ...]:
        offers = (self._offers[call_id] for call_id in ids if call_id in self._offers)
        return tuple(o for o in offers if RECONCILE_SEGMENT not in o.state.call.path)

    def guarded_at(self, call: str) -> int | None:
        """In a replay, the sequence number at which a recorded call was guarded."""
        recorded = self._source.calls.get(call) if self._source else None
        if recorded is None:
            return None
        return recorded.closed if call in self._asked_again else recorded.opened

    def recorded_under(self, step: str) -> list[e.CallState]:
        """In a replay, a step's recorded calls but for those that its guards refused."""
        ids = (i for i in self._by_step.get(step, ()) if i not in self._asked_again)
        return [self._offers[call_id].state for call_id in ids]

    def visibility_of(self, step: str) -> Visibility:
        """A replay's guard may see the calls of a step that so far only the record has started."""
        states = (run.steps.get(step) for run in (self._source, self._fold) if run)
        return Visibility.narrowest(*(state.started.visibility for state in states if state))

    def draws(self, step: str) -> tuple[e.Drawn, ...]:
        return tuple((self._source or self._fold).draws.get(step, ()))

    def take(self, call: e.Call, source: str) -> list[e.CallReused]:
        """Events that give `call` the outcome of `source`, and copy the calls made inside that."""
        if source not in self._offers or source in self._asked_again:
            return []
        inner = [
            self._offers[call_id].state
            for call_id in self._nested.get(source, ())
            if call_id in self._offers and call_id not in self._fold.calls
        ]
        states = [
            evolve(self._offers[source].state, call=call, source=source),
            *(evolve(s, call=evolve(s.call, step=call.step), source=s.call.id) for s in inner),
        ]
        return [e.CallReused(state) for state in states]

    def _is_orphan(self, call: e.Call, frames: Mapping[str, Frame]) -> bool:
        """Whether the step that made a write is gone, has lost the tool, or is done without it."""
        frame = next(frames[path] for path in lineage(call.step) if path in frames)
        name = call.step.removeprefix(join(frame.path, "")).partition("/")[0]
        state = self._fold.steps.get(join(frame.path, name))
        finished = state is not None and state.status is StepStatus.FINISHED
        return finished or call.tool not in frame.program.tools.get(name, ())


def _all_calls(source: Record) -> dict[str, e.CallInherited]:
    return {call_id: e.CallInherited(state) for call_id, state in source.calls.items()}


def _refused_by_guards(source: Record) -> frozenset[str]:
    """The refusals of guards that a step saw. A replay asks the guards again."""
    guards = {f.rule for found in source.findings.values() for f in found if f.engine == "guard"}
    asked = {
        state.request.call.id
        for state in source.requests
        if state.request.call and state.answer and not state.answer.granted
    }
    return frozenset(
        call_id
        for call_id, state in source.calls.items()
        if state.status is CallStatus.DENIED
        and state.by in guards
        and not (call_id in asked or state.left or enclosing_calls(state.call.path))
    )
