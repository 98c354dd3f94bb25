"""What the record holds for one step, and how far the present pass has matched it."""

from collections.abc import Callable, Iterable, Iterator

import anyio
from attrs import define

from affidavit.actors.mail import messages as m
from affidavit.contracts.names import CALL_SEGMENT, last_segment, lineage, parent, within
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import may_have_written, was_replaced
from affidavit.contracts.vocabulary import CallStatus, Effect, Mode

POLL_SECONDS = 0.05
"""Also how long an answer waits for an earlier one that the step may simply not ask for again."""


def is_binding(state: e.CallState) -> bool:
    """Whether a pass that doesn't make this call again has left its record."""
    if state.status is CallStatus.RETURNED:
        return state.call.effect in (Effect.WRITE, Effect.MODEL)
    return state.status is CallStatus.UNKNOWN and state.call.effect is Effect.WRITE


def _is_later_try(state: e.CallState, failed: e.Call) -> bool:
    call = state.call
    same = (call.path, call.tool, call.digest) == (failed.path, failed.tool, failed.digest)
    return same and call.occurrence > failed.occurrence and is_binding(state)


@define(eq=False)
class Cue:
    """One recorded call."""

    state: e.CallState
    loan: e.CallInherited | None = None
    """Set if it is another run's."""
    binding: bool = False
    answers: bool = False
    """The step is given its outcome, and the call is not sent."""
    claimed: bool = False
    done: bool = False
    waited_out: bool = False
    is_end: bool = False
    """The second turn of a stream, or of a call that failed again."""
    turn: anyio.Event | None = None


