"""Keeps a pass to the order of its line, and notes the order that it takes from there on."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from zlib import crc32

from affidavit.contracts.matching.history import RecordedCall
from affidavit.contracts.matching.line import MAIN_LANE, UNKNOWN_LANE, Line, Slot, is_branch
from affidavit.contracts.matching.receivers import number_of
from affidavit.contracts.matching.tickets import MAIN, Phase, Ticket
from affidavit.contracts.names import lineage
from affidavit.contracts.record.events import Turn
from affidavit.contracts.vocabulary import Effect, TurnKind


class TurnLog:
    def __init__(self, stored: Sequence[Turn], *, implied: bool, outdated: bool) -> None:
        """`outdated` says that the record has calls, and no turns of this attempt."""
        self.implied = implied
        """The calls' own events tell this order: the body's own task made them one at a time."""
        self.closed = False
        self._stored = stored
        self._turns: list[Turn] = []
        self._kept = 0
        """How many of the turns the record has."""
        self._in_step = True
        self._outdated = outdated

    def add(self, turn: Turn) -> None:
        if self.closed:
            return
        self._in_step &= self._kept < len(self._stored) and self._stored[self._kept] is turn
        self._kept += self._in_step
        self._turns.append(turn)

    def close(self, *, forget_leaving: bool = False) -> None:
        """A pass that is thrown away must not make the next one give up a call where it did.

        It does give up a map there, which it may then ask for again as the same work.
        """
        while forget_leaving and len(self._turns) > self._kept:
            last = self._turns[-1]
            if last.kind not in (TurnKind.LEAVE, TurnKind.DROP) or is_branch(last.key):
                break
            self._turns.pop()
        self.closed = True

    def take(self, *, ended: bool) -> tuple[int, tuple[Turn, ...]] | None:
        """Where the record's turns stop being this pass's, and those that follow from there."""
        start, cut_short = self._kept, ended and (self._outdated or self._kept < len(self._stored))
        if self.implied or (start == len(self._turns) and not cut_short):
            return None
        self._kept, self._stored, self._in_step = len(self._turns), (), False
        self._outdated = False
        return start, tuple(self._turns[start:])


_MOST_WAITS = 3
"""After this many stalls over one tool, its calls are no longer waited for."""


def checksum(items: Sequence[str]) -> int:
    """Tells one order of a map's items from another."""
    return crc32("".join(items).encode())


