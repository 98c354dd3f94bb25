"""Sending a flow's checks and its arbitration to the verifier, and acting on the findings."""

from collections.abc import Iterable, Mapping, Sequence

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.log import RunLog
from affidavit.actors.planner.state import ActiveRun, FlowControl, FlowFrame
from affidavit.contracts.names import ROOT, join
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.program import Program, Role
from affidavit.contracts.plans.schedule import CheckWork, Duty, Work
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import sent_calls
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.state import Record
from affidavit.contracts.verdicts.arbitration import (
    ASKING_MODES,
    Bearing,
    acts_at_once,
    bearing,
    cleared_rules,
)
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, builtin_findings, held_to_contract
from affidavit.contracts.verdicts.unread import allowing_for_unread
from affidavit.contracts.vocabulary import Result


class Checks:
    __slots__ = ("_control", "_fold", "_frames", "_log", "_run")

    def __init__(self, run: ActiveRun, control: FlowControl) -> None:
        self._run = run
        self._control = control
        self._log = run.log
        self._fold = run.fold
        self._frames: dict[int, FlowFrame] = {}
        """The flow of each check that the verifier has, by the check's id."""

    def start(self, frame: FlowFrame, work: CheckWork) -> None:
        names = [port.name for port in work.spec.takes]
        match work.duty:
            case Duty.CHECK:
                parameters = frame.program.checks[work.spec.name].parameters
                of_calls = [p.name for p in parameters if p.role is Role.CALLS]
                of_values = [name for name in names if name not in of_calls]
            case Duty.CONTRACT:
                of_calls, of_values = names, [*names, *work.retrievals]
            case Duty.CONTRADICTION:
                of_calls, of_values = [], names
            case Duty.GUARD:
                of_calls, of_values = names, []
        check_id, deadline = next(self._run.check_ids), self._run.deadline(frame.path)
        frame.checks[check_id], self._frames[check_id] = (work, deadline), frame
        calls = self.calls(frame, of_calls)
        self._log.outbox.verifier.append(
            m.RunCheck(
                key=self._fold.key,
                check_id=check_id,
                flow=frame.path,
                program=frame.program,
                work=work,
                visibility=self._run.visibility(frame, names, calls),
                values=self._run.values(frame, of_values),
                calls=calls,
                context=frame.context,
                deadline=deadline.at,
            )
        )

    def calls(self, frame: FlowFrame, steps: Iterable[str]) -> m.CallsByStep:
        return tuple(
            (name, tuple(sent_calls(self._fold.calls_under(join(frame.path, name)))))
            for name in steps
        )

    def checked(self, message: m.CheckEnded) -> None:
        frame = self._frames.get(message.check_id)
        if frame is None:
            return
        work, deadline = frame.checks[message.check_id]
        ready: list[Work] = []
        if message.findings:
            self._log.note(message.warnings)
            ready = self.record(frame, work, message.findings)
        elif self._control.out_of_time(deadline):
            frame.suspended[work] = None
        else:
            ready = [work]
        del frame.checks[message.check_id], self._frames[message.check_id]
        self._control.advance(frame, ready)

    def postpone(self, check_id: int) -> None:
        if frame := self._frames.pop(check_id, None):
            frame.suspended[frame.checks.pop(check_id)[0]] = None
            self._control.close_if_idle(frame)

    def record(self, frame: FlowFrame, work: Work, given: Sequence[e.Found]) -> list[Work]:
        """Put a rule's new findings on record, and act on them."""
        manifest = frame.program.plan.manifest
        findings = [allowing_for_unread(finding, self._fold, manifest) for finding in given]
        for finding in findings:
            self._log.emit(finding)
        return self.act_on(frame, work, findings)

    def act_on(self, frame: FlowFrame, work: Work, findings: Sequence[e.Found]) -> list[Work]:
        """Stop the flow, or wait for a person, or give what may now start."""
        policy = frame.program.plan.manifest.policy
        # A failed check goes first, so that it and not a mere error is why the flow stops.
        for finding in sorted(findings, key=lambda found: found.result is not Result.FAILED):
            effect = bearing(finding, policy) if acts_at_once(finding, policy) else Bearing.NONE
            if effect is Bearing.STOPS:
                self._control.stop_for_finding(finding)
            elif (
                effect is Bearing.ESCALATES
                and self._fold.started.mode in ASKING_MODES
                and finding.rule not in cleared_rules(self._fold.requests.values(), frame.path)
            ):
                self._log.escalate(frame.path, finding.rule)
                frame.suspended[work] = None
                return []
        return frame.schedule.after(work)

    def drop(self, frame: FlowFrame) -> None:
        """Cancel the flow's checks that are under way."""
        for check_id in frame.checks:
            self._log.outbox.verifier.append(m.CancelCheck(check_id))
            del self._frames[check_id]
        frame.checks.clear()


def findings_so_far(work: Work, fold: Fold, flow: str) -> list[e.Found]:
    """As `findings_of`, for a run in flight, without reading all of its findings."""
    if isinstance(work, CheckWork):
        subject = work.spec.name if work.duty is Duty.CHECK else work.spec.takes[0].name
    elif work.judge is not None:
        subject = work.judge.name
    else:
        return []
    return findings_of(work, fold.findings_about(flow, subject))


def findings_of(work: Work, findings: Iterable[e.Found]) -> list[e.Found]:
    """The findings that `work`, a check or a judge, has already given."""
    spec = work.spec if isinstance(work, CheckWork) else work.judge
    if spec is None:
        return []
    targets = tuple(port.name for port in spec.takes)
    match work.duty if isinstance(work, CheckWork) else Duty.CHECK:
        case Duty.CHECK:
            return [
                found for found in findings if (found.engine, found.rule) == ("check", spec.name)
            ]
        case Duty.CONTRACT:
            return [found for found in findings if targets[0] in held_to_contract([found])]
        case Duty.CONTRADICTION:
            engine = BUILTIN
        case _:
            engine = "guard"
    wanted = engine, spec.name, targets
    return [found for found in findings if (found.engine, found.rule, found.targets) == wanted]


def arbitrate(
    log: RunLog, flow: str, program: Program | None, source: Record | None, drift: tuple[str, ...]
) -> None:
    """Add the built-in findings, and send the flow on to be finalized and decided."""
    fold, outbox = log.fold, log.outbox
    steps = fold.steps_of(flow)
    for finding in builtin_findings(steps, fold.findings.get(flow, ()), flow):
        log.emit(finding)
    outputs: Reply[Mapping[Ref, bytes]] = Reply()
    refs = frozenset([step.finished.output for step in steps.values() if step.finished])
    outbox.recorder.append(sm.Fetch(fold.tenant, refs, outputs, require_delivered=flow == ROOT))
    outbox.stalls.note(fold.key, outputs)
    plan, record = program.plan if program else None, fold.freeze(flow)
    outbox.recorder.append(
        m.Arbitrate(
            record=record, flow=flow, plan=plan, source=source, drift=drift, outputs=outputs
        )
    )


def record_decision(log: RunLog, decided: m.Decided) -> bool:
    """Record what arbitration found. Says whether it left the flow waiting for a person."""
    for finding in decided.findings:
        if finding not in log.fold.findings.get(decided.flow, ()):
            log.emit(finding)
    for rule in decided.decision.escalations:
        log.escalate(decided.flow, rule)
    return bool(decided.decision.escalations)
