"""From a flow's findings to its status. Arbitration reads findings and never changes one."""

from attrs import frozen

from affidavit.contracts.judging.builtin import held_to_contract
from affidavit.contracts.names import join
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.events import Found, Stop
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import Mode, Owner, Result, Status, StepKind, StepStatus


@frozen
class Decision:
    status: Status
    stop: Stop | None = None


def stop_for(finding: Found) -> Stop:
    """What a finding that didn't pass does to a run, where it counts."""
    step = join(finding.flow, finding.targets[0]) if len(finding.targets) == 1 else None
    what = finding.engine if finding.engine in ("guard", "evidence") else "check"
    name = f"{what.capitalize()} {finding.rule!r}"
    blame = step, finding.reason, finding.owner, finding.visibility
    if finding.result is Result.ERROR:
        summary = f"{name} gave no verdict"
        return Stop(Status.NON_CERTIFIABLE, "check.error", summary, *blame)
    return Stop(Status.REJECTED, "check.failed", f"{name} failed", *blame)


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
    # A parent's success erases neither a child's missing verdict nor a lower layer's failure.
    for found in record.findings.values():
        for finding in found:
            lower = finding.blocking and finding.owner is not Owner.RUNTIME
            if finding.result is Result.ERROR or (lower and finding.result is Result.FAILED):
                return stop_for(finding)
    missing = [*problems]
    for spec in plan.manifest.steps:
        step = record.steps.get(join(flow, spec.id))
        if step is None or step.status is not StepStatus.FINISHED:
            missing.append(f"step {spec.id!r} has no output")
        elif spec.kind is not StepKind.STEP and spec.id not in held_to_contract(findings):
            missing.append(f"{spec.kind} step {spec.id!r} was not held to its contract")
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
