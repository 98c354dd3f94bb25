"""Judging a stored run again under another policy."""

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.redaction import public_name
from affidavit.actors.system import System
from affidavit.contracts.names import ROOT
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.plans.plan import Plan, policy_fingerprint
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import is_tool_call
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Judgment
from affidavit.contracts.summaries.runs import failure_of
from affidavit.contracts.summaries.traces import refs_of_trace
from affidavit.contracts.values.converter import structure, unstructure
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.verdicts.arbitration import Decision, decide
from affidavit.contracts.vocabulary import LINKED_MODES, Mode, Status
from affidavit.runtime.launcher import new_run_id
from affidavit.runtime.reader import Reader

_FROM_FINDINGS = ("check.", "policy.", "trace.")
"""Prefixes of the stop codes that another policy could overturn."""


async def rejudge(
    system: System, reader: Reader, run_id: str, policy: Policy, by: str | None
) -> Judgment:
    if not isinstance(policy, Policy):
        raise Refusal("option.invalid", f"Give an af.Policy, not {policy!r:.80}.")
    if (modes := system.settings.grant.modes) is not None and Mode.JUDGMENT not in modes:
        raise Refusal("grant.mode", "This runtime's grant doesn't cover mode 'judgment'.")
    source = await reader.record(run_id := reader.checked_id(run_id))
    if not source.status.sealed or source.started.mode in LINKED_MODES:
        raise Refusal("run.conflict", f"Only a sealed run can be judged, and {run_id} isn't one.")
    decision = await _decision(reader, source, policy)
    fingerprint = policy_fingerprint(policy)
    stored = system.redactor().pack(dumps(unstructure(policy)))
    who = None if by is None else public_name(system.redactor(), "the name of who judges", by)
    flow = evolve(source.started.flow, inputs=(), policy=fingerprint)
    events = (
        e.Judged(decision.status, stored.ref, decision.stop, who),
        e.RunFinalized(),
        e.RunSealed(Status.NON_CERTIFIABLE, fingerprint),
    )
    started = e.RunStarted(
        flow, Mode.JUDGMENT, source.started.seed, parent=run_id, labels=source.started.labels
    )
    record = await system.drive(
        m.AppendRecord(reader.tenant, new_run_id(system), started, events, (stored,), Reply()),
    )
    stop = decision.stop
    payloads = await reader.payloads([stop.detail] if stop and stop.detail else [])
    return Judgment(
        id=record.run_id,
        run_id=run_id,
        policy=fingerprint,
        recorded_status=source.status,
        status=decision.status,
        failure=failure_of(stop, payloads) if stop else None,
        escalations=decision.escalations,
    )


async def _decision(reader: Reader, source: Record, policy: Policy) -> Decision:
    lost, erased = await reader.lost_and_erased(refs_of_trace(source))
    stop = source.flows[ROOT].stop
    used = {s.call.effect for s in source.calls.values() if s.tries and is_tool_call(s.call)}
    if lost or erased:
        stop = e.Stop(Status.NON_CERTIFIABLE, "payload.missing", "Some payloads are lost or erased")
    elif forbidden := used.difference(policy.effects):
        summary = f"The run made a {min(forbidden)} call, which the policy doesn't allow"
        stop = e.Stop(Status.REJECTED, "policy.effect", summary)
    elif stop is None or stop.code.startswith(_FROM_FINDINGS):
        ref = source.started.flow.plan
        manifest = structure(loads((await reader.payloads([ref]))[ref]), Plan).manifest
        return decide(source, ROOT, manifest, policy, source.requests, source.problems)
    return Decision(stop.status, stop)
