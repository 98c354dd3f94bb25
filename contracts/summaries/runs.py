"""A run's record as the `Run` that a host gets: its status, reason, outputs and findings."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple

from affidavit.contracts.budgets import Cost
from affidavit.contracts.lazy_fields import lazily
from affidavit.contracts.limits import moment
from affidavit.contracts.names import (
    CHILD_MARK,
    JUDGE_SEGMENT,
    ROOT,
    join,
    last_segment,
    lineage,
    parent,
)
from affidavit.contracts.payloads import Ref, read_detail, shown
from affidavit.contracts.phrases import listed, short_hash
from affidavit.contracts.plans.determinism import Entropy, entropy_of
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import Found, Stop
from affidavit.contracts.record.ledger import Amounts, spent_of
from affidavit.contracts.record.state import FlowState, Record
from affidavit.contracts.record.undos import undoes_all
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Coverage, Failure, Finding, Run, Spent
from affidavit.contracts.summaries.requests import refs_of_requests, request_of, waited_for
from affidavit.contracts.summaries.warnings import warnings_of
from affidavit.contracts.values.codec import decode, decode_plain
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.verdicts.builtin_checks import (
    BUILTIN,
    ENTROPY,
    PAYLOAD_HASH,
    PROVENANCE,
    SCHEMA,
)
from affidavit.contracts.vocabulary import (
    CallStatus,
    Category,
    Effect,
    Mode,
    Result,
    Status,
    Visibility,
)

_UNSETTLED = (CallStatus.SENT, CallStatus.UNKNOWN)


_FREE = Cost(tokens=0, usd="0")


def child_id(run_id: str, flow: str) -> str:
    """A child flow lives in its parent's record, and its id says so."""
    return f"{run_id}{CHILD_MARK}{sha256(flow.encode()).hexdigest()[:12]}"


def refs_of_run(record: Record, flow: str = ROOT) -> set[Ref]:
    stop = stop_of(record, flow)
    refs = {step.output for path, step in record.steps.items() if parent(path) == flow}
    refs |= {found.reason for found in record.findings.get(flow, ())}
    refs |= {warning.detail for warning in record.warnings}
    refs |= refs_of_requests(record)
    refs.add(stop.detail if stop else None)
    return {ref for ref in refs if ref}


def run_of(
    record: Record,
    payloads: Mapping[Ref, bytes],
    *,
    flow: str = ROOT,
    types: Mapping[str, Any] | None = None,
    live: bool = False,
    to_parent: bool = False,
) -> Run:
    """With `types`, outputs are rebuilt as typed values. `live` says that a runtime has the run.

    A child's outputs are withheld from operators, but not `to_parent`, the step that ran it.
    """
    state = record.flows[flow]
    status = status_of(record, flow, live=live)
    if status is Status.ACCEPTED and record.started.mode is not Mode.LIVE and not to_parent:
        status = Status.NON_CERTIFIABLE
    outputs = _outputs(record, payloads, flow, types or {}, to_parent=to_parent)
    found = record.findings.get(flow, ())
    stop = stop_of(record, flow)
    failure = failure_of(stop, payloads) if stop else None
    waiting_on = tuple(request_of(record, request, payloads) for request in record.pending)
    # A child's Run goes to its parent's code, which must see the same id in a replay.
    replayed = record.started.parent if record.started.mode.reruns else None
    owner = replayed or record.run_id
    detailed = ((each, _detailed_finding(record, each, payloads)) for each in found)
    rest = _RestOfRun(
        state,
        tuple(outputs),
        found,
        {each: finding for each, finding in detailed if finding is not None},
        record.spent[flow],
        any(warning.code.startswith("entropy.") for warning in record.warnings),
    )
    failed = [rest.finding(each) for each in found if each.result is Result.FAILED]
    return lazily(
        Run,
        rest,
        id=child_id(owner, flow) if flow else record.run_id,
        flow=state.admission.name,
        tenant=record.tenant,
        mode=Mode.LIVE if flow and replayed else record.started.mode,
        status=status,
        reason=("UNSAFE. " if record.started.mode is Mode.UNSAFE else "")
        + _reason(record, payloads, status, failure, found),
        outputs=outputs,
        warnings=tuple(warnings_of(record, flow, failed, payloads)),
        failure=failure,
        budget=record.budgets[flow],
        waiting_on=waiting_on,
        due_at=None if record.due_us is None else moment(record.due_us),
        fingerprint=state.admission.fingerprint,
        parent=owner if flow else record.started.parent,
        session=record.started.session,
        labels=dict(record.started.labels),
        verdict=record.sealed.verdict if record.sealed and not flow else None,
    )


