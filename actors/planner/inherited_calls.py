"""The calls of another run that can answer this one's: a fork's parent, or a replay's source."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from attrs import evolve

from affidavit.actors.planner.state import FlowFrame
from affidavit.contracts.answers.edits import edited_calls
from affidavit.contracts.matching.history import NO_HISTORY, History
from affidavit.contracts.names import CALL_SEGMENT, RECONCILE_SEGMENT, join, lineage, within
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import (
    NO_ORDER,
    enclosing_calls,
    is_tool_call,
    may_have_written,
    moved_inside,
)
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.state import Record, denied_by_guards
from affidavit.contracts.record.undos import is_undoing
from affidavit.contracts.upgrades.old_writes import OldWrites
from affidavit.contracts.vocabulary import StepStatus, Visibility

_NO_IDS: frozenset[str] = frozenset()


class _Index(NamedTuple):
    by_step: Mapping[str, Sequence[str]]
    """The ids of the calls at or under each path."""
    nested: Mapping[str, Sequence[str]]
    """The ids of the calls inside each call."""
    writes: Sequence[str]
    children: Mapping[str, Sequence[str]]
    """The child flows at or under each path."""


def _index_of(calls: Mapping[str, e.CallInherited], flows: Iterable[str]) -> _Index:
    by_step: dict[str, list[str]] = {}
    nested: dict[str, list[str]] = {}
    for call_id, each in calls.items():
        for path in lineage(each.state.call.step):
            by_step.setdefault(path, []).append(call_id)
        for outer in enclosing_calls(each.state.call.path):
            nested.setdefault(outer, []).append(call_id)
    children: dict[str, list[str]] = {}
    for child in filter(None, flows):
        for path in lineage(child):
            children.setdefault(path, []).append(child)
    writes = [call_id for call_id, each in calls.items() if may_have_written(each.state)]
    return _Index(by_step, nested, writes, children)


_NO_INDEX = _index_of({}, ())


class InheritedCalls:
    """Indexes those calls, and builds the `History` that the executors match new calls against."""

    def __init__(self, fold: Fold, source: Record | None) -> None:
        self._fold = fold
        self._source = source
        self._calls = fold.inherited if source is None else _all_calls(source)
        self._asked_again = _NO_IDS if source is None else _refused_by_guards(source)
        """Calls that a guard denied. They keep their place in the order, but are guarded anew."""
        children = fold.started.children if source is None else source.flows
        self._index = _index_of(self._calls, children) if self._calls or children else _NO_INDEX
        self._is_original = not (source or fold.started.parent) and fold.started.format == e.FORMAT
        """It is neither a fork nor a replay, and was begun in the present format."""

    def history(self, step: str, *, is_new: bool) -> History:
        """The recorded calls, child flows and order for a pass through `step`."""
        if is_new and self._is_original:
            return NO_HISTORY
        fold, source = self._fold, self._source
        inherited = self._found(self._index.by_step.get(step, ()))
        children = tuple((child, 0) for child in self._index.children.get(step, ()))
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
            replies_bind_from=fold.upgrades.at if fold.steps[step].started.judge else 0,
        )
        return NO_HISTORY if history == NO_HISTORY else history

    def payloads(self, step: str, history: History) -> frozenset[Ref]:
        """The value for `RunStep.recorded`."""
        if history is NO_HISTORY:
            return _NO_IDS
        flows = (self._source or self._fold).flows
        children = (flows[child] for child, _ in history.children if child in flows)
        refs: list[Ref | None] = [i.value for child in children for i in child.admission.inputs]
        if self._source and (state := self._source.steps.get(step)):
            refs += state.output, state.error, *self._products.get(step, ())
        return frozenset(filter(None, refs))

    @cached_property
    def _products(self) -> dict[str, list[Ref | None]]:
        found: dict[str, list[Ref | None]] = {}
        for product in self._source.products.values() if self._source else ():
            made = product.event
            ref = made.value if isinstance(made, e.ArtifactMade) else made.detail
            found.setdefault(made.step, []).append(ref)
        return found

    def inside(self, call: e.Call, *, is_new: bool) -> History:
        """The history of the calls that a tool made itself when `call` was sent before."""
        if is_new and self._is_original:
            return NO_HISTORY
        path = join(call.path, CALL_SEGMENT + call.id)
        states, children = self._fold.inside(call.id)
        children += ((child, 0) for child in self._index.children.get(path, ()))
        inherited = self._found(self._index.nested.get(call.id, ()))
        if not (states or children or inherited):
            return NO_HISTORY
        order = self._fold.order(path)
        return History(calls=(*states,), inherited=inherited, children=(*children,), order=order)

    def other_steps_writes(
        self, step: str, tools: frozenset[str], frames: Mapping[str, FlowFrame]
    ) -> tuple[tuple[e.CallInherited, ...], frozenset[str]]:
        """In a fork, the parent's writes in other steps that this step could repeat.

        After an upgrade, likewise those of finished steps which may have moved to this one.
        Also gives the ids of those that the step which made them will no longer ask for.
        """
        if is_undoing(step):
            return (), _NO_IDS
        fold = self._fold
        moved = tuple(
            e.CallInherited(fold.calls[call])
            for upgrade in fold.upgrades.events
            for to, call in upgrade.moved
            if within(step, to)
        )
        if self._source or not self._index.writes:
            return moved, _NO_IDS
        calls = tuple(
            each
            for each in self._found(self._index.writes)
            if each.state.call.tool in tools and not within(each.state.call.step, step)
        )
        writes = (each.state.call for each in calls)
        return calls + moved, frozenset(
            call.id for call in writes if self._is_unowned(call, frames)
        )

    @cached_property
    def old_writes(self) -> OldWrites:
        return OldWrites(self._fold)

    @cached_property
    def edited(self) -> frozenset[tuple[str, str]]:
        """The tool and digest of each call that a person edited, before a fork or an upgrade."""
        fold = self._fold
        earlier = (state for state in fold.requests.values() if state.opened < fold.upgrades.at)
        return frozenset(edited_calls(fold.started, earlier))

    def _found(self, ids: Iterable[str]) -> tuple[e.CallInherited, ...]:
        calls = (self._calls[call_id] for call_id in ids if call_id in self._calls)
        return tuple(o for o in calls if RECONCILE_SEGMENT not in o.state.call.path)

    def guarded_at(self, call: str) -> int | None:
        """In a replay, the sequence number at which a recorded call was guarded."""
        recorded = self._source.calls.get(call) if self._source else None
        if recorded is None:
            return None
        return recorded.closed if call in self._asked_again else recorded.opened

    def sent_edit(self, call: str) -> Ref | None:
        """The arguments that a recorded call was sent with, if a person had edited them."""
        state = self._calls[call].state if call in self._calls else None
        return state.edited if state and state.tries else None

    def recorded_under(self, step: str) -> list[e.CallState]:
        """In a replay, a step's recorded calls but for those that its guards refused."""
        ids = (i for i in self._index.by_step.get(step, ()) if i not in self._asked_again)
        return [self._calls[call_id].state for call_id in ids]

    def visibility_of(self, step: str) -> Visibility:
        """A replay's guard may see the calls of a step that so far only the record has started."""
        states = (run.steps.get(step) for run in (self._source, self._fold) if run)
        return Visibility.narrowest(*(state.started.visibility for state in states if state))

    def draws(self, step: str) -> tuple[e.Drawn, ...]:
        return tuple((self._source or self._fold).draws.get(step, ()))

    def take(self, call: e.Call, source: str) -> list[e.CallReused]:
        """Events that give `call` the outcome of `source`, and copy the calls made inside that."""
        if source not in self._calls or source in self._asked_again:
            return []
        inner = [
            self._calls[call_id].state
            for call_id in self._index.nested.get(source, ())
            if call_id in self._calls and call_id not in self._fold.calls
        ]
        own = evolve(self._calls[source].state, call=call, source=source)
        states = own, *moved_inside(inner, source, call)
        return [e.CallReused(state) for state in states]

    def _is_unowned(self, call: e.Call, frames: Mapping[str, FlowFrame]) -> bool:
        """Whether the step that made a write is gone, has lost the tool, or is done without it."""
        frame = next(frames[path] for path in lineage(call.step) if path in frames)
        name = call.step.removeprefix(join(frame.path, "")).partition("/")[0]
        state = self._fold.steps.get(join(frame.path, name))
        finished = state is not None and state.status is StepStatus.FINISHED
        tools = frame.program.tools.get(name)
        return finished or tools is None or (is_tool_call(call) and call.tool not in tools)


def _all_calls(source: Record) -> dict[str, e.CallInherited]:
    return {call_id: e.CallInherited(state) for call_id, state in source.calls.items()}


def _refused_by_guards(source: Record) -> frozenset[str]:
    """The refusals of guards that a step saw. A replay asks the guards again."""
    denied = denied_by_guards(source)
    asked = {
        state.request.call.id
        for state in source.requests
        if state.request.call and state.answer and not state.answer.granted
    }
    return frozenset(
        call_id
        for call_id, state in source.calls.items()
        if call_id in denied
        and not state.call.undoes
        and not (call_id in asked or state.left or enclosing_calls(state.call.path))
    )
