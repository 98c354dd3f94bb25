"""One pass along one path of a step, and the order in which the record answers it."""

from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from attrs import evolve

from affidavit.actors.executors.tape import POLL_SECONDS, Cue, Idleness, Tape
from affidavit.contracts.names import CALL_SEGMENT, join
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import call_id, may_have_written
from affidavit.contracts.vocabulary import Effect


class Track:
    """One pass along one path: its counters, its turn to answer, and what it still owes."""

    def __init__(
        self, tape: Tape, path: str, outer: "Track | None", *, afresh: bool = False
    ) -> None:
        self.tape = tape
        self.path = path
        self.outer = outer
        self.counts: dict[tuple[str, str], int] = {}
        self._afresh: bool = afresh or (outer is not None and outer._afresh)
        self._given_back: dict[tuple[str, str], list[int]] = {}
        self._cues: dict[str, Cue] = {}
        self._line: list[Cue] = []
        """Those that wait to answer, with the next one last."""
        self._owed: dict[str, Cue] = {}
        if path in tape.paths:
            self._load()

    def _load(self) -> None:
        tape = self.tape
        self._cues = dict(tape.cues.get(self.path, {}))
        self._owed = dict(tape.branches.get(self.path, {}))
        for call, cue in self._cues.items():
            cue.done, cue.answers = False, tape.answers(cue, self._ahead(), afresh=self._afresh)
            if cue.binding:
                self._owed[CALL_SEGMENT + call] = cue

        answering = (cue for cue in reversed(self._cues.values()) if cue.answers)
        self._line = sorted(answering, key=self._nearness)

    def _ahead(self) -> Iterator[str]:
        if self.outer is not None:
            yield from (join(self.outer.path, segment) for segment in self.outer._owed)
            yield from self.outer._ahead()

    def _nearness(self, cue: Cue) -> tuple[bool, int]:
        return cue.loan is None, -self._position(cue)

    def _position(self, cue: Cue) -> int:
        # A stream's chunks were seen from its start, long before its receipt.
        state = cue.state
        begins = self.tape.streams(state.call) and not cue.is_end
        return state.opened if begins else state.closed

    def count(self, name: str, digest: str = "") -> int:
        """How often this path has done the same thing before."""
        key = name, digest
        if given_back := self._given_back.get(key):
            return given_back.pop(0)
        occurrence = self.counts.get(key, 0)
        self.counts[key] = occurrence + 1
        return occurrence

    def uncount(self, name: str, digest: str, occurrence: int) -> None:
        """Make the next count of the same thing give `occurrence` again."""
        self._given_back.setdefault((name, digest), []).append(occurrence)

    def identify(self, step: str, tool: str, effect: Effect, digest: str, arguments: str) -> e.Call:
        occurrence = self.count(tool, digest)
        identity = call_id(self.path, tool, digest, occurrence)
        return e.Call(identity, step, self.path, tool, effect, digest, arguments, occurrence)

    def claim(self, call: e.Call) -> Cue | None:
        cue = self._cues.get(call.id)
        if cue is not None:
            self.tape.mark(cue, claimed=True)
            self._pay(CALL_SEGMENT + call.id)
        return cue

    def give_back(self, call: e.Call, cue: Cue | None) -> None:
        """The caller left without this call's outcome, so the same call made again is this one."""
        self.uncount(call.tool, call.digest, call.occurrence)
        if cue is not None:
            self._cues[call.id] = cue
            self.tape.mark(cue, claimed=False)
            if may_have_written(cue.state):
                self._owed[CALL_SEGMENT + call.id] = cue

    def branch(self, segment: str) -> str:
        """The path of a map item or child flow that this path now takes responsibility for."""
        self._pay(segment)
        return join(self.path, segment)

    def _pay(self, key: str) -> None:
        if self._owed.pop(key, None) is not None:
            self.tape.advance()
            self.tape.held_since = None
            if not self._owed:
                self.tape.release()

    def owes(self) -> bool:
        return bool(self._owed) or (self.outer is not None and self.outer.owes())

    def debts(self, *, outer: bool) -> Iterator[Cue]:
        yield from self._owed.values()
        if outer and self.outer is not None:
            yield from self.outer.debts(outer=True)

    async def wait_for_turn(self, cue: Cue) -> None:
        """Answers come in their recorded order, so that concurrent code interleaves as it did.

        The order yields to time: an earlier call that nothing asks for is passed over.
        """
        idleness = Idleness(self.tape)
        while not cue.done and self._line[-1] is not cue:
            cue.turn = anyio.Event()
            with anyio.move_on_after(POLL_SECONDS):
                await cue.turn.wait()
                continue
            idle = idleness.after_pause(POLL_SECONDS)
            while not cue.done and not (head := self._line[-1]).claimed:
                overlapped = head.state.closed > cue.state.opened
                if idle < (self.tape.patience_seconds if overlapped else POLL_SECONDS * 0.9):
                    break
                self._leave_line(head)
        await self._keep_pace(cue)

    async def _keep_pace(self, cue: Cue) -> None:
        """In a failed step's replay, items get as far by the failure as they did in the run.

        An item's failure cancels no other item, so items need not wait for one another.
        """
        if not self.tape.replays_failure:
            return
        position, root = self._position(cue), self
        while root.outer is not None:
            root = root.outer
        if root is self:
            await self.tape.let_writes_begin(position)
        else:
            await self.tape.wait_while(lambda: root._is_answering_before(position))

    def _is_answering_before(self, seq: int) -> bool:
        line = self._line
        return bool(line) and line[-1].claimed and self._position(line[-1]) < seq

    async def wait_for_end(self, stream: Cue) -> None:
        """A stream ends after the answers that came while it was open."""
        with self._second_turn(stream, stream.state.closed) as end:
            await self.wait_for_turn(end)

    async def let_earlier_answers_by(self, cue: Cue) -> None:
        """A call keeps the turn of its first failure, but a retry met it again among others."""
        with self._second_turn(cue, cue.state.failed_again) as end:
            await self.tape.wait_while(lambda: self._line[-1] is not end)
            await self._keep_pace(end)

    @contextmanager
    def _second_turn(self, cue: Cue, seq: int) -> Iterator[Cue]:
        end = Cue(evolve(cue.state, closed=seq), cue.loan, claimed=True, is_end=True)
        insort(self._line, end, key=self._nearness)
        try:
            yield end
        finally:
            self.end_turn(end)

    def end_turn(self, cue: Cue) -> None:
        self.tape.advance()
        self._leave_line(cue)

    def _leave_line(self, cue: Cue) -> None:
        cue.done = True
        while self._line and self._line[-1].done:
            self._line.pop()
        if self._line and (turn := self._line[-1].turn) is not None:
            turn.set()
