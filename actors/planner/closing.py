"""Sending a flow that has nothing in flight on to finalization and arbitration."""

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.log import RunLog
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.state import Record
from affidavit.contracts.verdicts.builtin_checks import builtin_findings


def arbitrate(
    log: RunLog, flow: str, program: Program | None, source: Record | None, drift: tuple[str, ...]
) -> None:
    """Add the built-in findings, and send the flow on to be finalized and decided."""
    for finding in builtin_findings(log.fold.steps_of(flow), log.fold.findings.get(flow, ()), flow):
        log.emit(finding)
    plan = program.plan if program else None
    record = log.fold.freeze(flow)
    log.outbox.recorder.append(
        m.Arbitrate(record=record, flow=flow, plan=plan, source=source, drift=drift)
    )


def record_decision(log: RunLog, decided: m.Decided) -> bool:
    """Record what arbitration found. Says whether it left the flow waiting for a person."""
    for finding in decided.findings:
        if finding not in log.fold.findings.get(decided.flow, ()):
            log.emit(finding)
    for rule in decided.decision.escalations:
        log.escalate(decided.flow, rule)
    return bool(decided.decision.escalations)