class Sequencer:
    """Answers go out one at a time. After each, the body gets to rest before the next."""

    def __init__(
        self, body: str, line: Line, log: TurnLog, own: Mapping[str, RecordedCall]
    ) -> None:
        self.log = log
        self.firm_turns = line.firm_turns
        self.progress = 0
        self.resting = self.has_strayed = False
        self.delivering: Ticket | None = None
        self.in_line: dict[Slot, Ticket] = {}
        self._body, self._line, self._own = body, line, own
        self._open: Counter[str] = Counter()
        self._lanes: dict[Hashable, int] = {MAIN: MAIN_LANE}
        self._last_lane = max((MAIN_LANE, *line.lanes))
        self._missed: Counter[str] = Counter()
        """By tool, how often this pass has waited in vain for one of its recorded calls."""
        self._last_turn_us = 0

    @property
    def head(self) -> Turn | None:
        return self._line.turns[0][0] if self._line.turns else None

    @property
    def is_free(self) -> bool:
        return not self.resting and self.delivering is None

    def has_turn(self, ticket: Ticket) -> bool:
        slot = ticket.slot
        return slot is not None and slot.end is not None and slot.end is self.head and self.is_free

    def gap_after(self, ticket: Ticket) -> int | None:
        """How long after this answer the run had its next one. `None` if the line holds no more."""
        if ticket.slot is None or ticket.recorded is None:
            return None
        for turn, slot in self._line.turns:
            if turn.kind is TurnKind.ANSWER and slot is not ticket.slot and not slot.over:
                following = self._own.get(turn.key, ticket.recorded)
                return max(0, following.state.ended_us - ticket.recorded.state.ended_us)
        return None

    def open(self, ticket: Ticket) -> None:
        if ticket.caller is not MAIN or self._open or ticket.effect is None:
            self.log.implied = False
        self._open[ticket.path] += 1

    def join(self, ticket: Ticket) -> None:
        """Give a call its place in the line, if it has one."""
        if slot := self._line.take(ticket.key):
            ticket.slot, self.in_line[slot] = slot, ticket
            if not slot.stale:
                self._lanes.setdefault(ticket.caller, slot.ask.lane)
            ticket.reordered = bool(ticket.items) and slot.ask.count != checksum(ticket.items)
            ticket.in_place = slot.ask.lane == UNKNOWN_LANE or self._catch_up(ticket, slot)
            self.progress += ticket.in_place

    def admit(self, ticket: Ticket) -> None:
        """Note an asking that the firm turns don't hold."""
        ticket.admitted = True
        if ticket.caller not in self._lanes:
            self._last_lane = self._lanes[ticket.caller] = self._last_lane + 1
        # The body's own timeout may be all that leads from an open call to this one.
        waited_us = ticket.at_us - (0 if ticket.twin else self._last_turn_us)
        alone = len(self._open) == 1 == self._open[ticket.path]
        lane, waited_us = self._lanes[ticket.caller], 0 if alone else max(0, waited_us)
        count = number_of(ticket.call.receiver) if ticket.call else checksum(ticket.items)
        self.log.add(Turn(TurnKind.ASK, ticket.key, lane, waited_us, count))

    def step_out(self, ticket: Ticket) -> None:
        """Its recorded turns no longer say when it is answered."""
        if (slot := ticket.slot) is not None:
            slot.over, ticket.slot = True, None
            del self.in_line[slot]

    def replaced_by(self, ticket: Ticket, *, in_any_task: bool) -> Slot | None:
        """The recorded call that a new one plainly stands in the place of.

        One that repeats an earlier call may be one more turn of a loop, and proves nothing.
        """
        if (lane := self._lanes.get(ticket.caller)) is not None:
            slot = self._line.next_in(lane)
        else:
            slots = (slot for _, slot in self._line.turns if not slot.over)
            slot = next(slots, None) if in_any_task and ticket.effect is Effect.MODEL else None
        is_open = slot is not None and not (slot.taken or ticket.counted[1])
        return slot if slot and is_open and self._tool_of(slot) == ticket.tool else None

    def answered(self, ticket: Ticket, count: int, waited_us: int) -> None:
        end = ticket.slot.end if ticket.slot else None
        self.progress += end is not None
        if end is not None and self.firm_turns:
            self.log.add(end)
        else:
            if not ticket.admitted:  # It was let out of the line, and still has to be on record.
                self.admit(ticket)
            self.log.add(Turn(TurnKind.ANSWER, ticket.key, waited_us=waited_us, count=count))
        self.step_out(ticket)
        self._close(ticket)

    def left(self, ticket: Ticket, at_us: int, count: int) -> bool:
        """Says whether the call has given its caller something, and so is used up."""
        slot, used_up = ticket.slot, ticket.effect is not None and count > 0
        self.log.implied = False
        if slot is not None and slot.end is None and not ticket.admitted:
            self.admit(ticket)  # Or the order would lose its asking, and a replay take it for new.
        if slot is not None and slot.end is not None and slot.is_left and ticket.in_place:
            # If its turn has yet to come, that stays in the line and is taken for it.
            used_up = slot.end.kind is TurnKind.DROP
            del self.in_line[slot]
            self.progress += 1
            if slot.end is self.head or not self.firm_turns:
                self.log.add(slot.end)
            if slot.end is self.head:
                self._pop_turn()
        elif ticket.admitted:
            kind = TurnKind.DROP if used_up else TurnKind.LEAVE
            self.log.add(Turn(kind, ticket.key, waited_us=at_us, count=count))
            self.step_out(ticket)
        elif slot is not None:
            del self.in_line[slot]
            self._line.put_back(slot)
        self._close(ticket)
        return used_up

    def rested(self, at_us: int) -> None:
        self.resting, self._last_turn_us = False, at_us

    def advance(self) -> Iterator[Ticket]:
        """Take each turn that needs nothing more, and give the calls whose turns come."""
        turns = self._line.turns
        while turns and self.is_free:
            turn, slot = turns[0]
            ticket = self.in_line.get(slot)
            if not slot.taken:
                if not (self.in_line and self._missed[self._tool_of(slot)] >= _MOST_WAITS):
                    return
                self.skip(slot)
            elif ticket is not None and turn is slot.end:
                yield ticket
                if self.in_line.get(slot) is ticket:
                    return
                continue
            elif self.firm_turns and (turn.kind is TurnKind.SKIP or not slot.over):
                self.log.add(turn)
                if ticket is not None:
                    ticket.admitted = True
            self._pop_turn()
            if ticket is not None:
                yield ticket

    def skip(self, slot: Slot) -> None:
        slot.taken = slot.over = self.has_strayed = True
        self.log.implied = False
        self.log.add(Turn(TurnKind.SKIP, slot.ask.key))

    def skip_call(self, key: str) -> None:
        if slot := self._line.take(key):
            self.skip(slot)

    def do_without(self, tools: set[str]) -> None:
        self._missed.update(dict.fromkeys(tools, _MOST_WAITS))

    def relax(self) -> None:
        """From here on the line only orders its own answers, and new calls don't wait for it."""
        self.log.implied &= not self.firm_turns
        self.has_strayed = True
        self.firm_turns = 0

    def pass_over(self) -> Ticket | None:
        """Skip askings up to the first turn that a caller waits for, or else give that call."""
        missed: list[Slot] = []
        for turn, slot in self._line.turns if self.in_line else ():
            if slot in self.in_line:
                break
            if turn is slot.ask and not slot.taken:
                missed.append(slot)
        else:
            return next(iter(self.in_line.values()), None)
        self._missed.update({self._tool_of(slot) for slot in missed})
        for other in missed:
            self.skip(other)
        self.progress += len(missed)
        return None if missed else self.in_line[slot]

    def start_order(self, items: Sequence[str]) -> list[int]:
        """The positions of a map's items, ordered by each one's first turn in the line."""
        positions, order = {path: n for n, path in enumerate(items)}, dict[int, None]()
        for turn, _ in self._line.turns:
            recorded = self._own.get(turn.key)
            for path in lineage(recorded.state.call.path if recorded else turn.key):
                if path in positions:
                    order[positions[path]] = None
        return [*order, *(n for n in range(len(items)) if n not in order)]

    def _pop_turn(self) -> None:
        self._line.turns.popleft()
        self.firm_turns -= bool(self.firm_turns)

    def _catch_up(self, ticket: Ticket, slot: Slot) -> bool:
        """Pass over the reads that this call's own task made before it, and now hasn't."""
        earlier = []
        for other in self._line.lanes[slot.ask.lane]:
            if other is slot:
                break
            if not other.taken:
                recorded = self._own.get(other.ask.key)
                if ticket.counted[1] or (recorded is not None and recorded.binding):
                    return False
                earlier.append(other)
        for other in earlier:
            self.skip(other)
        self._line.next_in(slot.ask.lane)
        return True

    def _tool_of(self, slot: Slot) -> str:
        """Empty for a map, a child flow, or a call that was never sent."""
        recorded = self._own.get(slot.ask.key)
        return recorded.state.call.tool if recorded else ""

    def _close(self, ticket: Ticket) -> None:
        ticket.phase = Phase.CLOSED
        if self.delivering is ticket:
            self.delivering = None
        self._open[ticket.path] -= 1
        if not (beside := self._open[ticket.path]):
            del self._open[ticket.path]
        # Nothing races with a body's own task while it has no other call, nor with a map's item.
        is_item = ticket.caller == ticket.path and not beside and self._open[self._body] <= 1
        self.resting |= not (is_item or (ticket.caller is MAIN and not self._open))
