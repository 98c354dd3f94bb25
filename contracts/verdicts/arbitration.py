"""From a flow's findings to its status. Arbitration reads findings and never changes one."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto

from attrs import frozen

from affidavit.contracts.names import join
from affidavit.contracts.plans.determinism import Violation
from affidavit.contracts.plans.manifest import Arbitration, Manifest, OnFailure, Policy
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.plans.schedule import CONTRADICTION
from affidavit.contracts.record.events import Found, Stop
from affidavit.contracts.record.state import Record, RequestState
from affidavit.contracts.results import Finding
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, held_to_contract
from affidavit.contracts.vocabulary import Guarantee, Mode, Owner, Result, Status, StepKind

QUORUM = "policy/quorum"
"""The rule that a missed quorum is escalated under. No check's name holds a slash."""

ASKING_MODES = (Mode.LIVE, Mode.UNSAFE)
"""The modes in which tools really run. Only in these does an escalation wait for a person."""


@frozen
class Decision:
    status: Status
    stop: Stop | None = None
    escalations: tuple[str, ...] = ()
    """With the status `waiting`, the rules that a person must decide first."""


class Bearing(Enum):
    """What one finding means under a policy."""

    NONE = auto()
    ESCALATES = auto()
    STOPS = auto()


def bearing(finding: Found | Finding, policy: Policy) -> Bearing:
    if finding.result is Result.PASSED:
        return Bearing.NONE
    if finding.result is Result.ERROR:
        return Bearing.STOPS
    if finding.result is Result.ESCALATED:
        return Bearing.ESCALATES
    counts = finding.blocking
    if finding.engine == "check":
        strict = policy.arbitration is Arbitration.FIRST_FAILURE
        counts = (counts or strict) and finding.rule not in policy.advisory_checks
        counts = counts or finding.rule in policy.required_checks
    if not counts:
        return Bearing.NONE
    doubtful = finding.engine == "check" and not finding.deterministic
    return (
        Bearing.ESCALATES if doubtful and policy.on_failure is OnFailure.ESCALATE else Bearing.STOPS
    )


def acts_at_once(finding: Found, policy: Policy) -> bool:
    """Whether a finding bears on the run as soon as it is made, and not only at the end."""
    return finding.blocking or policy.arbitration is Arbitration.FIRST_FAILURE


def cleared_rules(requests: Iterable[RequestState], flow: str) -> set[str]:
    """The flow's rules whose escalated findings a person has let pass."""
    return {
        state.request.rule
        for state in requests
        if state.request.rule is not None and state.request.account == flow
        if state.answer is not None and state.answer.granted and not state.superseded
    }


def stop_for(finding: Found) -> Stop:
    """What a finding that didn't pass does to a run, where it counts."""
    step = join(finding.flow, finding.targets[0]) if len(finding.targets) == 1 else None
    what = finding.engine if finding.engine in ("guard", "evidence") else "check"
    name = f"{what.capitalize()} {finding.rule!r}"
    blame = step, finding.reason, finding.owner, finding.visibility
    if finding.result is Result.ERROR:
        return Stop(Status.NON_CERTIFIABLE, "check.error", f"{name} gave no verdict", *blame)
    return Stop(Status.REJECTED, "check.failed", f"{name} failed", *blame)


def arbitrate(
    record: Record,
    flow: str,
    plan: Plan | None,
    problems: tuple[str, ...] = (),
    *,
    approvals: Iterable[RequestState] | None = None,
) -> Decision:
    """Decide a flow that has nothing in flight. `problems` are finalization's.

    Only a flow that was stopped can be decided without its plan. A replay is given its source's
    requests as `approvals`.
    """
    if (stop := record.flows[flow].stop) is not None:
        return Decision(stop.status, stop)
    assert plan is not None
    requests = record.requests if approvals is None else approvals
    return decide(record, flow, plan.manifest, plan.manifest.policy, requests, problems)


def decide(
    record: Record,
    flow: str,
    manifest: Manifest,
    policy: Policy,
    requests: Iterable[RequestState],
    problems: tuple[str, ...],
) -> Decision:
    """What is false outranks what is missing, and a person is asked only if neither is."""
    findings = record.findings.get(flow, ())
    cleared = cleared_rules(requests, flow)
    escalations = [
        finding.rule
        for finding in findings
        if bearing(finding, policy) is Bearing.ESCALATES and finding.rule not in cleared
    ]
    stops = [*_failures(record, flow, policy), *_entropy_violations(record, flow, manifest)]
    gaps = _gaps(record, flow, manifest, policy, problems)
    if missed := _missed_quorum(findings, manifest, policy, {*cleared, *escalations}):
        if policy.on_failure is OnFailure.REJECT:
            stops.append(missed)
        elif QUORUM not in cleared:
            escalations.append(QUORUM)
    if stop := stops[0] if stops else next(gaps, None):
        return Decision(stop.status, stop)
    mode = record.started.mode
    if escalations and mode not in ASKING_MODES:
        summary = f"A person would have to decide on {escalations[0]!r}"
        return Decision(
            Status.NON_CERTIFIABLE, Stop(Status.NON_CERTIFIABLE, "check.escalated", summary)
        )
    if escalations:
        return Decision(Status.WAITING, escalations=tuple(escalations))
    return Decision(Status.ACCEPTED if mode is Mode.LIVE or flow else Status.NON_CERTIFIABLE)


