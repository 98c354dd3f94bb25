"""Which recorded outcomes answer a call, and which calls are made anew."""

from collections.abc import Iterable
from functools import cached_property

from affidavit.contracts.matching.history import (
    History,
    RecordedCall,
    has_outcome,
    is_binding,
    is_paid_for,
)
from affidavit.contracts.matching.policy import Policy
from affidavit.contracts.matching.replacements import Replacements
from affidavit.contracts.names import CALL_SEGMENT, last_segment, lineage, parent
from affidavit.contracts.record.events import Call
from affidavit.contracts.vocabulary import CallStatus, Effect, TurnKind


class Outcomes:
    def __init__(self, history: History, policy: Policy) -> None:
        self._history = history
        self._attempt = policy.attempt

    def stands(self, recorded: RecordedCall, later_maps: Iterable[str]) -> bool:
        """A failure of an earlier attempt stands only if the step got past it in another way."""
        state, call = recorded.state, recorded.state.call
        if state.status is not CallStatus.FAILED or not state.final:
            return has_outcome(state)
        if recorded.loan or state.source or state.attempt == self._attempt:
            return True
        if self._model_calls.replaced(state) and self._was_seen_first(call):
            return True  # The model may have been told of it, and the step is held to that call.
        if call.effect is Effect.WRITE:
            return self._replacements.replaced(state, later_maps)
        return self._last_tries.get((call.path, call.tool, call.digest), 0) > call.occurrence

    @cached_property
    def _replacements(self) -> Replacements:
        history = self._history
        return Replacements(history.calls, dict(history.children), dict(history.failed_items))

    def _was_seen_first(self, failed: Call) -> bool:
        """Whether its error had been delivered when a model call was asked for on its path."""
        if not self._history.order.is_known:
            return True
        answered, last_asked = self._places
        since = answered.get(failed.id)
        return since is not None and any(last_asked.get(p, 0) > since for p in lineage(failed.path))

    @cached_property
    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        """In the order: each call's answer, and by path, the last asking that led to a model."""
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
        return Replacements(history.calls, children, failed_items, is_paid_for)

    @cached_property
    def _last_tries(self) -> dict[tuple[str, str, str], int]:
        """The last binding occurrence of each call: where the step's own retry loop ended."""
        calls = (state.call for state in self._history.calls if is_binding(state))
        ordered = sorted(calls, key=lambda call: call.occurrence)
        return {(call.path, call.tool, call.digest): call.occurrence for call in ordered}
