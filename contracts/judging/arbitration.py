"""From a flow's findings to its status. Arbitration reads findings and never changes one."""

from attrs import frozen

from affidavit.contracts.names import join
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.events import Found, Stop
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import Mode, Result, Status, StepStatus


@frozen
class Decision:
    status: Status
    stop: Stop | None = None


def stop_for(finding: Found) -> Stop:
    """What a finding that didn't pass does to a run, where it counts."""
    step = join(finding.flow, finding.targets[0]) if len(finding.targets) == 1 else None
    name = f"{'Guard' if finding.engine == 'guard' else 'Check'} {finding.rule!r}"
    if finding.result is Result.ERROR:
        summary = f"{name} gave no verdict"
        return Stop(Status.NON_CERTIFIABLE, "check.error", summary, step, finding.reason)
    return Stop(Status.REJECTED, "check.failed", f"{name} failed", step, finding.reason)


def arbitrate(
    record: Record, flow: str, plan: Plan | None, problems: tuple[str, ...] = ()
) -> Decision:
    """Decide a flow that has nothing in flight. `problems` are finalization's.

    Only a flow that was stopped can be decided without its plan.
    """
    stop = record.flows[flow].stop or _objection(record, flow, plan, problems)
    if stop is not None:
        return Decision(stop.status, stop)
    if record.started.mode is not Mode.LIVE and not flow:
        return Decision(Status.NON_CERTIFIABLE)
    return Decision(Status.ACCEPTED)


def _objection(
    record: Record, flow: str, plan: Plan | None, problems: tuple[str, ...]
) -> Stop | None:
    assert plan is not None
    findings = record.findings.get(flow, ())
    required = plan.manifest.policy.required_checks
    for finding in findings:
        counts = finding.blocking or (finding.engine == "check" and finding.rule in required)
        if finding.result is Result.FAILED and counts:
            return stop_for(finding)
    # A child's check that crashed leaves the whole run's evidence incomplete.
    for found in record.findings.values():
        for finding in found:
            if finding.result is Result.ERROR:
                return stop_for(finding)
    missing = [*problems]
    for spec in plan.manifest.steps:
        step = record.steps.get(join(flow, spec.id))
        if step is None or step.status is not StepStatus.FINISHED:
            missing.append(f"step {spec.id!r} has no output")
    judged = {finding.rule for finding in findings if finding.engine == "check"}
    missing += [
        f"check {spec.name!r} has no finding"
        for spec in plan.manifest.checks
        if spec.name not in judged
    ]
    if missing:
        summary = f"The record is incomplete: {'; '.join(missing[:5])}"
        return Stop(Status.NON_CERTIFIABLE, "trace.incomplete", summary)
    return None