def _failures(record: Record, flow: str, policy: Policy) -> Iterator[Stop]:
    for path, findings in record.findings.items():
        for finding in findings:
            # A parent's success doesn't erase a lower layer's failure in a child.
            lower = finding.blocking and finding.owner is not Owner.RUNTIME
            counts = bearing(finding, policy) is Bearing.STOPS if path == flow else lower
            if finding.result is Result.FAILED and counts:
                yield stop_for(finding)


def _entropy_violations(record: Record, flow: str, manifest: Manifest) -> Iterator[Stop]:
    """Overuse that should have halted the flow but came too late: inherited, or after a stop."""
    declared = manifest.determinism
    if (
        declared
        and declared.on_violation is Violation.HALT
        and record.started.mode is not Mode.OBSERVE
    ):
        for code, summary in declared.violations(record.spent[flow], None):
            yield Stop(Status.FAILED, code, summary)


def _missed_quorum(
    findings: Sequence[Found], manifest: Manifest, policy: Policy, in_favour: set[str]
) -> Stop | None:
    if policy.arbitration is not Arbitration.QUORUM:
        return None
    votes = [finding for finding in findings if finding.engine == "check"]
    voters = len(manifest.checks)
    needed = voters // 2 + 1 if policy.quorum is None else policy.quorum
    # A judge's pass can't make up for a failure that is certain.
    certain = any(vote.deterministic and vote.result is Result.FAILED for vote in votes)
    passes = sum(
        (vote.result is Result.PASSED or vote.rule in in_favour)
        and (vote.deterministic or not certain)
        for vote in votes
    )
    # A check without a verdict is a gap, and no vote against.
    silent = voters - sum(vote.result is not Result.ERROR for vote in votes)
    if passes + silent >= needed:
        return None
    summary = f"{passes} of {voters} checks count as passed, and the policy's quorum is {needed}"
    return Stop(Status.REJECTED, "policy.quorum", summary)


def _gaps(
    record: Record, flow: str, manifest: Manifest, policy: Policy, problems: tuple[str, ...]
) -> Iterator[Stop]:
    """What keeps the flow from being certified, though nothing in it was found false."""
    declared = manifest.determinism
    if declared and declared.on_violation is Violation.NON_CERTIFIABLE:
        for code, summary in declared.violations(record.spent[flow], None):
            yield Stop(Status.NON_CERTIFIABLE, code, summary)
    for findings in record.findings.values():
        yield from (stop_for(finding) for finding in findings if finding.result is Result.ERROR)
    if missing := [*problems, *_missing(record, flow, manifest, policy)]:
        summary = f"The record is incomplete: {'; '.join(missing[:5])}"
        yield Stop(Status.NON_CERTIFIABLE, "trace.incomplete", summary)
    if (policy.coverage or policy.checked_steps) and Guarantee.CHECKS not in record.started.drops:
        own = (finding for finding in record.findings.get(flow, ()) if finding.engine == "check")
        checked = {name for finding in own for name in finding.targets}
        if lack := policy.lacks_coverage([spec.id for spec in manifest.steps], checked):
            yield Stop(Status.NON_CERTIFIABLE, "policy.coverage", lack)


def _missing(record: Record, flow: str, manifest: Manifest, policy: Policy) -> Iterator[str]:
    """The outputs and findings that the plan calls for, and the record lacks."""
    findings = record.findings.get(flow, ())
    checked = Guarantee.CHECKS not in record.started.drops
    # What an observation leaves out is warned of, and is no fault of the record.
    steps = () if record.started.mode is Mode.OBSERVE else manifest.steps
    held = held_to_contract(findings)
    for spec in steps:
        step = record.steps.get(join(flow, spec.id))
        if step is None or step.finished is None:
            yield f"step {spec.id!r} has no output"
        elif checked and spec.kind is not StepKind.STEP and spec.id not in held:
            yield f"{spec.kind} step {spec.id!r} was not held to its contract"
    if not checked:
        return
    judged = {(finding.engine, finding.rule) for finding in findings}
    for name in dict.fromkeys((*(spec.name for spec in manifest.checks), *policy.required_checks)):
        if ("check", name) not in judged:
            yield f"check {name!r} has no finding"
    reasons = any(spec.kind is StepKind.REASONING for spec in steps)
    if reasons and (BUILTIN, CONTRADICTION) not in judged:
        yield "its claims were not checked for contradictions"
