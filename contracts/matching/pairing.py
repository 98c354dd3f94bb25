"""Which recorded model call answers one whose arguments an upgrade has changed.

An upgrade's trial pairs them by their place among their tool's calls on their path. The changed
call then goes by the recorded one's id, so that its turns and its reply are found like any other's.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby

from affidavit.contracts.matching.history import (
    ANOTHER_ATTEMPT,
    History,
    MatchPolicy,
    RecordedCall,
    has_outcome,
    is_paid_for,
)
from affidavit.contracts.matching.incoming import MAIN, Action, EndPass, IncomingCall
from affidavit.contracts.record.calls import call_id, same_bound
from affidavit.contracts.record.events import Call, CallState, Turn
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
        self._early: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        """The recorded calls that have overtaken one which is still to be asked for."""

    def is_paired(self, call: Call) -> bool:
        return signature(call) in self.found or signature(call) in self._policy.pairs

    def id_for(self, call: Call, incoming: IncomingCall) -> str | EndPass:
        """The id that a model call goes by, or why a trial can give it none."""
        asked = signature(call)
        if asked not in self._ids:
            key = self._place(call, incoming) if self._policy.trial else self._usual_id(call)
            if isinstance(key, EndPass):
                return key
            self._ids[asked] = key
            self._taken.add(key)
        return self._ids[asked]

    def _usual_id(self, call: Call) -> str:
        key = self._policy.pairs.get(signature(call), call.id)
        while key in self._taken:  # A changed call has had that reply, so this one is new.
            key = call_id(call.path, call.tool, key, 0)
        return key

    def _place(self, call: Call, incoming: IncomingCall) -> str | EndPass:
        usual, group = self._usual_id(call), (call.path, call.tool)
        if usual in self._record and not self._has_a_place(usual):
            return usual
        places, early = self._places.get(group, deque()), self._early[group]
        while places and places[0].id in self._taken:
            early.discard(places.popleft().id)
        here, is_recorded = places[0] if places else None, self._has_a_place(usual)
        if here and here.id == usual and (same_bound(here, call) or self.is_paired(call)):
            if self.is_paired(call):
                self._changed.add(group)
            return usual
        batch = self._batches.get(here.id) if here else None
        if here and is_recorded and here.id != usual:
            # Tasks may overtake each other, if they began together or no call has changed.
            is_free = incoming.caller not in (MAIN, call.path) and group not in self._changed
            if is_free or (batch is not None and batch == self._batches.get(usual)):
                early.add(usual)
                return usual
        if batch is not None and incoming.order_is_chance:
            return EndPass(Action.AMBIGUOUS)
        if not (here and (here.digest, here.receiver) == (call.digest, call.receiver)):
            known = self._policy.pairs.get(signature(call), call.id)
            if is_recorded or self._has_a_place(known) or early:
                return EndPass(Action.DIVERGE, call)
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

    @cached_property
    def _batches(self) -> dict[str, str]:
        """For unlike calls of one tool that several tasks asked for at once, the first's id."""
        order, batches = self._history.order, dict[str, str]()
        for _, turns in groupby((*order.earlier, *order.turns), lambda turn: turn.kind):
            groups: dict[tuple[str, str], list[tuple[Turn, Call]]] = {}
            for turn in turns:
                if turn.kind is TurnKind.ASK and self._has_a_place(turn.key):
                    call = self._record[turn.key].state.call
                    groups.setdefault((call.path, call.tool), []).append((turn, call))
            for asked in groups.values():
                lanes = {turn.lane for turn, _ in asked}
                kinds = {(call.digest, call.bound, call.receiver) for _, call in asked}
                if len(lanes) > 1 and len(kinds) > 1:
                    batches.update((call.id, asked[0][1].id) for _, call in asked)
        return batches
