"""Running the steps that undo a run's writes, one at a time, for the flows that wait for that."""

from collections.abc import Callable, Hashable
from enum import Enum, auto
from functools import partial

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.state import ActiveRun, FlowFrame
from affidavit.contracts.names import ROOT, join, parent
from affidavit.contracts.plans.manifest import StepSpec
from affidavit.contracts.plans.program import Function
from affidavit.contracts.plans.schedule import Graph, Schedule, StepWork
from affidavit.contracts.plans.undoing import step_that_undoes, tools_to_undo
from affidavit.contracts.record import events as e
from affidavit.contracts.record.undos import is_undoing, undo_step, undoes_all, write_of
from affidavit.contracts.vocabulary import Guarantee, RequestKind, Visibility

_NO_GRAPH = Graph({}, {})


class Progress(Enum):
    DONE = auto()
    UNDER_WAY = auto()
    BLOCKED = auto()
    """The next undo waits for a person, or the run is being left open."""


class Undoer:
    """Each undo has a frame of its own, so that no stop of a flow reaches it."""

    def __init__(self, run: ActiveRun, submit: Callable[[FlowFrame, StepWork], None]) -> None:
        self._run, self._fold, self._submit = run, run.fold, submit
        self.frame: FlowFrame | None = None
        """That of the undo under way."""
        self._waiters: dict[Hashable, Callable[[], None]] = {}
        self._suspended: set[str] = set()
        recorded = run.source.steps.items() if run.source else ()
        self._to_replay = [path for path, step in reversed([*recorded]) if step.started.undoes]

    def before_end(self, frame: FlowFrame, again: Callable[[], None]) -> Progress:
        """For a flow with nothing in flight. With `UNDER_WAY`, `again` is called later."""
        fold, source = self._fold, self._run.source
        if source is not None:
            return self._replay(frame, source.undos.writes.__getitem__, again)
        stop = fold.flows[frame.path].stop
        write = fold.undos.next_owed(frame.path, stop) if fold.undos else None
        unknown = fold.unknown_writes_under(frame.path) if write and undoes_all(stop) else ()
        if self.frame is None and any(not is_undoing(state.call.step) for state in unknown):
            return Progress.BLOCKED  # It may be the newest, and have to go first.
        if write is None and not (self.frame and frame.caller is None):
            return Progress.DONE
        return self._see_to(write, frame, frame, again)

    def wait(self, message: m.AwaitUndos) -> None:
        """Answer a step's `ctx.undo` once its writes are undone."""
        by, undos = self._run.passes.get(message.token), self._fold.undos
        write = undos.next_owed(parent(message.token.step), None) if undos else None
        if by is None:
            message.reply.send(False)
        elif write is None or self._run.source is not None:
            message.reply.send(True)
        elif self._see_to(write, by.frame, message.reply, partial(self.wait, message)) is (
            Progress.BLOCKED
        ):
            message.reply.send(False)

    def wake(self) -> None:
        """What an undo stopped to wait for may have come."""
        self._suspended.clear()

    def pass_ended(self, frame: FlowFrame, ready: list[StepWork]) -> None:
        for work in () if frame.halted else ready:
            self._submit(frame, work)
        if frame.busy or frame is not self.frame:
            return
        if frame.suspended and frame.undoing:
            self._suspended.add(undo_step(frame.undoing.write.call.id))
        self.frame = None
        while self._waiters and self.frame is None:
            self._waiters.pop(next(iter(self._waiters)))()

    def _see_to(
        self,
        write: e.CallState | None,
        asker: FlowFrame,
        waiter: Hashable,
        again: Callable[[], None],
    ) -> Progress:
        if self.frame is None:
            assert write is not None
            if self._run.is_leaving or self._is_blocked(undo_step(write.call.id)):
                return Progress.BLOCKED
            self._start(write, asker)
        self._waiters[waiter] = again
        return Progress.UNDER_WAY

    def _is_blocked(self, step: str) -> bool:
        asked = (each for each in self._fold.pending() if each.request_kind is RequestKind.UNDO)
        return step in self._suspended or any(request.step == step for request in asked)

    def _replay(
        self, frame: FlowFrame, recorded: Callable[[str], e.CallState], again: Callable[[], None]
    ) -> Progress:
        """A replay sends nothing, so it goes through the recorded undos once the rest is done."""
        if frame.caller is not None or not (self._to_replay or self.frame):
            return Progress.DONE
        if self.frame is not None:
            return self._see_to(None, frame, frame, again)
        assert self._run.source is not None
        step = self._to_replay.pop()
        for found in self._run.source.findings.get(ROOT, ()):
            if found.targets == (step,):  # A child flow's guard isn't at hand to be asked again.
                self._run.log.emit(found)
        return self._see_to(recorded(write_of(step)), frame, frame, again)

    def _start(self, write: e.CallState, asker: FlowFrame) -> None:
        root, call, step = self._run.frames[ROOT], write.call, undo_step(write.call.id)
        lender = step_that_undoes(root.program, call.step, call.tool)
        tools = tools_to_undo(root.program.tools[lender], call.tool) if lender else {}
        names, guards = self._guards(asker, call)
        program = evolve(root.program, tools={step: tools}, guards=guards)
        self.frame = FlowFrame(ROOT, program, root.context, Schedule(_NO_GRAPH), guards=names)
        self.frame.takes_slots = False  # The step that has the last slot may be waiting for it.
        lacks_guards = any(path not in self._run.guarding for path in call.undo_guarded_in)
        self.frame.undoing = m.Undoing(write, lender, asker.path, lacks_guards)
        self._submit(self.frame, StepWork(StepSpec(id=step, visibility=self._shown(call)), ()))

    def _guards(
        self, asker: FlowFrame, write: e.Call
    ) -> tuple[dict[str, tuple[str, ...]], dict[str, Function]]:
        """Those of the flows around the write and the one that undoes it: by tool, and by name."""
        names: dict[str, tuple[str, ...]] = {}
        guards: dict[str, Function] = {}
        if self._run.source or Guarantee.GUARDS in self._fold.started.drops:
            return names, guards
        callers = asker.caller.enclosing() if asker.caller else ()
        at_hand = self._run.guarding
        flows = {path: at_hand[path] for path in write.undo_guarded_in if path in at_hand}
        flows |= {frame.path: frame.program for frame in (asker, *(by.frame for by in callers))}
        for path, program in flows.items():
            for guard in program.plan.manifest.guards:
                name = join(program.plan.manifest.name if path else ROOT, guard.name)
                guards[name] = program.guards[guard.name]
                names |= {tool: (*names.get(tool, ()), name) for tool in guard.tools}
        return names, guards

    def _shown(self, write: e.Call) -> Visibility:
        """An undo shows no more than its write did."""
        steps = (self._run.source or self._fold).steps
        if state := steps.get(write.step):
            return Visibility(state.started.visibility)
        specs = self._run.frames[ROOT].program.plan.manifest.steps
        return next((spec.visibility for spec in specs if spec.id == write.step), Visibility.FLOW)
