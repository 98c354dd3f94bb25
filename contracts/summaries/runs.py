"""A run's record as the `Run` that a host gets: its outputs, reason, requests and warnings."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple

from affidavit.contracts.answers.edits import editable_of
from affidavit.contracts.answers.expectations import Expected, expected_of, refs_of_expected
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
    step_name,
    within,
)
from affidavit.contracts.payloads import Ref, read_detail, shown
from affidavit.contracts.phrases import listed, short_hash
from affidavit.contracts.plans.determinism import Entropy, entropy_of
from affidavit.contracts.quotas.rules import explained, figures_of
from affidavit.contracts.record.arguments import shown_arguments
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import Found, RequestOpened, Stop
from affidavit.contracts.record.ledger import Amounts, spent_of
from affidavit.contracts.record.state import FlowState, Record
from affidavit.contracts.record.undos import undoes_all
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Coverage, Failure, Finding, Request, Run, Spent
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
    Cut,
    Effect,
    Mode,
    RequestKind,
    Result,
    Status,
    Visibility,
)

_NEEDS = {
    RequestKind.APPROVAL: "approval of a call to {tool}",
    RequestKind.QUESTION: "an answer to a question",
    RequestKind.UNKNOWN_OUTCOME: "someone to say whether a call to {tool} happened",
    RequestKind.ESCALATION: "a person's decision on a finding",
    RequestKind.BUDGET: "a higher budget",
    RequestKind.UNDO: "someone to say whether to send the undo {tool}",
    RequestKind.SIGNAL: "a signal",
    RequestKind.QUOTA: "room in a quota",
    RequestKind.TIMER: "a time",
    RequestKind.ONCE: "the outcome of the first write with its key",
    RequestKind.REPEAT: (
        "someone to say whether to send a second call to {tool}, which may be a retry of one "
        "that has happened"
    ),
}
_CAUSES = {
    Cut.CRASH: "its process died during the call",
    Cut.ERROR: "it ended in an error that doesn't prove that nothing happened",
    Cut.TIMEOUT: "it timed out",
    Cut.STOPPED: "a cancel, a deadline or the closing of its runtime cut it",
    Cut.ABANDONED: "the step's own code cancelled it, as a timeout or a task group does",
    Cut.RESTORED: "this store is a backup, and the original may have sent it since",
    Cut.UNREPORTED: "no result was reported",
}
_LONGEST_ERROR = 300
_UNSETTLED = (CallStatus.SENT, CallStatus.UNKNOWN)


_FREE = Cost(tokens=0, usd="0")


def child_id(run_id: str, flow: str) -> str:
    """A child flow lives in its parent's record, and its id says so."""
    return f"{run_id}{CHILD_MARK}{sha256(flow.encode()).hexdigest()[:12]}"


def refs_of_run(record: Record, flow: str = ROOT) -> set[Ref]:
    stop = stop_of(record, flow)
    refs = {step.output for path, step in record.steps.items() if parent(path) == flow}
    refs |= {found.reason for found in record.findings.get(flow, ())}
    for call in (request.call for request in record.pending if request.call):
        asked = record.calls.get(call.id)
        refs |= {call.arguments, call.bound, asked.error if asked else None}
        refs |= {asked.edited if asked else None, *refs_of_expected(call)}
    refs |= {ref for request in record.pending for ref in (request.objection, request.editable)}
    refs |= {warning.detail for warning in record.warnings}
    refs |= {
        f.reason
        for r in record.pending
        if r.rule
        for f in record.findings.get(r.account or ROOT, ())
    }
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
    waiting_on = tuple(_request(record, request, payloads) for request in record.pending)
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
        warnings=tuple(_warnings(record, flow, failed, payloads)),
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


def _request(record: Record, request: RequestOpened, payloads: Mapping[Ref, bytes]) -> Request:
    call, kind = request.call, request.request_kind
    if request.signal is not None:
        arguments: Mapping[str, Any] = {"name": request.signal}
    elif request.shortage is not None:
        arguments = figures_of(request.shortage)
    elif call is not None:
        # A question is put to the operator, whatever else its step keeps from them.
        visibility = record.steps[call.step].started.visibility
        visibility = Visibility.OPERATOR if kind is RequestKind.QUESTION else visibility
        edited = record.calls[call.id].edited if call.id in record.calls else None
        arguments = shown_arguments(call, payloads, visibility, edited)
    elif request.rule is not None:
        found = (
            f for f in record.findings.get(request.account or ROOT, ()) if f.rule == request.rule
        )
        reasons = (read_detail(payloads, finding.reason, finding.visibility) for finding in found)
        arguments = {"rule": request.rule, "reason": next(reasons, None)}
    else:
        account, dimension = request.account or ROOT, request.dimension or ""
        arguments = {
            "dimension": dimension,
            "limit": getattr(record.budgets[account], dimension),
            "spent": getattr(spent_of(record.spent[account]), dimension),
        }
    tool = call.tool if call and call.effect is not Effect.WAIT else None
    takes_a_value = kind in (RequestKind.QUESTION, RequestKind.UNKNOWN_OUTCOME)
    expected = expected_of(call, payloads) if call and takes_a_value else Expected()
    return Request(
        id=request.id,
        kind=kind,
        step=request.step,
        tool=tool,
        arguments=arguments,
        type=expected.name,
        hint=expected.hint,
        options=expected.options,
        objection=_objection(record, request, payloads),
        editable=editable_of(request, payloads),
        run_id=record.run_id,
        flow=record.started.flow.name,
        mode=record.started.mode,
        session=record.started.session,
        labels=dict(record.started.labels),
        created_at=moment(record.opened_us[request.id]),
        expires_at=None if request.expires_us is None else moment(request.expires_us),
    )


