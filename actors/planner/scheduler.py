"""Scheduling the steps and checks of one run, from a start or resume until it is idle."""

from collections.abc import Callable, Mapping
from contextvars import Context
from functools import lru_cache, partial

from attrs import evolve

from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Snapshot
from affidavit.actors.planner.call_gate import CallGate
from affidavit.actors.planner.checks import Checks, arbitrate, findings_of, findings_so_far
from affidavit.actors.planner.children import Children
from affidavit.actors.planner.inherited_calls import InheritedCalls
from affidavit.actors.planner.log import Deadline
from affidavit.actors.planner.state import ActivePass, ActiveRun, Authority, FlowFrame
from affidavit.actors.planner.steps import Steps
from affidavit.actors.planner.undoer import Progress, Undoer
from affidavit.contracts.names import ROOT, join, within
from affidavit.contracts.plans.determinism import Violation
from affidavit.contracts.plans.program import Program
from affidavit.contracts.plans.schedule import (
    CheckWork,
    Graph,
    Schedule,
    StepWork,
    Work,
    checks_first,
    graph_of,
    observed_work,
)
from affidavit.contracts.record import events as e
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.record.state import Record
from affidavit.contracts.record.undos import is_undoing
from affidavit.contracts.verdicts.arbitration import stop_for
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, ENTROPY
from affidavit.contracts.vocabulary import Guarantee, Mode, RequestKind, Result, Status

_ROUNDING_SECONDS = 0.001


@lru_cache(maxsize=64)
def _graph(program: Program, gated: bool, checked: bool) -> Graph:
    return graph_of(program.plan, gated=gated, checked=checked)


@lru_cache(maxsize=64)
def _guards_by_tool(program: Program) -> Mapping[str, tuple[str, ...]]:
    guards = program.plan.manifest.guards
    tools = {tool for guard in guards for tool in guard.tools}
    return {tool: tuple(guard.name for guard in guards if tool in guard.tools) for tool in tools}


