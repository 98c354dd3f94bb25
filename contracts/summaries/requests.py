"""A run's open requests, as a host gets them and as its `reason` says them."""

from collections.abc import Iterator, Mapping
from typing import Any

from affidavit.contracts.answers.edits import editable_of
from affidavit.contracts.answers.expectations import Expected, expected_of, refs_of_expected
from affidavit.contracts.limits import moment
from affidavit.contracts.names import (
    ROOT,
    step_name,
)
from affidavit.contracts.payloads import Ref, read_detail
from affidavit.contracts.quotas.rules import explained, figures_of
from affidavit.contracts.record.arguments import shown_arguments
from affidavit.contracts.record.events import Found, RequestOpened
from affidavit.contracts.record.ledger import spent_of
from affidavit.contracts.record.state import Record
from affidavit.contracts.results import Request
from affidavit.contracts.vocabulary import (
    Cut,
    Effect,
    RequestKind,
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


def refs_of_requests(record: Record) -> set[Ref | None]:
    """The payloads that `request_of` and `waited_for` read, for the pending requests."""
    refs: set[Ref | None] = set()
    for request in record.pending:
        refs |= {request.objection, request.editable}
        refs |= {found.reason for found in _escalated(record, request)}
        if call := request.call:
            refs |= {call.arguments, call.bound, *refs_of_expected(call)}
            if state := record.calls.get(call.id):
                refs |= {state.error, state.edited}
    return refs


def _escalated(record: Record, request: RequestOpened) -> Iterator[Found]:
    findings = record.findings.get(request.account or ROOT, ()) if request.rule else ()
    return (found for found in findings if found.rule == request.rule)


def request_of(record: Record, request: RequestOpened, payloads: Mapping[Ref, bytes]) -> Request:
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
        found = _escalated(record, request)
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
    takes_a_value = kind in (RequestKind.QUESTION, RequestKind.UNKNOWN_OUTCOME, RequestKind.SIGNAL)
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


def waited_for(record: Record, request: RequestOpened, payloads: Mapping[Ref, bytes]) -> str:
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
