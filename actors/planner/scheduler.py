"""One stretch of running, from a start or resume until nothing is in flight."""

import itertools
from collections.abc import Callable, Collection, Iterable
from contextvars import Context
from functools import lru_cache, partial

from attrs import evolve

from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Snapshot
from affidavit.actors.planner.call_gate import CallGate, Escalation
from affidavit.actors.planner.checks import Checks, findings_of
from affidavit.actors.planner.children import Children
from affidavit.actors.planner.closing import arbitrate
from affidavit.actors.planner.entropy import allows_entropy
from affidavit.actors.planner.inherited_calls import Loans
from affidavit.actors.planner.log import Deadline, RunLog
from affidavit.actors.planner.state import Authority, Frame, Pass, Pool
from affidavit.actors.planner.steps import Steps
from affidavit.contracts.budgets import Budget
from affidavit.contracts.names import ROOT, join, within
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.program import Program
from affidavit.contracts.plans.schedule import (
    Graph,
    Schedule,
    StepWork,
    Work,
    graph_of,
    observed_work,
)
from affidavit.contracts.record import events as e
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.record.state import Record
from affidavit.contracts.verdicts.arbitration import stop_for
from affidavit.contracts.verdicts.builtin_checks import ENTROPY
from affidavit.contracts.vocabulary import Guarantee, Mode, RequestKind, Visibility

_ROUNDING_SECONDS = 0.001


@lru_cache(maxsize=64)
def _graph(program: Program, gated: bool, checked: bool) -> Graph:
    return graph_of(program.plan, gated=gated, checked=checked)


