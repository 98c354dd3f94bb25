"""`groups.json`: a run's record summed up under eight headings, such as authority and custody.

Export writes the groups, and verification derives them again from the entries to compare.
"""

from collections.abc import Iterable, Mapping

from affidavit.contracts.artifacts.records import artifacts_of, evidence_of
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import Found, RunFinalized
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.jsontext import Json, dumps, loads
from affidavit.contracts.vocabulary import CallStatus, Mode
from affidavit.packets.bundle import RunBundle
from affidavit.packets.layout import Holding


def groups_of(bundle: RunBundle, head: str, holdings: Mapping[Ref, Holding]) -> dict[str, Json]:
    run = bundle.run
    # The plan as it was stored, so that a later version's defaults don't change a group.
    plan = _stored(bundle, run.started.flow.plan) or {}
    groups = {
        "identities": _identities(run, plan.get("manifest")),
        "plan": _plan(run, plan),
        "authority": _authority(run, plan.get("manifest", {})),
        "products": _products(run),
        "execution": _execution(bundle),
        "verification": _verification(bundle),
        "custody": _custody(bundle, head, holdings),
        "closure": _closure(bundle, plan.get("manifest", {})),
    }
    plain: dict[str, Json] = loads(dumps(groups))
    return plain


def _stored(bundle: RunBundle, ref: Ref | None) -> Json:
    return loads(bundle.payloads[ref]) if ref and ref in bundle.payloads else None


def _one(value: object) -> Json:
    return None if value is None else unstructure(value)


def _each(values: Iterable[object]) -> list[Json]:
    return list(map(unstructure, values))


def _identities(run: Record, manifest: Json) -> Json:
    admission = run.started.flow
    return {
        "tenant": run.tenant,
        "run_id": run.run_id,
        "parent": run.started.parent,
        "flow": admission.name,
        "fingerprint": admission.fingerprint,
        "policy": admission.policy,
        "inputs_digest": admission.inputs_digest,
        "datasets": manifest and manifest.get("datasets", []),
    }


def _plan(run: Record, plan: Json) -> Json:
    return {"ref": run.started.flow.plan, "plan": plan or None}


def _authority(run: Record, manifest: Json) -> Json:
    return {
        "started": unstructure(run.started),
        "budgets": {path: unstructure(budget) for path, budget in run.budgets.items() if budget},
        "policy": manifest.get("policy"),
        "determinism": manifest.get("determinism"),
        "tools": {step["id"]: step.get("tools", []) for step in manifest.get("steps", ())},
        "judges": {c["name"]: c["tools"] for c in manifest.get("checks", ()) if c.get("tools")},
        "draws": _each(draw for draws in run.draws.values() for draw in draws),
        "requests": [
            {"request": unstructure(state.request), "answer": _one(state.answer)}
            for state in run.requests
        ],
    }


def _products(run: Record) -> Json:
    return {
        "artifacts": [
            {
                "id": artifact.id,
                "scope": artifact.scope,
                "schema": artifact.schema,
                "schema_version": artifact.schema_version,
                "producer_role": artifact.producer_role,
                "ref": artifact.content_hash,
                "visibility": artifact.visibility,
                "sources": artifact.source_artifact_ids,
            }
            for artifact in artifacts_of(run)
        ],
        "evidence": _each(event for _, event in evidence_of(run)),
        "step_errors": {path: step.error for path, step in run.steps.items() if step.error},
        "stops": {path: unstructure(flow.stop) for path, flow in run.flows.items() if flow.stop},
    }


def _execution(bundle: RunBundle) -> Json:
    run, last = bundle.run, bundle.chains[0].entries[-1]
    unanswered = (CallStatus.SENT, CallStatus.UNKNOWN)
    calls = sorted(run.calls.values(), key=lambda state: state.opened)
    finished = sorted((s for s in run.steps.values() if s.finished), key=lambda step: step.closed)
    return {
        "events": last.seq,
        "last_hash": last.hash,
        "calls": _each(calls),
        "unknown_outcomes": [state.call.id for state in calls if state.status in unanswered],
        "checkpoints": [
            {"seq": step.closed, "step": step.started.step, "output": step.output}
            for step in finished
        ],
    }


def _findings(events: Iterable[tuple[object, int]]) -> list[Json]:
    return _each(event for event, _ in events if isinstance(event, Found))


def _verification(bundle: RunBundle) -> Json:
    return {
        "findings": _findings(bundle.chains[0].events),
        "decision": _one(bundle.run.sealed),
        "judgments": [_judgment(bundle, record) for record in bundle.linked(Mode.JUDGMENT)],
    }


def _custody(bundle: RunBundle, head: str, holdings: Mapping[Ref, Holding]) -> Json:
    return {
        "store": head.partition(":")[0],
        "head": head,
        "included": {ref: len(data) for ref, data in sorted(bundle.payloads.items())},
        "withheld": sorted(ref for ref, held in holdings.items() if held == "withheld"),
        "erased": sorted(ref for ref, held in holdings.items() if held == "erased"),
    }


def _closure(bundle: RunBundle, manifest: Json) -> Json:
    run = bundle.run
    ends = [event for event, _ in bundle.chains[0].events if isinstance(event, RunFinalized)]
    return {
        "status": run.status,
        "sealed": run.sealed is not None,
        "finalization": unstructure(ends[-1]) if ends else None,
        "warnings": _each(run.warnings),
        "envelope": manifest.get("envelope"),
        "replays": [_replay(bundle, record) for record in bundle.linked(Mode.REPLAY)],
    }


def _judgment(bundle: RunBundle, record: Record) -> Json:
    judged = record.judged
    return {
        "run_id": record.run_id,
        "decision": _one(judged),
        "policy": _stored(bundle, judged.policy if judged else None),
    }


def _replay(bundle: RunBundle, record: Record) -> Json:
    return {
        "run_id": record.run_id,
        "fingerprint": record.started.flow.fingerprint,
        "decision": _one(record.sealed),
        "report": _stored(bundle, record.sealed.report if record.sealed else None),
    }
