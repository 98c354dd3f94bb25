"""Recording people's answers to a run's requests: approvals, questions, outcomes and budgets."""

from collections.abc import Mapping

from attrs import frozen

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.redaction import public_name, redaction_warnings
from affidavit.actors.system import System
from affidavit.actors.usercode.errors.payloads import record_error
from affidavit.contracts.answers.edits import edited_arguments
from affidavit.contracts.answers.expectations import expected_of, refs_of_expected
from affidavit.contracts.budgets import Budget
from affidavit.contracts.calls import ToolError
from affidavit.contracts.payloads import Payload, read_detail, shown
from affidavit.contracts.phrases import exact, limits, shortened
from affidavit.contracts.record.arguments import read_result
from affidavit.contracts.record.requests import Response, call_meant, closed, named
from affidavit.contracts.record.state import Record, RequestState
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import RequestKind, Visibility
from affidavit.runtime.reader import Reader

_OF_A_CALL = (RequestKind.APPROVAL, RequestKind.REPEAT)


@frozen
class Respondent:
    """Who answers which request of which run. `request` is `None` for the run's only one."""

    system: System
    reader: Reader
    run_id: str
    request: str | None
    by: str


async def approve(who: Respondent, arguments: Mapping[str, object] | None = None) -> Run:
    if not isinstance(arguments, Mapping | None):
        message = f"arguments={arguments!r:.80} is not valid. Give a dict of the ones to change."
        raise Refusal("answer.invalid", message)
    if arguments:
        return await _approve_edit(who, arguments)
    return await _respond(
        who, (*_OF_A_CALL, RequestKind.ESCALATION, RequestKind.UNDO), granted=True
    )


async def _approve_edit(who: Respondent, changes: Mapping[str, object]) -> Run:
    """Refuses what the recorded types rule out. Validators and guards wait for the flow."""
    system, reader = who.system, who.reader
    record = (await reader.find(who.run_id)).record
    state = named(record, who.request)
    if state is None or state.request.call is None or state.request.request_kind not in _OF_A_CALL:
        if state and state.request.request_kind is RequestKind.ESCALATION:
            message = f"Request {state.request.id} is about a finding, which has no arguments."
            raise Refusal("answer.invalid", message)
        if state and state.request.request_kind is RequestKind.UNDO:
            message = f"Request {state.request.id} is about an undo, which is sent as it is."
            raise Refusal("answer.invalid", message)
        # The planner refuses it, with the precise reason.
        return await _respond(who, _OF_A_CALL, granted=True, checked_for="")
    request, call = state.request, state.request.call
    payloads = await reader.payloads(filter(None, (call.arguments, request.editable)))
    redactor = system.redactor().of_edition(record.started.redaction)
    try:
        data = edited_arguments(request, changes, payloads, redactor, system.settings.limits)
    except Refusal:
        if request not in record.pending:
            raise await _too_late(reader, record, state) from None
        raise
    system.settings.limits.check_payload("The edited arguments", len(data or b""))
    edited = None if data is None else Payload.of(data)
    return await _respond(who, _OF_A_CALL, granted=True, checked_for=call.id, edited=edited)


async def deny(who: Respondent, reason: str | None) -> Run:
    kinds = (
        RequestKind.APPROVAL,
        RequestKind.REPEAT,
        RequestKind.UNDO,
        RequestKind.QUESTION,
        RequestKind.BUDGET,
        RequestKind.ESCALATION,
    )
    detail = detail_of(str(reason)) if reason else None
    return await _respond(who, kinds, granted=False, content=detail)


async def answer(who: Respondent, value: object) -> Run:
    return await _supply(who, RequestKind.QUESTION, value, "answer")


async def resolve(who: Respondent, happened: bool, result: object, error: str | None) -> Run:
    if type(happened) is not bool or (result if not happened else error) is not None:
        raise Refusal(
            "answer.invalid",
            "Give happened=True, with the write's result if any, or happened=False with none.",
        )
    kind = RequestKind.UNKNOWN_OUTCOME
    if happened:
        return await _supply(who, kind, result, "result")
    failure = None if error is None else record_error(ToolError(str(error)))
    return await _respond(who, (kind,), granted=False, content=failure)


async def raise_budget(who: Respondent, budget: Budget) -> Run:
    if not isinstance(budget, Budget):
        raise Refusal("answer.invalid", f"Give an af.Budget, not {budget!r:.80}.")
    return await _respond(who, (RequestKind.BUDGET,), granted=True, budget=budget)


async def _supply(who: Respondent, kind: RequestKind, given: object, what: str) -> Run:
    """Give a call its result, once that fits the type which the call recorded."""
    reader, request = who.reader, who.request
    record = (await reader.find(who.run_id)).record
    state, call = named(record, request), call_meant(record, request)
    if call is None or (state and state.request.request_kind is not kind):
        # No open request of this kind. The planner refuses it, with the precise reason.
        return await _respond(who, (kind,), granted=True, checked_for="")
    expected = expected_of(call, await reader.payloads(refs_of_expected(call)))
    try:
        content = dumps(expected.accept(given, what, who.system.settings.limits))
    except Refusal:
        if state and state.request not in record.pending:
            raise await _too_late(reader, record, state) from None
        raise
    return await _respond(who, (kind,), granted=True, content=content, checked_for=call.id)


async def _respond(
    who: Respondent,
    kinds: tuple[RequestKind, ...],
    *,
    granted: bool,
    content: bytes | None = None,
    budget: Budget | None = None,
    checked_for: str | None = None,
    edited: Payload | None = None,
) -> Run:
    """Send the answer to the planner. `checked_for` is the call whose type `content` fits."""
    system, reader, run_id, request = who.system, who.reader, who.run_id, who.request
    redactor = system.redactor()
    system.settings.limits.check_payload("The answer", len(content or b""))
    value = None if content is None else redactor.pack(content)
    warnings = tuple(redaction_warnings("a person's answer", [value] if value else []))
    response = Response(
        kinds=kinds,
        request=request,
        by=public_name(redactor, "the name of who answers", who.by),
        granted=granted,
        value=value.ref if value else None,
        budget=budget,
        warnings=warnings,
        checked_for=checked_for,
        edited=edited.ref if edited else None,
    )
    try:
        record = await system.drive(
            m.Respond(
                tenant=reader.tenant,
                run_id=reader.checked_id(run_id),
                reply=Reply(),
                order=response,
                payloads=tuple(filter(None, (value, edited))),
            ),
        )
    except Refusal as refusal:
        if refusal.code == "request.answered":
            record = (await reader.find(run_id)).record
            if (state := named(record, request)) and state.answer:
                raise await _too_late(reader, record, state, response) from None
        raise
    return await reader.current_run(record)


async def _too_late(
    reader: Reader, record: Record, state: RequestState, response: Response | None = None
) -> Refusal:
    """The refusal of a second answer. It quotes the first, which the planner can't read."""
    request, answer, said = state.request, state.answer, None
    if answer and answer.budget:
        said = limits(answer.budget)
    elif answer and answer.edited:
        said = "with edited arguments"
    elif answer and answer.value and request.repeats is None:
        step = record.steps.get(request.step or "")
        visibility = step.started.visibility if step else Visibility.OPERATOR
        payloads = await reader.payloads([answer.value])
        if answer.granted:
            said = exact(read_result(shown(payloads, answer.value, visibility), None))
        else:
            said = read_detail(payloads, answer.value, visibility)
    return closed(state, response, shortened(said or ""))