class Session:
    """Starts what is ready, and hears how it ended. With a `source`, it replays that record."""

    def __init__(
        self,
        log: RunLog,
        pool: Pool,
        tickets: "itertools.count[int]",
        executing: dict[str, e.Call],
        source: Record | None,
        simulators: m.Simulators,
        on_quiet: Callable[[bool], None],
        divergence_seconds: float,
    ) -> None:
        self.log = log
        self.fold = log.fold
        self.pool = pool
        self.tickets = tickets
        self.executing = executing
        self.source = source
        self.simulators = simulators
        self.divergence_seconds = divergence_seconds
        self._observing = log.fold.started.mode is Mode.OBSERVE
        self._on_quiet = on_quiet
        self.loans = Loans(log.fold, source)
        self.frames: dict[str, Frame] = {}
        self.passes: dict[m.Token, Pass] = {}
        self.divergence: e.Stop | None = None
        escalation = Escalation(
            self.exhaust, self._guard_out_of_time, self.objected, partial(allows_entropy, self)
        )
        self.gate = CallGate(log, self.loans, tickets, escalation)
        self.steps, self.checks, self.children = Steps(self), Checks(self), Children(self)

    def open(
        self,
        path: str,
        program: Program,
        context: Snapshot[Context],
        child: m.RunChild | None = None,
    ) -> None:
        caller = self.passes[child.token] if child else None
        if self._observing and not path:
            steps = self.fold.steps_of(path)
            values = [name for name, step in steps.items() if step.finished]
            values += (given.name for given in self.fold.started.flow.inputs)
            graph = Graph(dict.fromkeys(observed_work(program.plan, steps, values), 0), {})
        else:
            checked = Guarantee.CHECKS not in self.fold.started.drops
            graph = _graph(program, self.source is None, checked)
        schedule = Schedule(graph)
        frame = self.frames[path] = Frame(path, program, context, schedule, caller)
        if caller is not None and child is not None:
            frame.waiters.append(child)
            caller.children[frame] = None
        frame.halted = self.fold.flows[path].stop is not None
        self.advance(frame, schedule.first())

    def advance(self, frame: Frame, ready: list[Work]) -> None:
        """Start what is ready, passing over what the record already holds."""
        fold = self.fold
        for work in ready:
            if frame.halted:
                break
            path = join(frame.path, work.spec.id) if isinstance(work, StepWork) else None
            state = fold.steps.get(path) if path else None
            if findings := findings_of(work, fold.findings.get(frame.path, ())):
                # The frame must stay open while a finding acts on it.
                frame.closed = True
                ready += self.checks.act_on(frame, work, findings)
                frame.closed = False
            elif state and state.output:
                ready += frame.schedule.after(work)
            elif isinstance(work, StepWork):
                if not self._was_stopped(frame) or (self.source and path in self.source.steps):
                    self.steps.submit(frame, work)
            elif not self._was_stopped(frame) or findings_of(work, self._recorded_findings(frame)):
                self.checks.start(frame, work)
        self.close_if_quiet(frame)

    def _was_stopped(self, frame: Frame) -> bool:
        """In a replay, whether the recorded flow was stopped. What it never reached is left out."""
        flow = self.source.flows.get(frame.path) if self.source else None
        return flow is not None and (flow.stop is not None or flow.status is None)

    def _recorded_findings(self, frame: Frame) -> tuple[e.Found, ...]:
        return self.source.findings.get(frame.path, ()) if self.source else ()

    def stop(self, flow: str, stop: e.Stop, grace_seconds: float | None = None) -> None:
        """Record why a flow ends, and halt it.

        A replay goes as far as its record did instead, and an observation has every rule put to it.
        """
        if self.source is not None or self._observing:
            return
        if self.fold.flows[flow].stop is None:
            self.log.emit(e.FlowStopped(flow, stop))
        self.halt(flow, grace_seconds)

    def halt(self, flow: str, grace_seconds: float | None) -> None:
        frame = self.frames.get(flow)
        if frame is None:
            return
        frame.halted = True
        frame.queued.clear()
        if grace_seconds is not None:
            self.checks.drop(frame)
        for running in list(frame.passes.values()):
            self.log.outbox.executors.append(m.Unwind(running.token, grace_seconds))
            self.revoke(m.Revoke(running.token, grace_seconds))
        self.close_if_quiet(frame)

    def interrupt(self, why: e.Stop) -> None:
        """Let calls in flight finish, and then leave the run open."""
        self.divergence = self.divergence or why
        self.halt(ROOT, None)

    def stalled(self, message: m.CannotVerify) -> None:
        self.interrupt(message.stop)
        if message.flow is not None:
            self.children.leave(self.frames[message.flow], m.Parked())
        elif message.ticket is not None:
            self.checks.put_off(message.ticket)
            self.gate.put_off(message.ticket)

    def revoke(self, message: m.Revoke) -> None:
        if revoked := self.passes.get(message.token):
            left = Authority.FINISHING if message.grace_seconds is None else Authority.NOTHING
            revoked.authority = min(revoked.authority, left)
            revoked.hear_of_children()  # It needs no slot to stop.
            for child in list(revoked.children):
                self.halt(child.path, message.grace_seconds)
            self.gate.withdraw()

    def exhaust(self, shortfall: Shortfall) -> None:
        if self.log.waits_for(shortfall):
            self.log.ask(RequestKind.BUDGET, shortfall.account or None, shortfall=shortfall)
        else:
            self.stop(*self.log.budget_stop(shortfall))

    def nudge(self, step: str | None) -> None:
        """Enter again what may have waited on something under `step`, or with `None`, anything."""
        for running in self.passes.values():
            running.nudged |= step is None or within(step, running.token.step)
        for frame in list(self.frames.values()):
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

    def is_running(self, step: str) -> bool:
        return any(running.token.step == step for running in self.passes.values())

    def close_if_quiet(self, frame: Frame) -> None:
        if frame.busy or frame.closed:
            return
        if frame.caller is None and self.log.settling:
            return None if self.fold.idle else self.log.emit(e.RunIdle())
        frame.closed = True
        fold = self.fold
        if self.source is not None:
            decidable = self._follow_recorded_end(frame, self.source)
        else:
            stopped = fold.flows[frame.path].stop is not None
            done = stopped or not (frame.halted or frame.suspended)
            decidable = (
                done or (self._observing and not frame.halted)
            ) and not fold.unknown_writes_under(frame.path)
        if frame.caller is None:
            self._on_quiet(decidable)
        elif decidable:
            arbitrate(self.log, frame.path, frame.program, self.source, ())
        else:
            self.children.leave(frame, m.Parked())

    def _follow_recorded_end(self, frame: Frame, source: Record) -> bool:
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

    def budget(self, declared: Budget | None) -> Budget | None:
        return None if Guarantee.BUDGETS in self.fold.started.drops else declared

    def release_slot(self, running: Pass) -> None:
        if running.holds_slot:
            running.holds_slot = False
            self.pool.release()

    def deadline(self, path: str) -> Deadline:
        return self.log.deadline(path) if self.source is None else Deadline()

    def values(self, frame: Frame, names: Iterable[str]) -> tuple[tuple[str, Ref], ...]:
        """References to those of a flow's outputs and inputs that exist."""
        inputs = {given.name: given.value for given in self.fold.flows[frame.path].admission.inputs}
        values = []
        for name in names:
            step = self.fold.steps.get(join(frame.path, name))
            if ref := (step.output if step else inputs.get(name)):
                values.append((name, ref))
        return tuple(values)

    def visibility(self, frame: Frame, names: Collection[str], calls: m.CallsByStep) -> Visibility:
        """What is said of outputs, inputs and calls is as hidden as the most hidden of them."""
        steps = (self.fold.steps.get(join(frame.path, name)) for name in names)
        inputs = self.fold.flows[frame.path].admission.inputs
        return Visibility.narrowest(
            *(step.started.visibility for step in steps if step),
            *(given.visibility for given in inputs if given.name in names),
            self.fold.visibility_of(state for _, states in calls for state in states),
        )

    def excuse(self, seconds: float) -> None:
        """The store has kept the run waiting for so long."""
        self.log.excuse(seconds)
        for running in self.passes.values():
            running.deadline = evolve(running.deadline, at=running.deadline.at + seconds)
            self.log.outbox.executors.append(m.ExtendDeadline(running.token, seconds))

    def out_of_time(self, deadline: Deadline) -> bool:
        """Exhaust the budget that set `deadline`, unless it has been raised or moved since."""
        is_raised = self.fold.accounts[deadline.account].budget is not deadline.budget
        if is_raised or self.log.deadline(deadline.account).at > loop.now() + _ROUNDING_SECONDS:
            return False
        self.exhaust(Shortfall(deadline.account, "seconds"))
        return True

    def objected(self, finding: e.Found) -> None:
        self.stop(finding.flow, stop_for(finding))

    def _guard_out_of_time(self, guarded: Pass) -> None:
        guarded.nudged |= not self.out_of_time(guarded.deadline)
