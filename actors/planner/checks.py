"""Putting a flow's checks to the verifier, and acting on their findings."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.state import Frame
from affidavit.contracts.names import join
from affidavit.contracts.plans.program import Role
from affidavit.contracts.plans.schedule import CheckWork, Duty, Work
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import sent_calls
from affidavit.contracts.verdicts.arbitration import (
    ASKING_MODES,
    Bearing,
    acts_at_once,
    bearing,
    is_cleared,
)
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, held_to_contract
from affidavit.contracts.vocabulary import Result

if TYPE_CHECKING:
    from affidavit.actors.planner.scheduler import Session


class Checks:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._log = session.log
        self._fold = session.fold
        self._checks: dict[int, Frame] = {}

    def start(self, frame: Frame, work: CheckWork) -> None:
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
        ticket, deadline = next(self._session.tickets), self._session.deadline(frame.path)
        frame.checks[ticket], self._checks[ticket] = (work, deadline), frame
        calls = self.calls(frame, of_calls)
        self._log.outbox.verifier.append(
            m.RunCheck(
                key=self._fold.key,
                ticket=ticket,
                flow=frame.path,
                program=frame.program,
                work=work,
                visibility=self._session.visibility(frame, names, calls),
                values=self._session.values(frame, of_values),
                calls=calls,
                context=frame.context,
                deadline=deadline.at,
            )
        )

    def calls(self, frame: Frame, steps: Iterable[str]) -> m.CallsByStep:
        return tuple(
            (name, tuple(sent_calls(self._fold.calls_under(join(frame.path, name)))))
            for name in steps
        )

    def checked(self, message: m.CheckEnded) -> None:
        frame = self._checks.get(message.ticket)
        if frame is None:
            return
        work, deadline = frame.checks[message.ticket]
        ready: list[Work] = []
        if message.findings:
            self._log.note(message.warnings)
            for finding in message.findings:
                self._log.emit(finding)
            ready = self.act_on(frame, work, message.findings)
        elif self._session.out_of_time(deadline):
            frame.suspended[work] = None
        else:
            ready = [work]
        del frame.checks[message.ticket], self._checks[message.ticket]
        self._session.advance(frame, ready)

    def put_off(self, ticket: int) -> None:
        if frame := self._checks.pop(ticket, None):
            frame.suspended[frame.checks.pop(ticket)[0]] = None
            self._session.close_if_quiet(frame)

    def act_on(self, frame: Frame, work: Work, findings: Sequence[e.Found]) -> list[Work]:
        """Stop the flow, or wait for a person, or give what may now start."""
        policy = frame.program.plan.manifest.policy
        # What is false outranks what is missing.
        for finding in sorted(findings, key=lambda found: found.result is not Result.FAILED):
            effect = bearing(finding, policy) if acts_at_once(finding, policy) else Bearing.NONE
            if effect is Bearing.STOPS:
                self._session.objected(finding)
            elif (
                effect is Bearing.ESCALATES
                and self._fold.started.mode in ASKING_MODES
                and not is_cleared(self._fold.requests.values(), frame.path, finding.rule)
            ):
                self._log.escalate(frame.path, finding.rule)
                frame.suspended[work] = None
                return []
        return frame.schedule.after(work)

    def drop(self, frame: Frame) -> None:
        for ticket in frame.checks:
            self._log.outbox.verifier.append(m.CancelCheck(ticket))
            del self._checks[ticket]
        frame.checks.clear()


def findings_of(work: Work, findings: Iterable[e.Found]) -> list[e.Found]:
    """Those that a check or a judge has already given."""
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