class _RestOfRun(NamedTuple):
    """Works out the fields of a `Run` that wait until they are read.

    Those that need a payload or the whole record don't wait. Decoding may be slow, run users' code
    or refuse, and a `Run` that is kept must not keep its record, or bytes that it withholds.
    """

    state: FlowState
    outputs: tuple[str, ...]
    found: tuple[Found, ...]
    detailed: Mapping[Found, Finding]
    amounts: Amounts
    degraded: bool

    def finding(self, found: Found) -> Finding:
        return self.detailed[found] if found in self.detailed else _bare_finding(found)

    def findings(self) -> tuple[Finding, ...]:
        return tuple(map(self.finding, self.found))

    def coverage(self) -> Coverage:
        checked = {name for each in self.found if each.engine == "check" for name in each.targets}
        return Coverage(
            checked=tuple(name for name in self.outputs if name in checked),
            unchecked=tuple(name for name in self.outputs if name not in checked),
        )

    def spent(self) -> Spent:
        return spent_of(self.amounts)

    def entropy(self) -> Entropy:
        return entropy_of(self.amounts, degraded=self.degraded)

    def started_at(self) -> datetime:
        return moment(self.state.started_us)

    def ended_at(self) -> datetime | None:
        return None if self.state.ended_us is None else moment(self.state.ended_us)


def _outputs(
    record: Record,
    payloads: Mapping[Ref, bytes],
    flow: str,
    types: Mapping[str, Any],
    *,
    to_parent: bool,
) -> dict[str, Any]:
    outputs = {}
    for path, step in record.steps.items():
        if step.output and parent(path) == flow and step.started.gives_output:
            visibility = Visibility.OPERATOR if to_parent else step.started.visibility
            name, tree = last_segment(path), loads(shown(payloads, step.output, visibility))
            outputs[name] = decode(tree, types[name]) if name in types else decode_plain(tree)
    return outputs


def untrusted_run(first: Entry, why: Refusal) -> Run:
    """A run in a listing whose record can't be read. It claims nothing that the record did."""
    return Run(
        id=first.run_id,
        flow="",
        tenant=first.tenant,
        mode=Mode.LIVE,
        status=Status.NON_CERTIFIABLE,
        reason=why.message,
        outputs={},
        findings=(),
        coverage=Coverage(),
        warnings=(),
        failure=Failure(code=why.code, owner=why.owner, message=why.message),
        spent=Spent(),
        entropy=Entropy(),
        budget=None,
        waiting_on=(),
        fingerprint="",
        parent=None,
        session=None,
        started_at=moment(min(max(first.at_us, 0), 2**57)),
        ended_at=None,
    )


def status_of(record: Record, flow: str, *, live: bool) -> Status:
    status = record.flows[flow].status or record.status
    return Status.INTERRUPTED if status is Status.RUNNING and not live else status


def stop_of(record: Record, flow: str) -> Stop | None:
    if record.flows[flow].status is not None:
        return record.flows[flow].stop
    stops = (record.flows[path].stop for path in lineage(flow) if path in record.flows)
    return next(filter(None, stops), record.divergence)


def failure_of(stop: Stop, payloads: Mapping[Ref, bytes]) -> Failure:
    detail = read_detail(payloads, stop.detail, stop.visibility)
    return Failure(
        code=stop.code,
        owner=stop.owner,
        message=f"{stop.summary}: {detail}" if detail else stop.summary,
        step=stop.step,
        traceback=read_detail(payloads, stop.detail, stop.visibility, "traceback"),
        quota=stop.quota,
    )


def _classification(found: Found) -> Category:
    if found.engine == "guard" or found.rule == ENTROPY:
        return Category.AUTHORITY
    structural = found.engine == BUILTIN and found.rule in (SCHEMA, PROVENANCE, PAYLOAD_HASH)
    return Category.STRUCTURAL if structural or found.result is Result.ERROR else Category.SEMANTIC


