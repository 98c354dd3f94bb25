"""Putting a flow's checks to the verifier, and acting on their findings."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from affidavit.actors import messages as m
from affidavit.actors.planner.frames import Frame
from affidavit.contracts.judging.builtin import held_to_contract
from affidavit.contracts.names import join
from affidavit.contracts.plans.program import Role
from affidavit.contracts.plans.schedule import CheckWork, Work
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import sent_calls
from affidavit.contracts.vocabulary import Result

if TYPE_CHECKING:
    from affidavit.actors.planner.session import Session


class Checks:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._log = session.log
        self._fold = session.fold
        self._checks: dict[int, Frame] = {}

    def start(self, frame: Frame, work: CheckWork) -> None:
        names = [port.name for port in work.spec.takes]
        if work.contract is None:
            parameters = frame.program.checks[work.spec.name].parameters
            of_calls = [p.name for p in parameters if p.role is Role.CALLS]
            of_values = [name for name in names if name not in of_calls]
        else:
            of_calls, of_values = names, [*names, *work.retrievals]
        ticket, deadline = next(self._session.tickets), self._session.deadline(frame.path)
        frame.checks[ticket], self._checks[ticket] = (work, deadline), frame
        self._log.outbox.verifier.append(
            m.RunCheck(
                tenant=self._fold.tenant,
                run_id=self._fold.run_id,
                ticket=ticket,
                flow=frame.path,
                program=frame.program,
                spec=work.spec,
                contract=work.contract,
                visibility=self._session.visibility(frame, names),
                values=self._session.values(frame, of_values),
                calls=tuple(
                    (name, tuple(sent_calls(self._fold.calls_under(join(frame.path, name)))))
                    for name in of_calls
                ),
                context=frame.context.copy(),
                deadline=deadline.at,
            )
        )

    def checked(self, message: m.Checked) -> None:
        frame = self._checks.get(message.ticket)
        if frame is None:
            return
        work, deadline = frame.checks[message.ticket]
        ready: list[Work] = []
        if message.findings:
            self._log.note(message.warnings)
            for finding in message.findings:
                self._log.emit(finding)
            # What is false outranks what is missing.
            for finding in sorted(message.findings, key=lambda f: f.result is not Result.FAILED):
                if finding.blocking and finding.result is not Result.PASSED:
                    self._session.objected(finding)
            ready = frame.schedule.after(work)
        elif self._session.out_of_time(deadline):
            frame.suspended[work] = None
        else:
            ready = [work]
        del frame.checks[message.ticket], self._checks[message.ticket]
        self._session.advance(frame, ready)

    def drop(self, frame: Frame) -> None:
        for ticket in frame.checks:
            self._log.outbox.verifier.append(m.Drop(self._fold.run_id, ticket))
            del self._checks[ticket]
        frame.checks.clear()


def is_done(work: CheckWork, findings: Iterable[e.Found]) -> bool:
    if work.contract is not None:
        return work.spec.takes[0].name in held_to_contract(findings)
    return any((found.engine, found.rule) == ("check", work.spec.name) for found in findings)
