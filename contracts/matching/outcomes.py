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
from affidavit.contracts.vocabulary import CallStatus, Effect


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
        if self._model_calls.replaced(state):
            return True  # The model may have been told of it, and the step is held to that call.
        if call.effect is Effect.WRITE:
            return self._replacements.replaced(state, later_maps)
        return self._last_tries.get((call.path, call.tool, call.digest), 0) > call.occurrence

    @cached_property
    def _replacements(self) -> Replacements:
        history = self._history
        return Replacements(history.calls, dict(history.children), dict(history.failed_items))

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
