"""Which recorded model call answers one whose arguments an upgrade has changed.

An upgrade's trial pairs them by their place among their tool's calls on their path. The changed
call then goes by the recorded one's id, so that its turns and its reply are found like any other's.
"""

from collections import deque
from collections.abc import Mapping
from functools import cached_property

from affidavit.contracts.matching.history import (
    ANOTHER_ATTEMPT,
    History,
    MatchPolicy,
    RecordedCall,
    has_outcome,
    is_paid_for,
)
from affidavit.contracts.record.calls import call_id, same_bound
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.vocabulary import Effect, TurnKind


def signature(call: Call) -> str:
    """Its id, unless a `partial` has bound values, which a prompt may be among."""
    return call_id(call.id, call.tool, call.bound, 0) if call.bound else call.id


class Pairing:
    def __init__(
        self, policy: MatchPolicy, history: History, record: Mapping[str, RecordedCall]
    ) -> None:
        self.found: dict[str, str] = {}
        """The pairs that this trial has made, and the record lacks."""
        self._policy, self._history, self._record = policy, history, record
        self._ids: dict[str, str] = {}
        self._taken: set[str] = set()
        self._changed: set[tuple[str, str]] = set()
        self._reordered: set[tuple[str, str]] = set()

    def is_paired(self, call: Call) -> bool:
        return signature(call) in self.found or signature(call) in self._policy.pairs

    def id_for(self, call: Call, *, in_sequence: bool) -> str | None:
        """The id that a model call goes by, or `None` if the record has it at another place."""
        asked = signature(call)
        if asked not in self._ids:
            key: str | None = self._usual_id(call)
            if self._policy.trial and (key := self._place(call, in_sequence=in_sequence)) is None:
                return None
            assert key is not None
            self._ids[asked] = key
            self._taken.add(key)
        return self._ids[asked]

    def _usual_id(self, call: Call) -> str:
        key = self._policy.pairs.get(signature(call), call.id)
        while key in self._taken:  # A changed call has had that reply, so this one is new.
            key = call_id(call.path, call.tool, key, 0)
        return key

    def _place(self, call: Call, *, in_sequence: bool) -> str | None:
        usual, group = self._usual_id(call), (call.path, call.tool)
        if usual in self._record and not self._has_a_place(usual):
            return usual
        places = self._places.get(group, deque())
        while places and places[0].id in self._taken:
            places.popleft()
        here, is_recorded = places[0] if places else None, self._has_a_place(usual)
        if here and here.id == usual and (same_bound(here, call) or self.is_paired(call)):
            if self.is_paired(call):
                self._changed.add(group)
            return usual
        if here and is_recorded and not (here.id == usual or in_sequence or group in self._changed):
            self._reordered.add(group)  # Tasks may overtake each other, while no call has changed.
            return usual
        if not (here and (here.digest, here.receiver) == (call.digest, call.receiver)):
            known = self._policy.pairs.get(signature(call), call.id)
            if is_recorded or self._has_a_place(known) or (here and group in self._reordered):
                return None
        if here is None:
            return usual
        self._changed.add(group)
        self.found[signature(call)] = here.id
        return here.id

    def _has_a_place(self, key: str) -> bool:
        recorded = self._record.get(key)
        if recorded is None or recorded.inherited or recorded.state.call.effect is not Effect.MODEL:
            return False
        state = recorded.state
        # A person approves only the very arguments that they saw.
        was_made = has_outcome(state) or (state.tries > 0 and not state.approved)
        is_current = self._policy.attempt in (state.attempt, ANOTHER_ATTEMPT)
        return is_paid_for(state) or (was_made and is_current)

    @cached_property
    def _places(self) -> dict[tuple[str, str], deque[Call]]:
        asked: dict[str, int] = {}
        for turn in self._history.order.turns:
            if turn.kind is TurnKind.ASK:
                asked.setdefault(turn.key, len(asked))

        def position(state: CallState) -> tuple[int, int]:
            return asked.get(state.call.id, len(asked)), state.opened

        places: dict[tuple[str, str], deque[Call]] = {}
        states = (each.state for key, each in self._record.items() if self._has_a_place(key))
        for state in sorted(states, key=position):
            places.setdefault((state.call.path, state.call.tool), deque()).append(state.call)
        return places
