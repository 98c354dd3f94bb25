"""Keeps a pass to its recorded order, and logs the order that the pass takes from there on."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from zlib import crc32

from affidavit.contracts.matching.history import RecordedCall
from affidavit.contracts.matching.incoming import MAIN, IncomingCall, Phase
from affidavit.contracts.matching.receivers import number_of
from affidavit.contracts.matching.recorded_order import (
    MAIN_LANE,
    UNKNOWN_LANE,
    RecordedOrder,
    Slot,
    is_branch,
)
from affidavit.contracts.names import lineage
from affidavit.contracts.record.events import Turn
from affidavit.contracts.vocabulary import Effect, TurnKind


class TurnLog:
    """The turns that this pass has taken, and which of them the record still lacks."""

    def __init__(self, stored: Sequence[Turn], *, implied: bool, outdated: bool) -> None:
        """`outdated` says that the record has calls, and no turns of this attempt."""
        self.implied = implied
        """No turns need recording, since the code's own task made its calls one at a time."""
        self.closed = False
        self._stored = stored
        self._turns: list[Turn] = []
        self._kept = 0
        """How many of the turns the record has."""
        self._follows_stored = True
        self._outdated = outdated

    def add(self, turn: Turn) -> None:
        if self.closed:
            return
        self._follows_stored &= self._kept < len(self._stored) and self._stored[self._kept] is turn
        self._kept += self._follows_stored
        self._turns.append(turn)

    def close(self, *, forget_leaving: bool = False) -> None:
        """Log no more turns. With `forget_leaving`, drop the calls that were given up last.

        Otherwise a pass that is thrown away would make the next give up a call where it did. A map
        that was given up is kept, since the next pass may ask for it again as the same work.
        """
        while forget_leaving and len(self._turns) > self._kept:
            last = self._turns[-1]
            if last.kind not in (TurnKind.LEAVE, TurnKind.DROP) or is_branch(last.key):
                break
            self._turns.pop()
        self.closed = True

    def take(self, *, ended: bool) -> tuple[int, tuple[Turn, ...]] | None:
        """The position from which the record's turns differ from this pass's, and those turns."""
        start, cut_short = self._kept, ended and (self._outdated or self._kept < len(self._stored))
        if self.implied or (start == len(self._turns) and not cut_short):
            return None
        self._kept, self._stored, self._follows_stored = len(self._turns), (), False
        self._outdated = False
        return start, tuple(self._turns[start:])


_MOST_WAITS = 3
"""After this many stalls over one tool, its calls are no longer waited for."""


def checksum(items: Sequence[str]) -> int:
    """Tells one order of a map's items from another."""
    return crc32("".join(items).encode())


