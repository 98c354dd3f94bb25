"""Whether a packet's index, groups and statuses follow from its members and events."""

from collections.abc import Iterator, Mapping
from hashlib import sha256

from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import ref_of
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.plans.plan import Plan, plan_fingerprint, policy_fingerprint
from affidavit.contracts.record.causality import Causality
from affidavit.contracts.record.chain import fold_run
from affidavit.contracts.record.events import RunSealed
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import Json, loads
from affidavit.contracts.verdicts.arbitration import arbitrate, decide
from affidavit.contracts.vocabulary import Mode, Result, Status
from affidavit.packets.bundle import PACKED_MODES, Chain, RunBundle, refs_of, visible_refs
from affidavit.packets.container import ATTESTATION, ENTRIES, GROUPS, INDEX
from affidavit.packets.groups import groups_of
from affidavit.packets.layout import Index, member_of
from affidavit.storage.audits import ANCHOR


def member_problems(index: Index, members: Mapping[str, bytes]) -> Iterator[str]:
    for name in (ENTRIES, GROUPS):
        if name in members and sha256(members[name]).hexdigest() != index.files.get(name):
            yield f"{name} does not have the hash that {INDEX} gives it"
    payloads = {member_of(ref): ref for ref, held in index.payloads.items() if held == "included"}
    for name, data in members.items():
        if name in payloads and ref_of(data) != payloads[name]:
            yield f"payload {payloads[name]} was changed"
        elif name not in payloads and name not in (INDEX, ATTESTATION, ENTRIES, GROUPS):
            yield f"{name!r:.200} does not belong in the packet"


def scope_problems(index: Index, bundle: RunBundle) -> Iterator[str]:
    run, *linked = records = [chain.record for chain in bundle.chains]
    if (run.tenant, run.run_id) != (index.tenant, index.run_id) or run.started.mode in PACKED_MODES:
        yield f"the entries do not begin with the run that {INDEX} names"
    if len({record.run_id for record in records}) != len(records):
        yield "a record is there twice"
    for record in linked:
        belongs = (record.tenant, record.started.parent) == (run.tenant, run.run_id)
        if not belongs or record.started.mode not in PACKED_MODES:
            yield f"record {record.run_id} is not a replay or a judgment of the run"
    if not ANCHOR.fullmatch(index.head):
        yield f"{index.head!r:.160} is not the head of a store"


def holding_problems(index: Index, bundle: RunBundle) -> Iterator[str]:
    refs = set(refs_of(bundle.chains))
    for ref in sorted(refs - index.payloads.keys()):
        yield f"payload {ref} is not accounted for"
    for ref in sorted(index.payloads.keys() - refs):
        yield f"no entry refers to payload {ref!r:.80}"
    if withheld := {ref for ref, held in index.payloads.items() if held == "withheld"}:
        for ref in sorted(withheld & set().union(*map(visible_refs, bundle.chains))):
            yield f"payload {ref} is withheld, though an operator may see it"


def group_problems(index: Index, bundle: RunBundle, given: Json) -> Iterator[str]:
    derived = groups_of(bundle, index.head, index.payloads)
    if not isinstance(given, dict) or given.keys() != derived.keys():
        yield f"{GROUPS} does not have the eight groups"
        return
    for name, group in derived.items():
        if place := _first_difference(group, given[name], name):
            yield f"group {name!r} is not what the entries and payloads give, at {place}"


def _first_difference(derived: Json, given: Json, place: str) -> str | None:
    """Unlike `==`, it tells `true` from `1`."""
    if type(derived) is not type(given):
        return place
    if isinstance(derived, dict) and derived.keys() == given.keys():
        parts = [(part, given[key], f"{place}.{key}") for key, part in derived.items()]
    elif isinstance(derived, list) and len(derived) == len(given):
        parts = [(part, given[n], f"{place}[{n}]") for n, part in enumerate(derived)]
    else:
        return None if derived == given else place
    return next(filter(None, (_first_difference(*part) for part in parts)), None)


def decision_problems(bundle: RunBundle) -> Iterator[str]:
    run = bundle.run
    plan = bundle.plan(run.started.flow.plan)
    if plan is not None:
        yield from _plan_problems(run, plan)
        for judgment in bundle.linked(Mode.JUDGMENT):
            yield from _judgment_problems(bundle, judgment, plan)
    if run.sealed is None:
        return
    if run.sealed.policy != run.started.flow.policy:
        yield "the run was decided under a policy other than the one it was admitted with"
    before, unfinished = _before_seal(bundle.chains[0])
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


def _judgment_problems(bundle: RunBundle, judgment: Record, plan: Plan) -> Iterator[str]:
    """A judgment that refuses may have grounds that no packet holds, such as a lost payload."""
    run, judged = bundle.run, judgment.judged
    if judged is None or judged.status is not Status.ACCEPTED:
        return
    if judged.policy in bundle.payloads:
        policy = structure(loads(bundle.payloads[judged.policy]), Policy)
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
