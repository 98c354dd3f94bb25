"""Which of a run's writes are to be undone, and in what order.

A write that happened and has an undo *stands* until it is undone, kept, covered by the undo of a
call around it, or left as it is by a person. Each undo is the one call of a step of the runtime's
own, `undo:<the write's id>`. That lies in the root flow whoever asks, so the undo has one id.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from attrs import evolve, frozen

from affidavit.contracts.names import ROOT, UNDO_SEGMENT, lineage, parent
from affidavit.contracts.record.calls import UNDO, enclosing_calls
from affidavit.contracts.record.events import Call, CallState, Stop
from affidavit.contracts.vocabulary import CallStatus, Mode, Status

FORKED = "run.forked"
"""The code of the stop by which a fork takes a run's place, and takes over what stands."""
_UNDONE_BEFORE = (Status.REJECTED, Status.FAILED, Status.CANCELLED)


def undo_step(write: str) -> str:
    return UNDO_SEGMENT + write


def is_undoing(path: str | None) -> bool:
    """Whether `path` is an undo's step or lies under one, where no budget or quota binds."""
    return path is not None and path.startswith(UNDO_SEGMENT)


def write_of(step: str) -> str:
    return step.removeprefix(UNDO_SEGMENT)


def undoes_all(stop: Stop | None) -> bool:
    """Whether a flow that ends so must first undo all that stands."""
    return stop is not None and stop.status in _UNDONE_BEFORE and stop.code != FORKED


@frozen
class UndoRecord:
    writes: Mapping[str, CallState] = MappingProxyType({})
    """Each write that the run could undo, with the call as it was really sent."""
    standing: Mapping[str, int] = MappingProxyType({})
    """Each with its place, from 1 for the oldest."""
    due: frozenset[str] = frozenset()
    undone: Mapping[str, int] = MappingProxyType({})
    """The sequence number at which each was."""
    handed_over: bool = False
    """The run was open when it was forked."""


NO_UNDOS = UndoRecord()


class Undos:
    """A part of the fold, which makes one at the first write that has an undo."""

    def __init__(self, mode: Mode) -> None:
        self._is_replay = mode is Mode.REPLAY
        """Its writes stand as if it had sent them, which shows what its code would undo."""
        self.writes: dict[str, CallState] = {}
        self.undone: dict[str, int] = {}
        self.handed_over = False
        self.ordered: set[str] = set()
        """The undos that a person has said to send, whatever held them back."""
        self._standing: dict[str, dict[str, None]] = {}
        """By the path of each step and flow around them, oldest first."""
        self._inside: dict[str, list[str]] = {}
        self._due: set[str] = set()
        """Those that are to be undone however their flow ends."""

    def next_owed(self, flow: str, stop: Stop | None) -> CallState | None:
        """The newest write to undo before a flow goes on, or with its `stop`, ends."""
        everything = undoes_all(stop)
        if self.handed_over or not (everything or self._due):
            return None
        ids = reversed(self._standing.get(flow, {}))
        return next((self.writes[i] for i in ids if everything or i in self._due), None)

    def standing_under(self, path: str) -> list[CallState]:
        return [self.writes[write] for write in self._standing.get(path, ())]

    def returned(self, state: CallState, seq: int) -> None:
        """A call of this run has its result."""
        call = state.call
        if call.undoes:
            self.undone.setdefault(call.undoes, seq)
            self.release(call.undoes)
        elif state.to_undo is not None:
            self.inherit(state)
            if state.source is not None and state.source != call.id:
                self._adopt(state.source, call.id)
        elif call.undo and (state.source is None or self._is_replay) and not is_undoing(call.step):
            self._stand(state)

    def inherit(self, state: CallState) -> None:
        assert state.to_undo is not None
        call = state.call
        sent = evolve(state.to_undo, id=call.id, step=call.step, path=call.path)
        self._stand(evolve(state, call=sent))

    def begin(self, write: str) -> None:
        """An undo that has been started is seen to its end."""
        if write in self._standing.get(ROOT, ()):
            self._due.add(write)

    def answered(self, undo: Call, *, granted: bool) -> None:
        if granted:
            self.ordered.add(undo.id)
        else:
            self.release(write_of(undo.step))

    def release(self, write: str) -> None:
        """It no longer stands."""
        self._due.discard(write)
        for path in lineage(self.writes[write].call.step) if write in self.writes else ():
            self._standing[path].pop(write, None)

    def freeze(self) -> UndoRecord:
        return UndoRecord(
            MappingProxyType(dict(self.writes)),
            MappingProxyType({i: n for n, i in enumerate(self._standing.get(ROOT, ()), 1)}),
            frozenset(self._due),
            MappingProxyType(dict(self.undone)),
            self.handed_over,
        )

    def _adopt(self, old: str, new: str) -> None:
        """A fork has taken an inherited write under another id. It is no newer for that."""
        order = [new if write == old else write for write in self._standing.get(ROOT, ())]
        self.release(old)
        for path in lineage(self.writes[new].call.step):
            under = self._standing[path]
            self._standing[path] = dict.fromkeys(write for write in order if write in under)

    def _stand(self, state: CallState) -> None:
        call = state.call
        if call.id in self.writes:
            return
        self.writes[call.id] = state
        for path in lineage(call.step):
            self._standing.setdefault(path, {})[call.id] = None
        for outer in enclosing_calls(call.path):
            self._inside.setdefault(outer, []).append(call.id)
        for inner in self._inside.pop(call.id, ()):
            self.release(inner)

    def mark(
        self, mark: Call, calls: Mapping[str, CallState], is_ending: Callable[[str], bool]
    ) -> None:
        """`ctx.undo` and `ctx.keep` apply to the writes that their flow has had the results of.

        So not to one inside a call that is under way, or that a fork has yet to ask for. Nor
        can one be kept whose own flow has to undo it, which `is_ending` says of a path.
        """
        for state in self.standing_under(parent(mark.step)):
            call = state.call
            around = (calls.get(outer) for outer in enclosing_calls(call.path))
            is_open = any(each and each.status is CallStatus.SENT for each in around)
            if is_open or call.id not in calls or call.id in self._due:
                continue
            if mark.tool == UNDO:
                self._due.add(call.id)
            elif not any(map(is_ending, lineage(call.step))):
                self.release(call.id)