class Tape:
    def __init__(self, order: m.RunStep, patience_seconds: float) -> None:
        self._order = order
        self.patience_seconds = patience_seconds
        self.replaying = order.token.run.mode is Mode.REPLAY
        self.replays_failure = order.failed
        self.cues: dict[str, dict[str, Cue]] = {}
        """By path, then by call id."""
        self.branches: dict[str, dict[str, Cue]] = {}
        """By path, the segments under it that hold a binding call, each with one such call."""
        self.paths: set[str] = set()
        self.awaited: set[str] = set()
        """Calls that a person has cleared to be sent."""
        self._twins: dict[tuple[str, str], int] = {}
        self._strays: list[Cue] = []
        self._adoptable: list[Cue] = []
        self.advances = 0
        self.answering = 0
        """How many answers are on their way from the planner or the store, or jobs to a worker."""
        self.held_since: float | None = None
        """When a new call was first held, if nothing on record has been matched since."""
        self._released: anyio.Event | None = None
        for loan in order.borrowed:
            self._borrow(loan)
        for state in order.recorded:
            self._add(Cue(state, binding=is_binding(state)))
            if state.status is CallStatus.VOID or (state.approved and not state.tries):
                self.awaited.add(state.call.id)
        for child in (*dict(order.children), *order.borrowed_children):
            self.paths.update(lineage(child))
        self._reached = 0
        """The sequence number of the latest answer that a failed step's replay has come to."""
        made = (c for cues in self.cues.values() for c in cues.values() if self._is_made_write(c))
        self._to_begin = sorted(made, key=lambda cue: -cue.state.opened) if order.failed else []

    def _borrow(self, loan: e.CallInherited) -> None:
        call, step = loan.state.call, self._order.token.step
        is_write = may_have_written(loan.state) and not self.replaying
        cue = Cue(loan.state, loan, binding=is_write and not (loan.adopt or loan.set_aside))
        if within(call.step, step):
            self._add(cue)
        elif cue.binding:
            self._strays.append(cue)
        if loan.adopt:
            self._adoptable.append(cue)

    def _add(self, cue: Cue) -> None:
        call, step = cue.state.call, self._order.token.step
        self.cues.setdefault(call.path, {})[call.id] = cue
        for path in lineage(call.path):
            self.paths.add(path)
            if path == step:
                break
            if cue.binding:
                self.branches.setdefault(parent(path), {}).setdefault(last_segment(path), cue)
        self._count_twin(cue, 1)

    def _is_steps_write(self, call: e.Call) -> bool:
        """Whether the step's own code makes it, and not a tool or a child flow."""
        reachable = call.step == self._order.token.step and f"/{CALL_SEGMENT}" not in call.path
        return reachable and call.effect is Effect.WRITE

    def _is_made_write(self, cue: Cue) -> bool:
        return cue.state.status is CallStatus.RETURNED and self._is_steps_write(cue.state.call)

    def _count_twin(self, cue: Cue, change: int) -> None:
        call = cue.state.call
        if cue.binding and self._is_steps_write(call):
            key = call.tool, call.digest
            self._twins[key] = self._twins.get(key, 0) + change

    def note(self, state: e.CallState) -> None:
        """Keep a call made inside a tool, for when that tool is sent again in this pass."""
        if f"/{CALL_SEGMENT}" in state.call.path.removeprefix(state.call.step):
            self._add(Cue(state, binding=is_binding(state), claimed=True))

    def note_child(self, path: str, states: Iterable[e.CallState]) -> None:
        """The same for a child flow that a tool ran, and the calls that it made."""
        self.paths.update(lineage(path))
        for state in states:
            self._add(Cue(state, binding=is_binding(state), claimed=True))

    @property
    def is_blank(self) -> bool:
        """As on a first pass: there is nothing that a new call could be a changed copy of."""
        return not (self.cues or self._order.borrowed)

    def advance(self) -> None:
        self.advances += 1

    def mark(self, cue: Cue, *, claimed: bool) -> None:
        if cue.claimed != claimed:
            cue.claimed = claimed
            self._count_twin(cue, -1 if claimed else 1)
            if claimed and cue.answers:
                self.held_since = None
            if self._to_begin and cue is self._to_begin[-1]:
                self.release()
        self.advance()

    def release(self) -> None:
        """Let held calls look again."""
        if self._released is not None:
            self._released.set()
            self._released = None

    async def wait_for_release(self) -> None:
        self._released = self._released or anyio.Event()
        with anyio.move_on_after(POLL_SECONDS):
            await self._released.wait()

    async def wait_while(self, holds: Callable[[], bool]) -> None:
        """But no longer than the tape keeps advancing."""
        idleness = Idleness(self)
        while holds() and idleness.seconds < POLL_SECONDS:
            await anyio.sleep(POLL_SECONDS / 10)
            idleness.after_pause(POLL_SECONDS / 10)

    async def let_writes_begin(self, seq: int) -> None:
        """The answer at `seq` may be what fails the step, so the writes begun by then go first."""
        self._reached = max(self._reached, seq)
        idleness = Idleness(self)
        while self._to_begin and self._to_begin[-1].state.opened < seq:
            if self._to_begin[-1].claimed or idleness.seconds >= POLL_SECONDS:
                self._to_begin.pop()
            else:
                await self.wait_for_release()
                idleness.after_pause(POLL_SECONDS)

    def was_overtaken(self, cue: Cue) -> bool:
        """Whether this write was under way at an answer that a failed step's replay has had."""
        return cue.state.opened < self._reached and self._is_made_write(cue)

    def has_twin(self, call: e.Call) -> bool:
        """Whether the same write is on record on another path, and has yet to be matched."""
        return self._twins.get((call.tool, call.digest), 0) > 0

    def rival(self, call: e.Call) -> Cue | None:
        """In a fork, another step's write that `call` looks like a repeat of."""
        return next((cue for cue in self._strays if self._could_be(cue, call)), None)

    def adopt(self, call: e.Call) -> Cue | None:
        """The write that a fork was told to take in place of one that differs, nearest first."""
        root = call.step.partition("/")[0]

        def distance(cue: Cue) -> tuple[bool, ...]:
            old = cue.state.call
            return old.tool != call.tool, old.digest != call.digest, old.path != call.path

        fitting = [
            cue
            for cue in self._adoptable
            if not cue.claimed
            and (
                self._could_be(cue, call)
                or cue.state.call.path == call.path
                or (cue.state.call.tool == call.tool and within(cue.state.call.step, root))
            )
        ]
        if cue := min(fitting, key=distance, default=None):
            self.mark(cue, claimed=True)
            cue.answers = cue.done = True
        return cue

    def _could_be(self, cue: Cue, call: e.Call) -> bool:
        old = cue.state.call
        return old.tool == call.tool and (
            old.digest == call.digest or old.id in self._order.orphans
        )

    def unclaimed(self) -> Iterator[Cue]:
        """The step's own recorded calls that this pass has not made."""
        for cues in self.cues.values():
            for cue in cues.values():
                if not cue.claimed and cue.state.call.step == self._order.token.step:
                    yield cue

    def stray_to_report(self, stray: e.Call | None) -> e.Call | None:
        """A replay's stray call, or a recorded one that was left unsent and is proposed beside it.

        With every such call proposed again, the stray can't have taken the place of one.
        """
        cues = self.cues.get(stray.path, {}) if stray else {}
        unsent = [cue for cue in cues.values() if cue.state.status is CallStatus.REQUESTED]
        if stray and stray.id not in cues and unsent and all(cue.claimed for cue in unsent):
            return unsent[0].state.call
        return stray

    def skipped(self) -> tuple[str, ...]:
        return tuple(cue.state.call.id for cue in self.unclaimed() if cue.loan is None)

    def answers(self, cue: Cue, ahead: Iterable[str], *, afresh: bool) -> bool:
        """`ahead` are the branches with binding calls that this pass has yet to come to."""
        state = cue.state
        if state.status in (CallStatus.RETURNED, CallStatus.DENIED):
            return True
        if state.status is not CallStatus.FAILED or not state.final:
            return False
        if cue.loan is not None or not (afresh or state.attempt < self._order.token.attempt):
            return True
        others = [other.state for cues in self.cues.values() for other in cues.values()]
        if state.call.effect is Effect.WRITE:
            return was_replaced(state, others, dict(self._order.children), set(ahead))
        # The step's own retry loop got past this failure, and its answer is on record.
        return any(_is_later_try(other, state.call) for other in others)

    def was_acted_on(self, stream: Cue) -> bool:
        """Whether a binding call may have been made from what an unfinished stream gave."""
        sent = stream.state.resent or stream.state.opened
        return stream.state.result is not None and any(
            cue.binding and cue.state.opened > sent
            for cues in self.cues.values()
            for cue in cues.values()
        )

    def wrote_under(self, path: str) -> bool:
        return path in self.paths and any(
            may_have_written(cue.state)
            for inner, cues in self.cues.items()
            if within(inner, path)
            for cue in cues.values()
        )

    def streams(self, call: e.Call) -> bool:
        granted = self._order.program.tools[self._order.spec.id].get(call.tool)
        return granted is not None and granted.tool.streams


class Idleness:
    """How long a tape has stood still, in the pauses between looks at it.

    The clock would also count a stall of the event loop, in which nothing could have advanced.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._advances = tape.advances
        self.seconds = 0.0

    def after_pause(self, seconds: float) -> float:
        moved = self._tape.advances != self._advances or self._tape.answering
        self._advances = self._tape.advances
        self.seconds = 0.0 if moved else self.seconds + seconds
        return self.seconds