class Sequencer:
    """Answers are delivered one at a time. After each, its caller runs until it yields."""

    def __init__(
        self,
        root: str,
        order: RecordedOrder,
        log: TurnLog,
        own: Mapping[str, RecordedCall],
    ) -> None:
        self.log = log
        self.required_turns = order.required_turns
        self.progress = 0
        self.caller_is_running = self.has_left_order = False
        self.delivering: IncomingCall | None = None
        self.waiting: dict[Slot, IncomingCall] = {}
        """The open calls that have a slot."""
        self._root, self._order, self._own = root, order, own
        self._open: dict[str, int] = {}
        self._lanes: dict[Hashable, int] = {MAIN: MAIN_LANE}
        self._last_lane = max((MAIN_LANE, *order.lanes))
        self._missed: defaultdict[str, int] = defaultdict(int)
        """By tool, how often this pass has waited in vain for one of its recorded calls."""
        self._last_turn_us = 0

    @property
    def head(self) -> Turn | None:
        return self._order.turns[0][0] if self._order.turns else None

    @property
    def is_free(self) -> bool:
        return not self.caller_is_running and self.delivering is None

    @property
    def has_one_lane(self) -> bool:
        """Only the code's own task has made calls, in the record and in this pass."""
        return self._last_lane == MAIN_LANE and UNKNOWN_LANE not in self._order.lanes

    def has_turn(self, incoming: IncomingCall) -> bool:
        slot = incoming.slot
        return slot is not None and slot.end is not None and slot.end is self.head and self.is_free

    def gap_after(self, incoming: IncomingCall) -> int | None:
        """How long after this answer the run had its next one. `None` if it had no more."""
        if incoming.slot is None or incoming.recorded is None:
            return None
        for turn, slot in self._order.turns:
            if turn.kind is TurnKind.ANSWER and slot is not incoming.slot and not slot.over:
                following = self._own.get(turn.key, incoming.recorded)
                return max(0, following.state.ended_us - incoming.recorded.state.ended_us)
        return None

    def open(self, incoming: IncomingCall) -> None:
        if incoming.caller is not MAIN or self._open or incoming.effect is None:
            self.log.implied = False
        self._open[incoming.path] = self._open.get(incoming.path, 0) + 1

    def take_slot(self, incoming: IncomingCall) -> None:
        """Give a call its place in the recorded order, if it has one."""
        if slot := self._order.take(incoming.key):
            incoming.slot, self.waiting[slot] = slot, incoming
            if not slot.stale:
                self._lanes.setdefault(incoming.caller, slot.ask.lane)
            incoming.reordered = bool(incoming.items) and slot.ask.count != checksum(incoming.items)
            incoming.in_task_order = slot.ask.lane == UNKNOWN_LANE or self._skip_left_out_reads(
                incoming, slot
            )
            self.progress += incoming.in_task_order

    def log_ask(self, incoming: IncomingCall) -> None:
        """Log an `ASK` turn that is not among the required ones."""
        incoming.ask_is_logged = True
        if incoming.caller not in self._lanes:
            self._last_lane = self._lanes[incoming.caller] = self._last_lane + 1
        # A timeout in the user's code may be all that leads from an open call to this one.
        waited_us = incoming.at_us - (0 if incoming.duplicate_of else self._last_turn_us)
        alone = len(self._open) == 1 == self._open.get(incoming.path)
        lane, waited_us = self._lanes[incoming.caller], 0 if alone else max(0, waited_us)
        count = number_of(incoming.call.receiver) if incoming.call else checksum(incoming.items)
        self.log.add(Turn(TurnKind.ASK, incoming.key, lane, waited_us, count))

    def leave_order(self, incoming: IncomingCall) -> None:
        """From here on, the call's recorded turns don't say when it is answered."""
        if (slot := incoming.slot) is not None:
            slot.over, incoming.slot = True, None
            del self.waiting[slot]

    def replaced_by(self, incoming: IncomingCall, *, in_any_task: bool) -> Slot | None:
        """The recorded call that a new one plainly stands in the place of.

        One that repeats an earlier call may be one more turn of a loop, and proves nothing.
        """
        if (lane := self._lanes.get(incoming.caller)) is not None:
            slot = self._order.next_in(lane)
        else:
            slots = (slot for _, slot in self._order.turns if not slot.over)
            slot = next(slots, None) if in_any_task and incoming.effect is Effect.MODEL else None
        is_open = slot is not None and not (slot.taken or incoming.counted[1])
        return slot if slot and is_open and self._tool_of(slot) == incoming.tool else None

    def answered(self, incoming: IncomingCall, count: int, waited_us: int) -> None:
        end = incoming.slot.end if incoming.slot else None
        self.progress += end is not None
        if end is not None and self.required_turns:
            self.log.add(end)
        else:
            if not incoming.ask_is_logged:  # It left the order, and must still be on record.
                self.log_ask(incoming)
            self.log.add(Turn(TurnKind.ANSWER, incoming.key, waited_us=waited_us, count=count))
        self.leave_order(incoming)
        self._close(incoming)

    def left(self, incoming: IncomingCall, at_us: int, count: int) -> bool:
        """The caller gave up. Says whether it got something first, which uses up the call's id."""
        slot, used_up = incoming.slot, incoming.effect is not None and count > 0
        self.log.implied = False
        if slot is not None and slot.end is None and not incoming.ask_is_logged:
            self.log_ask(incoming)  # Or a replay would find no `ASK`, and take it for new.
        if (
            slot is not None
            and slot.end is not None
            and slot.was_given_up
            and incoming.in_task_order
        ):
            # If its turn has yet to come, it stays in the order and is logged then.
            used_up = slot.end.kind is TurnKind.DROP
            del self.waiting[slot]
            self.progress += 1
            if slot.end is self.head or not self.required_turns:
                self.log.add(slot.end)
            if slot.end is self.head:
                self._pop_turn()
        elif incoming.ask_is_logged:
            kind = TurnKind.DROP if used_up else TurnKind.LEAVE
            self.log.add(Turn(kind, incoming.key, waited_us=at_us, count=count))
            self.leave_order(incoming)
        elif slot is not None:
            del self.waiting[slot]
            self._order.put_back(slot)
        self._close(incoming)
        return used_up

    def caller_yielded(self, at_us: int) -> None:
        self.caller_is_running, self._last_turn_us = False, at_us

    def advance(self) -> Iterator[IncomingCall]:
        """Take each turn that waits for nothing, and yield the calls whose turns have come."""
        turns = self._order.turns
        while turns and self.is_free:
            turn, slot = turns[0]
            incoming = self.waiting.get(slot)
            if not slot.taken:
                if not (self.waiting and self._missed[self._tool_of(slot)] >= _MOST_WAITS):
                    return
                self.skip(slot)
            elif incoming is not None and turn is slot.end:
                yield incoming
                if self.waiting.get(slot) is incoming:
                    return
                continue
            elif self.required_turns and (turn.kind is TurnKind.SKIP or not slot.over):
                self.log.add(turn)
                if incoming is not None:
                    incoming.ask_is_logged = True
            self._pop_turn()
            if incoming is not None:
                yield incoming

    def skip(self, slot: Slot) -> None:
        slot.taken = slot.over = self.has_left_order = True
        self.log.implied = False
        self.log.add(Turn(TurnKind.SKIP, slot.ask.key))

    def skip_call(self, key: str) -> None:
        if slot := self._order.take(key):
            self.skip(slot)

    def stop_waiting_for(self, tools: set[str]) -> None:
        for tool in tools:
            self._missed[tool] += _MOST_WAITS

    def make_advisory(self) -> None:
        """From here on the order only sorts recorded answers, and new calls don't wait for it."""
        self.log.implied &= not self.required_turns
        self.has_left_order = True
        self.required_turns = 0

    def skip_missing(self) -> IncomingCall | None:
        """Skip the recorded calls that nobody has asked for, up to the first that somebody has.

        If there are none to skip, it returns the open call that the order is stuck at.
        """
        missed: list[Slot] = []
        for turn, slot in self._order.turns if self.waiting else ():
            if slot in self.waiting:
                break
            if turn is slot.ask and not slot.taken:
                missed.append(slot)
        else:
            return next(iter(self.waiting.values()), None)
        for tool in {self._tool_of(slot) for slot in missed}:
            self._missed[tool] += 1
        for other in missed:
            self.skip(other)
        self.progress += len(missed)
        return None if missed else self.waiting[slot]

    def start_order(self, items: Sequence[str]) -> list[int]:
        """The positions of a map's items, sorted by each one's first recorded turn."""
        positions, order = {path: n for n, path in enumerate(items)}, dict[int, None]()
        for turn, _ in self._order.turns:
            recorded = self._own.get(turn.key)
            for path in lineage(recorded.state.call.path if recorded else turn.key):
                if path in positions:
                    order[positions[path]] = None
        return [*order, *(n for n in range(len(items)) if n not in order)]

    def _pop_turn(self) -> None:
        self._order.turns.popleft()
        self.required_turns -= bool(self.required_turns)

    def _skip_left_out_reads(self, incoming: IncomingCall, slot: Slot) -> bool:
        """Skip the reads that this call's task made before it in the run, and now hasn't made.

        It skips nothing and says no, if one of them is binding or this call repeats an earlier one.
        """
        earlier = []
        for other in self._order.lanes[slot.ask.lane]:
            if other is slot:
                break
            if not other.taken:
                recorded = self._own.get(other.ask.key)
                if incoming.counted[1] or (recorded is not None and recorded.binding):
                    return False
                earlier.append(other)
        for other in earlier:
            self.skip(other)
        self._order.next_in(slot.ask.lane)
        return True

    def _tool_of(self, slot: Slot) -> str:
        """Empty for a map, a child flow, or a call that was never sent."""
        recorded = self._own.get(slot.ask.key)
        return recorded.state.call.tool if recorded else ""

    def _close(self, incoming: IncomingCall) -> None:
        incoming.phase = Phase.CLOSED
        if self.delivering is incoming:
            self.delivering = None
        self._open[incoming.path] -= 1
        if not (beside := self._open[incoming.path]):
            del self._open[incoming.path]
        # Nothing races with the code's own task while it has no other call, nor with a map's item.
        is_item = (
            incoming.caller == incoming.path and not beside and self._open.get(self._root, 0) <= 1
        )
        self.caller_is_running |= not (is_item or (incoming.caller is MAIN and not self._open))
