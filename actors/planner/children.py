"""Child flows: their authority gate, their start, and the way back to the step that waits."""

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.checks import record_decision
from affidavit.actors.planner.state import ActivePass, ActiveRun, Authority, FlowControl, FlowFrame
from affidavit.contracts.names import parent, within
from affidavit.contracts.plans.authority import Grant, authority_problems
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls, is_unreleased, may_have_written
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.state import FlowState, Record
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.verdicts.comparison.pair import was_cut
from affidavit.contracts.vocabulary import Mode

MAX_CHILD_DEPTH = 32


class Children:
    def __init__(self, run: ActiveRun, control: FlowControl) -> None:
        self._run = run
        self._control = control
        self._log = run.log
        self._fold = run.fold

    def start(self, message: m.RunChild) -> None:
        caller, fold = self._run.passes.get(message.token), self._fold
        source = self._run.source
        unreached = (
            source
            and message.path not in source.flows
            and was_cut(source.steps.get(message.token.step))
        )
        if caller is None or caller.authority is not Authority.FULL or unreached:
            message.reply.send(m.Parked())
            return
        recorded = fold.flows.get(message.path)
        if problems := _problems(fold, caller, message.program):
            message.reply.fail(Refusal.of(problems))
        elif (
            recorded
            and fold.admission_of(message.path).fingerprint != message.admission.fingerprint
        ):
            message.reply.send(m.Unrecorded())
        elif running := self._run.frames.get(message.path):
            running.waiters.append(message)
            self._control.rejoin(message.path)
        elif recorded and recorded.status and not self._is_retried(message.path, recorded, caller):
            message.reply.send(fold.freeze(message.path))
        else:
            admission = evolve(message.admission, budget=self._run.budget(message.admission.budget))
            self._log.emit(e.ChildStarted(message.path, caller.token.step, admission))
            if not enclosing_calls(message.path):
                self._run.release_slot(caller)
            self._control.open(message.path, message.program, message.context, message)

    def _is_retried(self, path: str, child: FlowState, caller: ActivePass) -> bool:
        """A child that failed, or lost a race, runs again in its step's retry.

        It doesn't if a write may have replaced it.
        """
        fold, step, ended_us = self._fold, caller.token.step, child.ended_us or 0
        may_go_on = child.stop and child.stop.code in ("step.failed", "run.cancelled")
        if not (may_go_on and child.attempt < caller.token.attempt):
            return False
        if fold.undos and any(s.call.id in fold.undos.undone for s in fold.calls_under(path)):
            return False  # Its steps would be given the results of writes that were undone.

        def began_us(state: e.CallState) -> int:
            own = state.call.step == step
            return state.started_us if own else fold.flows[parent(state.call.step)].started_us

        return not any(
            may_have_written(s) and began_us(s) >= ended_us
            for s in fold.calls_under(step)
            if not within(s.call.step, path)
        )

    def decided(self, message: m.Decided) -> None:
        if record_decision(self._log, message):
            return self.leave(self._run.frames[message.flow], m.Parked())
        if (stop := message.decision.stop) and self._fold.owes_undos(message.flow, stop):
            frame = self._run.frames[message.flow]
            frame.closed = False
            return self._control.stop(frame.path, stop)
        self._log.emit(e.ChildEnded(message.flow, message.decision.status, message.decision.stop))
        self.leave(self._run.frames[message.flow], self._fold.freeze(message.flow))

    def park(self, frame: FlowFrame) -> None:
        """A write that was only cut at a wait inside it leaves the child waiting, not in doubt."""
        unknown = {state.call.id for state in self._fold.unknown_writes_under(frame.path)}
        for state in self._fold.calls_under(frame.path) if unknown else ():
            if is_unreleased(state):
                unknown.difference_update(enclosing_calls(state.call.path))
        self.leave(frame, m.Parked(in_doubt=bool(unknown)))

    def leave(self, frame: FlowFrame, outcome: Record | m.Parked) -> None:
        """Close a child's frame and answer its step, which must first get a slot back."""
        caller = frame.caller
        assert caller is not None
        del self._run.frames[frame.path], caller.children[frame]

        def answer() -> None:
            for waiter in frame.waiters:
                waiter.reply.send(outcome)

        def hand_back() -> bool:
            caller.deliver_children()
            if caller.holds_slot or caller.children or caller.token not in self._run.passes:
                return False
            caller.holds_slot = True
            return True

        is_stopping = isinstance(outcome, m.Parked) or caller.authority is not Authority.FULL
        if is_stopping or caller.children or not frame.takes_slots:
            answer()
        else:
            caller.ended_children.append(answer)
            self._run.slots.submit(hand_back, first=True)


def _problems(fold: Fold, caller: ActivePass, child: Program) -> list[Problem]:
    """A child gets no tool that its step lacks, and runs under every budget that encloses it.

    The host's grant needs no second look: it allowed the step's tools.
    """
    step, name = caller.work.spec.id, child.plan.manifest.name
    own = caller.frame.program.tools[step]
    lacking = {
        tool: None
        for tools in child.tools.values()
        for tool, granted in tools.items()
        if tool not in own or own[tool].tool is not granted.tool
    }
    problems = [
        Problem(
            "child.tool",
            f"Child flow {name!r} uses tool {tool!r}, which step {step!r} lacks. "
            "Add it to that step's tools.",
        )
        for tool in lacking
    ]
    if sum(1 for _ in caller.enclosing()) > MAX_CHILD_DEPTH:
        message = f"Child flow {name!r} is nested more than {MAX_CHILD_DEPTH} deep. Use a loop."
        problems.append(Problem("flow.invalid", message))
    budgets = [a.budget for a in fold.accounts[caller.token.step].enclosing() if a.budget]
    return problems + authority_problems(
        child, tenant=fold.tenant, mode=Mode.LIVE, grant=Grant(), enclosing=budgets
    )
