"""The turns that a pass is to take, in the order in which an earlier pass took them.

The *required* turns come first. They are this attempt's, so the same code takes them all again, and
nothing new is sent until it has. The *advisory* turns follow. They are from earlier attempts or a
fork's parent, and only put recorded answers in order.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping

from attrs import define, evolve

from affidavit.contracts.matching.history import (
    ANOTHER_ATTEMPT,
    NO_HISTORY,
    History,
    MatchPolicy,
    RecordedCall,
    has_outcome,
)
from affidavit.contracts.record.events import CallState, Turn
from affidavit.contracts.vocabulary import Cut, Effect, TurnKind

MAIN_LANE = 1
UNKNOWN_LANE = 0
"""For turns of format 1, which doesn't say which task made a call or just when it gave up.

Also for those that only an earlier pass took, whose tasks can't be matched with the latest pass's.
"""


@define(eq=False)
class Slot:
    """One recorded call's place in the order: its `ASK` turn, and the turn that ended its wait."""

    ask: Turn
    required: bool
    stale: bool = False
    """The latest pass whose order is known didn't ask for it."""
    end: Turn | None = None
    taken: bool = False
    """This pass has asked for it, or skipped it."""
    over: bool = False
    """Later turns no longer wait for it."""

    @property
    def was_given_up(self) -> bool:
        return self.end is not None and self.end.kind is not TurnKind.ANSWER


_NO_TURNS: deque[tuple[Turn, Slot]] = deque(maxlen=0)
"""Shared by all orders with no turns, since an empty deque is large."""


class RecordedOrder:
    def __init__(
        self, history: History, policy: MatchPolicy, own: Mapping[str, RecordedCall]
    ) -> None:
        self.turns = _NO_TURNS
        self.lanes: dict[int, deque[Slot]] = {}
        self._slots: dict[str, deque[Slot]] = {}
        self._open: dict[str, deque[Slot]] = {}
        order = history.order
        self.stored = order.turns if ANOTHER_ATTEMPT != order.attempt == policy.attempt else ()
        """The required turns, if `calls.ordered` events list them."""
        self.implied = not order.is_known and _is_this_attempt(history, policy, own)
        """Whether the required turns follow from the order of the calls' own events."""
        self.required_turns = 0
        if own or order.turns or order.earlier:
            self._read(history, policy, own)

    def _read(self, history: History, policy: MatchPolicy, own: Mapping[str, RecordedCall]) -> None:
        self.turns = deque()
        order = history.order
        self._has_lanes = any(turn.lane for turn in order.turns)
        states = [recorded.state for recorded in own.values()]
        required = (
            implied_turns(states, history.format, policy.attempt) if self.implied else self.stored
        )
        fresh = {key for key, recorded in own.items() if recorded.state.call.tool in policy.fresh}
        self._extend((turn for turn in required if turn.key not in fresh), required=True)
        self.required_turns = len(self.turns)
        if policy.sends and not self.implied:
            # A call that was skipped may have been asked for after all.
            asked = {turn.key for turn in order.turns if turn.kind is TurnKind.ASK}
            latest = order.turns[len(self.stored) :]
            kept = (t for t in latest if t.kind is not TurnKind.SKIP or t.key not in asked)
            older = (*kept, *order.earlier)
            advisory = self._advisory_turns(older, own, history.format)
            self._extend(without_stale_lanes(advisory, asked), required=False)

    def take(self, key: str) -> Slot | None:
        if slot := _first_untaken(self._slots.get(key)):
            slot.taken = True
        return slot

    def next_in(self, lane: int) -> Slot | None:
        """What the task that had this lane asked for next."""
        return _first_untaken(self.lanes.get(lane))

    def put_back(self, slot: Slot) -> None:
        slot.taken = False
        for slots in (self._slots[slot.ask.key], self.lanes[slot.ask.lane]):
            if slot not in slots:
                slots.appendleft(slot)

    def _extend(self, turns: Iterable[Turn], *, required: bool) -> None:
        for turn in turns:
            if turn.kind is TurnKind.ASK:
                slot = Slot(turn, required, stale=self._has_lanes and turn.lane == UNKNOWN_LANE)
                self._slots.setdefault(turn.key, deque()).append(slot)
                self._open.setdefault(turn.key, deque()).append(slot)
                self.lanes.setdefault(turn.lane, deque()).append(slot)
            elif turn.kind is TurnKind.SKIP:
                slot = Slot(turn, required, taken=True, over=True)
            elif waiting := self._open.get(turn.key):
                slot = waiting.popleft()
                slot.end = turn
            else:
                continue
            self.turns.append((turn, slot))

    def _advisory_turns(
        self, older: tuple[Turn, ...], own: Mapping[str, RecordedCall], format: int
    ) -> Iterator[Turn]:
        """An `ASK` and an `ANSWER` for each outcome that the required turns don't account for."""
        ordered = {turn.key for turn in older if turn.kind is TurnKind.ANSWER}
        rest = implied_turns((r.state for key, r in own.items() if key not in ordered), format)
        # What this attempt asked for and never got to see depends on no older turn.
        unseen = [turn for turn in rest if self._open.get(turn.key)]
        done = {(turn.kind, turn.key) for turn, _ in self.turns}
        last_bound = max((r.state.opened for r in own.values() if r.binding), default=0)
        required = {key for _, key in done}
        for turn in (*unseen, *older, *rest):
            if (turn.kind, turn.key) in done or (TurnKind.SKIP, turn.key) in done:
                continue
            state = own[turn.key].state if turn.key in own else None
            if state and turn.key not in required and is_lost_race(turn, state, done):
                done.discard((TurnKind.ASK, turn.key))
                yield turn
                continue
            done.add((turn.kind, turn.key))
            if is_branch(turn.key) or (state and has_outcome(state)):
                if turn.kind in (TurnKind.ASK, TurnKind.ANSWER):
                    yield turn
            elif (
                state
                and turn.kind in (TurnKind.ASK, TurnKind.DROP)
                and _may_have_fed_a_binding_call(state, last_bound)
            ):
                yield turn