def _objection(record: Record, request: RequestOpened, payloads: Mapping[Ref, bytes]) -> str | None:
    if request.call and request.repeats and request.why is None:
        first = record.calls[request.repeats].call
        if first.path != request.call.path:
            other = ", with other arguments" * (first.digest != request.call.digest)
            return f"step {step_name(first.step)!r} made such a write before an upgrade{other}"
    if request.call is None or request.why is None:
        return request.why
    visibility = record.steps[request.call.step].started.visibility
    said = read_detail(payloads, request.objection, visibility)
    return f"{request.why}: {said}" if said else request.why


def _reason(
    record: Record,
    payloads: Mapping[Ref, bytes],
    status: Status,
    failure: Failure | None,
    findings: tuple[Found, ...],
) -> str:
    if status is Status.WAITING and record.pending:
        needs = dict.fromkeys(_waited_for(request, record, payloads) for request in record.pending)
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


def _waited_for(request: RequestOpened, record: Record, payloads: Mapping[Ref, bytes]) -> str:
    call, why = request.call, _objection(record, request, payloads) or request.signal
    if call and request.shortage:
        why = explained(request.shortage, call.tool)
    if request.request_kind is RequestKind.TIMER:
        why = f"{moment(request.expires_us or 0):%Y-%m-%d %H:%M:%S} UTC"
    state = record.calls.get(call.id) if call else None
    if state and state.cut and request.request_kind is RequestKind.UNKNOWN_OUTCOME:
        visibility = record.steps[state.call.step].started.visibility
        error = read_detail(payloads, state.error, visibility)
        why = _CAUSES[state.cut] + (f": {error[:_LONGEST_ERROR]}" if error else "")
    need = _NEEDS[request.request_kind].format(tool=call.tool if call else None)
    return f"{need} ({why})" if why else need


def _warnings(
    record: Record, flow: str, failed: Sequence[Finding], payloads: Mapping[Ref, bytes]
) -> Iterator[str]:
    for warning in record.warnings:
        if flow == ROOT or warning.code.startswith("mode."):
            said = read_detail(payloads, warning.detail, Visibility.OPERATOR)
            yield f"{warning.summary} {said}" if said else warning.summary
    yield from _finding_warnings(record, flow, failed)
    yield from _step_warnings(record, flow)
    yield from _call_warnings(record)


def _finding_warnings(record: Record, flow: str, failed: Sequence[Finding]) -> Iterator[str]:
    for asked in record.requests:
        request, answer = asked.request, asked.answer
        if request.rule and answer and answer.granted and within(request.account or ROOT, flow):
            yield f"{answer.by!r} let {request.rule!r} pass when it was escalated."
    accepted = record.flows[flow].status is Status.ACCEPTED
    for found in failed:
        if accepted or not found.blocking:
            said = f": {found.reason}" if found.reason else "."
            yield f"{found.engine.capitalize()} {found.rule!r} failed{said}"


def _step_warnings(record: Record, flow: str) -> Iterator[str]:
    for path, child in record.flows.items():
        if child.stop and path != flow and within(path, flow):
            yield f"Child flow {child.admission.name!r} stopped: {child.stop.summary}."
    for path, step in record.steps.items():
        if step.output and step.error and parent(path) == flow:
            failed = step.started.attempt - 1
            yield f"Step {last_segment(path)!r} finished after {failed} failed attempt(s)."


def _call_warnings(record: Record) -> Iterator[str]:
    estimated, unrecorded = set(), set[tuple[str, str]]()
    for state in record.calls.values():
        call = state.call
        unrecorded.update((call.step, name) for name in call.unrecorded_tools)
        if state.estimated:
            estimated.add(call.tool)
        if state.status is CallStatus.DENIED:
            yield f"{state.by!r} denied a call to {call.tool} in step {step_name(call.step)!r}."
    for step, name in sorted(unrecorded):
        yield (
            f"Step {step_name(step)!r} gave a model the result of {name!r}, and no call was "
            "recorded for it. Make it an af.tool of that name, or if it is safe to run again, "
            "name it in govern(client, inline=[...])."
        )
    if estimated and record.started.mode is not Mode.OBSERVE:
        tools = ", ".join(sorted(estimated))
        yield f"The spend is an estimate: calls to {tools} of unknown cost are charged high."
    for inherited in record.inherited.values():
        call = inherited.state.call
        if may_have_written(inherited.state) and record.status.sealed:
            yield f"A write to {call.tool} ({call.id[:8]}), made before the fork, was not reused."
