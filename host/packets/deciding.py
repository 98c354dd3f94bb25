"""Whether a recorded status follows from the findings before it."""

from collections.abc import Iterator

from affidavit.contracts.judging.arbitration import arbitrate, decide
from affidavit.contracts.names import ROOT
from affidavit.contracts.plans.identity import plan_fingerprint, policy_fingerprint
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.causality import Causality
from affidavit.contracts.record.entries import fold_run
from affidavit.contracts.record.events import RunSealed
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.annotations.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Mode, Result, Status
from affidavit.packets.dossier import Chain, Dossier


def decision_problems(dossier: Dossier) -> Iterator[str]:
    run = dossier.run
    plan = dossier.plan(run.started.flow.plan)
    if plan is not None:
        yield from _plan_problems(run, plan)
        for judgment in dossier.linked(Mode.JUDGMENT):
            yield from _judgment_problems(dossier, judgment, plan)
    if run.sealed is None:
        return
    if run.sealed.policy != run.started.flow.policy:
        yield "the run was decided under a policy other than the one it was admitted with"
    before, unfinished = _before_seal(dossier.chains[0])
    stop = before.flows[ROOT].stop
    if stop is not None and stop.code == "check.failed" and not _has_failure(before):
        yield "the run was stopped by a failed check, and no finding says that one failed"
    if plan is not None or stop is not None:
        follows = arbitrate(before, ROOT, plan, unfinished).status
        if follows is not run.sealed.status:
            yield f"the run is recorded as {run.sealed.status}, and its findings make it {follows}"


def _plan_problems(run: Record, plan: Plan) -> Iterator[str]:
    admission = run.started.flow
    if policy_fingerprint(plan.manifest.policy) != admission.policy:
        yield "the plan's policy does not have the fingerprint that the run was admitted with"
    if plan_fingerprint(plan.manifest) != admission.fingerprint:
        yield "the plan does not have the fingerprint that the run was admitted with"


def _judgment_problems(dossier: Dossier, judgment: Record, plan: Plan) -> Iterator[str]:
    """A judgment that refuses may have grounds that no packet holds, such as a lost payload."""
    run, judged = dossier.run, judgment.judged
    if judged is None or judged.status is not Status.ACCEPTED:
        return
    if judged.policy in dossier.payloads:
        policy = structure(loads(dossier.payloads[judged.policy]), Policy)
        follows = decide(run, ROOT, plan.manifest, policy, run.requests, run.problems).status
        if follows is not Status.ACCEPTED:
            yield f"judgment {judgment.run_id} accepts the run, and its policy makes it {follows}"


def _before_seal(chain: Chain) -> tuple[Record, tuple[str, ...]]:
    """The record that arbitration saw, and what had begun in it and never ended."""
    end = next(n for n, (event, _) in enumerate(chain.events) if isinstance(event, RunSealed))
    fold = fold_run(chain.record.tenant, chain.record.run_id, chain.events[:end])
    causality = Causality()
    for event, _ in chain.events[:end]:
        causality.note(event)
    return fold.freeze(), chain.record.problems or causality.problems()


def _has_failure(record: Record) -> bool:
    return any(f.result is not Result.PASSED for found in record.findings.values() for f in found)