class Scheduler:
    """Starts each step and check of a run once it is ready, and stops or closes its flows.

    `on_idle` is called when nothing is in flight, with whether the run can now be decided.
    """

    __slots__ = (
        "_observing", "_on_idle", "checks", "fold", "gate", "interruption", "log", "run", "steps",
        "undoer",
    )  # fmt: skip

    def __init__(self, run: ActiveRun, on_idle: Callable[[bool], None]) -> None:
        self.run = run
        self.log = run.log
        self.fold = run.fold
        self._observing = run.fold.started.mode is Mode.OBSERVE
        self._on_idle = on_idle
        self.interruption: e.Stop | None = None
        """Why the run is to be left open, such as a divergence from its record."""
        inherited = InheritedCalls(run.fold, run.source)
        self.gate = CallGate(run, self, inherited)
        self.checks = Checks(run, self)
        self.steps = Steps(run, self, inherited, self.checks)
        self.undoer: Undoer | None = None
        """Made once the run has a write that can be undone."""

    def undos(self) -> Undoer:
        self.undoer = self.undoer or Undoer(self.run, self.steps.submit)
        return self.undoer

    @property
    def children(self) -> Children:
        return Children(self.run, self)

    def take_apart(self) -> None:
        """Once it is idle. Its parts refer back to it, which would keep the run in memory."""
        del self.gate, self.checks, self.steps, self.undoer

    def open(
        self,
        path: str,
        program: Program,
        context: Snapshot[Context],
        child: m.RunChild | None = None,
    ) -> None:
        """Begin to execute the root flow, or a child flow at `path`."""
        caller = self.run.passes[child.token] if child else None
        if self._observing and not path:
            steps = self.fold.steps_of(path)
            values = [name for name, step in steps.items() if step.finished]
            values += (given.name for given in self.fold.started.flow.inputs)
            graph = Graph(dict.fromkeys(observed_work(program.plan, steps, values), 0), {})
        else:
            graph = self.graph_for(path, program)
        schedule = Schedule(graph)
        frame = self.run.frames[path] = FlowFrame(path, program, context, schedule, caller)
        if caller is not None and child is not None:
            frame.waiters.append(child)
            caller.children[frame] = None
        frame.halted = self.fold.flows[path].stop is not None
        if Guarantee.GUARDS not in self.fold.started.drops:
            frame.guards = _guards_by_tool(program)
        if caller is not None and frame.guards:
            self.run.guarding[path] = program
        self.advance(frame, schedule.first())

    def graph_for(self, path: str, program: Program) -> Graph:
        fold = self.fold
        graph = _graph(program, self.run.source is None, Guarantee.CHECKS not in fold.started.drops)
        if not (upgrades := fold.upgrades.of(path)):
            return graph
        rechecks = {rule for upgrade in upgrades for rule in upgrade.rechecks}
        finished = {name for name, step in fold.steps_of(path).items() if step.finished}

        def is_new(work: Work) -> bool:
            spec = work.spec if isinstance(work, CheckWork) else work.judge
            return (spec is not None and spec.name in rechecks) or not findings_so_far(
                work, fold, path
            )

        return checks_first(graph, lambda work: work.spec.id in finished, is_new)

    def advance(self, frame: FlowFrame, ready: list[Work]) -> None:
        """Start what is ready, passing over what the record already holds."""
        if frame.undoing is not None:
            return self.undos().pass_ended(frame, [w for w in ready if isinstance(w, StepWork)])
        fold = self.fold
        for work in ready:
            if frame.halted:
                break
            path = join(frame.path, work.spec.id) if isinstance(work, StepWork) else None
            state = fold.steps.get(path) if path else None
            if findings := findings_so_far(work, fold, frame.path):
                # The frame must stay open while a finding acts on it.
                frame.closed = True
                ready += self.checks.act_on(frame, work, findings)
                frame.closed = False
            elif state and state.output:
                ready += frame.schedule.after(work)
            elif isinstance(work, StepWork):
                if not self._was_stopped(frame) or (
                    self.run.source and path in self.run.source.steps
                ):
                    self.steps.submit(frame, work)
            elif not self._was_stopped(frame) or findings_of(work, self._recorded_findings(frame)):
                self.checks.start(frame, work)
        self.close_if_idle(frame)

    def _was_stopped(self, frame: FlowFrame) -> bool:
        """In a replay, whether the recorded flow was stopped. What it never reached is left out."""
        flow = self.run.source.flows.get(frame.path) if self.run.source else None
        return flow is not None and (flow.stop is not None or flow.status is None)

    def _recorded_findings(self, frame: FlowFrame) -> tuple[e.Found, ...]:
        return self.run.source.findings.get(frame.path, ()) if self.run.source else ()

    def stop(self, flow: str, stop: e.Stop) -> None:
        """Record why a flow ends, and halt it.

        A replay is not stopped, but goes as far as its record. An observed run gets every check.
        """
        if self.run.source is not None or self._observing:
            return
        if self.fold.flows[flow].stop is None:
            self.log.emit(e.FlowStopped(flow, stop))
        self.halt(flow, None)

    def halt(self, flow: str, grace_seconds: float | None) -> None:
        """Start nothing more in the flow, and unwind its steps in flight."""
        if frame := self.run.frames.get(flow):
            self._halt(frame, grace_seconds)

    def leave(self, grace_seconds: float | None) -> None:
        """Halt all of the run, even its undos, which no flow's stop does."""
        self.run.is_leaving = True
        if self.undoer is not None and self.undoer.frame is not None:
            self._halt(self.undoer.frame, grace_seconds)
        self.halt(ROOT, grace_seconds)

    def _halt(self, frame: FlowFrame, grace_seconds: float | None) -> None:
        frame.halted = True
        frame.queued.clear()
        if grace_seconds is not None:
            self.checks.drop(frame)
        for running in list(frame.passes.values()):
            self.log.outbox.executors.append(m.Unwind(running.token, grace_seconds))
            self.revoke(m.Revoke(running.token, grace_seconds))
        self.close_if_idle(frame)

    def interrupt(self, why: e.Stop) -> None:
        """Let calls in flight finish, and then leave the run open."""
        self.interruption = self.interruption or why
        self.leave(None)

    def cannot_verify(self, message: m.CannotVerify) -> None:
        self.interrupt(message.stop)
        if message.flow is not None:
            self.children.leave(self.run.frames[message.flow], m.Parked())
        elif message.check_id is not None:
            self.checks.postpone(message.check_id)
            self.gate.postpone(message.check_id)

    def revoke(self, message: m.Revoke) -> None:
        """Take back a pass's authority to make calls, and halt its child flows."""
        if revoked := self.run.passes.get(message.token):
            left = Authority.FINISHING if message.grace_seconds is None else Authority.NOTHING
            revoked.authority = min(revoked.authority, left)
            revoked.deliver_children()  # It needs no slot to stop.
            for child in list(revoked.children):
                self.halt(child.path, message.grace_seconds)
            self.gate.withdraw()

    def exhaust(self, shortfall: Shortfall) -> None:
        """A budget has run out: ask a person to raise it, or stop its flow."""
        if self.log.waits_for(shortfall):
            self.log.ask(RequestKind.BUDGET, shortfall.account or None, shortfall=shortfall)
        else:
            self.stop(*self.log.budget_stop(shortfall))

    def wake(self, step: str | None) -> None:
        """Enter again the suspended steps at or around `step`, or with `None`, all work."""
        if self.run.held_wakes is not None:
            self.run.held_wakes[step] = None
            return
        if self.undoer is not None and (step is None or is_undoing(step)):
            self.undoer.wake()
            step = None  # Any step may be waiting for the undo.
        for running in self.run.passes.values():
            running.reenter |= step is None or within(step, running.token.step)
        for frame in list(self.run.frames.values()):
            woken = [
                work
                for work in frame.suspended
                if step is None
                or (isinstance(work, StepWork) and within(step, join(frame.path, work.spec.id)))
            ]
            for work in woken:
                del frame.suspended[work]
            if woken:
                self.advance(frame, woken)
        if self.undoer is not None:
            self.close_if_idle(self.run.frames[ROOT])

    def close_wait(self, by: ActivePass, closed: m.WaitClosed) -> None:
        self.gate.open_waits().close(by, closed)

    def rejoin(self, child: str) -> None:
        if self.gate.waits is not None:
            self.gate.waits.rejoin(child)

    def park_waits(self, by: ActivePass) -> bool:
        return self.gate.waits is not None and self.gate.waits.pass_ended(by)

    def wake_due(self) -> None:
        if self.gate.waits is not None:
            self.gate.waits.wake_due()

    def close_if_idle(self, frame: FlowFrame) -> None:
        """If the flow has nothing in flight, send it to be decided, or leave it waiting."""
        if frame.undoing is not None:
            return self.undos().pass_ended(frame, [])
        if frame.busy or frame.closed:
            return
        undos, source = Progress.DONE, self.run.source
        if self.fold.undos or (source and source.undos.writes):
            undos = self.undos().before_end(frame, partial(self.close_if_idle, frame))
        if undos is Progress.UNDER_WAY:
            return
        if frame.caller is None and self.log.awaiting_reconcile:
            return None if self.fold.idle else self.log.emit(e.RunIdle())
        frame.closed = True
        fold = self.fold
        if self.run.source is not None:
            decidable = self._follow_recorded_end(frame, self.run.source)
        else:
            stopped = fold.flows[frame.path].stop is not None
            done = stopped or not (frame.halted or frame.suspended)
            decidable = (
                done or (self._observing and not frame.halted)
            ) and not fold.unknown_writes_under(frame.path)
        decidable &= undos is Progress.DONE
        if frame.caller is None:
            self._on_idle(decidable)
        elif decidable:
            arbitrate(self.log, frame.path, frame.program, self.run.source, ())
        else:
            self.children.park(frame)

    def _follow_recorded_end(self, frame: FlowFrame, source: Record) -> bool:
        """A replayed flow takes its stop from the record. Says whether it can be decided."""
        recorded = source.flows.get(frame.path)
        for finding in self._recorded_findings(frame):
            if finding.rule == ENTROPY and not finding.targets:
                self.log.emit(finding)
        if recorded is not None and recorded.stop is not None:
            self.log.emit(e.FlowStopped(frame.path, recorded.stop))
            return True
        ended = recorded is None or recorded.status is not None
        return frame.caller is None or (ended and not (frame.suspended or frame.halted))

    def extend_deadlines(self, seconds: float) -> None:
        """The store has kept the run waiting, so its steps' deadlines move by as much."""
        self.log.extend_deadlines(seconds)
        for running in self.run.passes.values():
            running.deadline = evolve(running.deadline, at=running.deadline.at + seconds)
            self.log.outbox.executors.append(m.ExtendDeadline(running.token, seconds))

    def out_of_time(self, deadline: Deadline) -> bool:
        """Exhaust the budget that set `deadline`, unless it has been raised or moved since."""
        is_raised = self.fold.accounts[deadline.account].budget is not deadline.budget
        if is_raised or self.log.deadline(deadline.account).at > loop.now() + _ROUNDING_SECONDS:
            return False
        self.exhaust(Shortfall(deadline.account, "seconds"))
        return True

    def stop_for_finding(self, finding: e.Found) -> None:
        self.stop(finding.flow, stop_for(finding))

    def allows_entropy(self, by: ActivePass, next_use: str | None) -> bool:
        """Hold the flows around a pass to the entropy that they declared. False if that stops one.

        `next_use` is the source of entropy that is about to be used once more, if any.
        """
        for outer in () if self.run.source or is_undoing(by.token.step) else by.enclosing():
            frame = outer.frame
            declared = frame.program.plan.manifest.determinism
            if declared is None:
                continue
            for code, summary in declared.violations(
                self.fold.accounts[frame.path].spent, next_use
            ):
                if declared.on_violation is Violation.HALT:
                    self.stop(frame.path, e.Stop(Status.FAILED, code, summary, by.token.step))
                    return False
                if declared.on_violation is Violation.DEGRADE:
                    self.log.note([e.Warned("entropy.degraded", f"{summary}, so it is degraded.")])
                    continue
                self.log.note([e.Warned(code, f"{summary}, so it can't be certified.")])
                finding = e.Found(
                    frame.path, ENTROPY, (), Result.ERROR, blocking=False, engine=BUILTIN
                )
                if finding not in self.fold.findings.get(frame.path, ()):
                    self.log.emit(finding)
        return True