def finding_of(record: Record, found: Found, payloads: Mapping[Ref, bytes]) -> Finding:
    detailed = _detailed_finding(record, found, payloads)
    return _bare_finding(found) if detailed is None else detailed


def _detailed_finding(
    record: Record, found: Found, payloads: Mapping[Ref, bytes]
) -> Finding | None:
    """None unless it has a reason, a cost or calls."""
    is_check = found.engine == "check"
    judged = record.spent.get(join(found.flow, JUDGE_SEGMENT + found.rule)) if is_check else None
    if found.reason is None and not (judged or found.calls):
        return None
    spent = spent_of(judged) if judged else None
    cost = Cost(tokens=spent.tokens, usd=spent.usd) if spent else _FREE
    return _finding_with(found, read_detail(payloads, found.reason, found.visibility), cost)


@lru_cache(maxsize=256)
def _bare_finding(found: Found) -> Finding:
    """Most findings are the same in every run of a flow, and say nothing that is in a payload."""
    return _finding_with(found, None, _FREE)


def _finding_with(found: Found, reason: str | None, cost: Cost) -> Finding:
    return Finding(
        found.result is Result.PASSED,
        reason,
        calls=found.calls,
        rule=found.rule,
        targets=found.targets,
        result=found.result,
        blocking=found.blocking,
        deterministic=found.deterministic,
        engine=found.engine,
        owner=found.owner,
        escalate=found.result is Result.ESCALATED,
        classification=_classification(found),
        cost=cost,
    )


def _reason(
    record: Record,
    payloads: Mapping[Ref, bytes],
    status: Status,
    failure: Failure | None,
    findings: tuple[Found, ...],
) -> str:
    if status is Status.WAITING and record.pending:
        needs = dict.fromkeys(waited_for(record, request, payloads) for request in record.pending)
        return f"It waits for {', and for '.join(needs)}."
    if failure is not None:
        is_paused = status in (Status.WAITING, Status.INTERRUPTED)
        owes = is_paused and record.undos.standing and undoes_all(record.flows[ROOT].stop)
        more = " It has writes to undo, and does so when it is resumed." if owes else ""
        root = record.flows.get(ROOT)
        by = root.stopped_by if root and failure.code == "run.cancelled" else None
        who = "" if by is None else f" by {by!r}"
        return f"{failure.message.removesuffix('.')}{who}.{more}"
    if record.sealed and record.sealed.verdict and status is not Status.ACCEPTED:
        return f"It is a replay, whose verdict was {record.sealed.verdict}."
    if record.judged is not None:
        return f"It is a judgment, by which run {record.started.parent} is {record.judged.status}."
    if status is Status.ACCEPTED:
        return why_accepted(findings)
    if status in (Status.WAITING, Status.INTERRUPTED):
        return _why_paused(record, status)
    if status is Status.RUNNING:
        return "It is running."
    return f"Its mode is {record.started.mode}, and only a live run can be accepted."


def _why_paused(record: Record, status: Status) -> str:
    """For a run that waits for nothing but a host."""
    upgrades = [short_hash(event.admission.fingerprint) for event in record.upgrades.events]
    refusals = [
        warning.summary
        for warning in record.warnings
        if warning.code == "plan.changed" and not any(to in warning.summary for to in upgrades)
    ]
    if status is Status.WAITING and not refusals:
        return "It has its answers, and goes on when it is resumed."
    cut = sorted(
        {
            state.call.tool
            for state in record.calls.values()
            if state.call.effect is Effect.WRITE and state.status in _UNSETTLED
        }
    )
    during = f" during a write to {listed(cut, most=3)}, which may have happened" if cut else ""
    so_far = f"Its runtime closed or died{during}"
    so_far = "It has its answers" if status is Status.WAITING else so_far
    return f"{so_far}. {refusals[-1] if refusals else 'It goes on when it is resumed.'}"


def why_accepted(findings: Sequence[Found]) -> str:
    passed = sum(found.result is Result.PASSED for found in findings)
    return f"Every step finished, and {passed} of {len(findings)} checks passed."