def implied_turns(states: Iterable[CallState], format: int, attempt: int = 0) -> list[Turn]:
    """The order of calls that no `calls.ordered` event lists, which is that of their own events."""
    placed, lane = [], MAIN_LANE if format > 1 else UNKNOWN_LANE
    for state in states:
        key, closed = state.call.id, max(state.opened, state.closed)
        placed.append((state.opened, 0, Turn(TurnKind.ASK, key, lane)))
        is_write = state.call.effect is Effect.WRITE
        gave_up = state.left or (state.cut is Cut.ABANDONED and not is_write)
        if format == 1 and gave_up and (state.attempt == attempt or not has_outcome(state)):
            waited_us = max(state.waited_us, state.ended_us - state.started_us)
            kind = TurnKind.LEAVE if is_write else TurnKind.DROP
            placed.append((closed, 1, Turn(kind, key, waited_us=waited_us)))
        elif has_outcome(state):
            placed.append((max(closed, state.failed_again), 1, Turn(TurnKind.ANSWER, key)))
    return [turn for *_, turn in sorted(placed, key=lambda each: each[:2])]


def is_lost_race(turn: Turn, state: CallState, seen: Collection[tuple[TurnKind, str]]) -> bool:
    """Whether at this turn a wait was given up that got its outcome when it was asked for again.

    A retry or a fork gives it up there too. Otherwise the loser would take the outcome with it.
    """
    was_awaited = state.call.effect is Effect.WAIT or state.approved or state.by is not None
    is_open = (TurnKind.ASK, turn.key) in seen and (TurnKind.ANSWER, turn.key) not in seen
    return turn.kind is TurnKind.LEAVE and is_open and was_awaited and has_outcome(state)


def without_stale_lanes(turns: Iterable[Turn], latest: Collection[str]) -> Iterator[Turn]:
    """Forget the lane of each turn whose key the `latest` pass didn't ask for, if that is known."""
    for turn in turns:
        yield evolve(turn, lane=UNKNOWN_LANE) if latest and turn.key not in latest else turn


def is_branch(key: str) -> bool:
    """Whether a turn's key is the path of a map or a child flow, and not the id of a call."""
    return "/" in key


def _first_untaken(slots: deque[Slot] | None) -> Slot | None:
    while slots and slots[0].taken:
        slots.popleft()
    return slots[0] if slots else None


def _is_this_attempt(
    history: History, policy: MatchPolicy, own: Mapping[str, RecordedCall]
) -> bool:
    """Whether the recorded calls were made by the present attempt.

    A later attempt lists its order in `calls.ordered` events, but in format 1 none did.
    """
    if not policy.sends:
        return policy.attempt != ANOTHER_ATTEMPT
    if not own:
        return True
    current = [r.state.attempt == policy.attempt for r in own.values()]
    borrows = any(recorded.inherited for recorded in own.values())
    return not borrows and (all(current) or (history.format == 1 and any(current)))


def _may_have_fed_a_binding_call(stream: CallState, last_bound: int) -> bool:
    """Whether a binding call may have been made from what an unfinished stream gave."""
    left = stream.cut is Cut.ABANDONED and stream.result is not None
    return left and last_bound > (stream.resent or stream.opened)


_NOTHING_RECORDED = RecordedOrder(NO_HISTORY, MatchPolicy(), {})


def order_of(
    history: History, policy: MatchPolicy, own: Mapping[str, RecordedCall]
) -> RecordedOrder:
    """All first passes share one. It has no slots, so nothing can change it."""
    is_first = history is NO_HISTORY and policy.sends
    return _NOTHING_RECORDED if is_first else RecordedOrder(history, policy, own)
