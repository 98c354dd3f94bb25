"""People's answers, as a runtime takes them."""

from typing import Any

from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.errors.payloads import record_error
from affidavit.actors.vault import redaction_warnings
from affidavit.contracts.answers.expectations import expected_of, refs_of_expected
from affidavit.contracts.budgets import Budget
from affidavit.contracts.calls import ToolError
from affidavit.contracts.details import detail_of, read_detail, shown
from affidavit.contracts.phrases import exact, limits, shortened
from affidavit.contracts.record.arguments import read_result
from affidavit.contracts.record.requests import Response, call_meant, closed, named
from affidavit.contracts.record.state import Record, RequestState
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import RequestKind, Visibility
from affidavit.runtime.interface.base import RuntimeBase
from affidavit.runtime.reader import Reader


class Answering(RuntimeBase):
    """Each answer is durable when it returns, and binds to one request.

    `request` may be left out only while the run has had no other. A paused run goes on when it
    is resumed; a running one takes the answer at once.
    """

    async def approve(
        self, run_id: str, *, by: str, request: str | None = None, tenant: str | None = None
    ) -> Run:
        """Let one call be sent, once, with exactly the arguments shown, or a finding pass.

        For a `repeat`, that call is the second of two identical writes.
        """
        kinds = (RequestKind.APPROVAL, RequestKind.REPEAT, RequestKind.ESCALATION)
        return await self._respond(run_id, tenant, kinds, request, by, True)

    async def deny(
        self,
        run_id: str,
        *,
        by: str,
        request: str | None = None,
        reason: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Refuse a call or a question, which raises `af.Denied` in the step, or a higher budget.

        A denied `repeat` raises nothing: the second write gets the first one's result.
        """
        kinds = (
            RequestKind.APPROVAL,
            RequestKind.REPEAT,
            RequestKind.QUESTION,
            RequestKind.BUDGET,
            RequestKind.ESCALATION,
        )
        detail = detail_of(str(reason)) if reason else None
        return await self._respond(run_id, tenant, kinds, request, by, False, detail)

    async def answer(
        self,
        run_id: str,
        value: Any,
        *,
        by: str,
        request: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Answer a `ctx.ask`. One that doesn't fit its choices or type leaves it open."""
        kind = RequestKind.QUESTION
        return await self._supply(run_id, tenant, kind, request, by, value, "answer")

    async def resolve(
        self,
        run_id: str,
        *,
        happened: bool,
        result: Any = None,
        error: str | None = None,
        by: str,
        request: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Say whether a write took effect. If so the step gets `result`; if not it is resent.

        `result` must fit the tool's return annotation.
        With `happened=False` and an `error`, it is not resent: the step gets that `af.ToolError`.
        """
        if type(happened) is not bool or (result if not happened else error) is not None:
            raise Refusal(
                "answer.invalid",
                "Give happened=True, with the write's result if any, or happened=False with none.",
            )
        kind = RequestKind.UNKNOWN_OUTCOME
        if happened:
            return await self._supply(run_id, tenant, kind, request, by, result, "result")
        failure = None if error is None else record_error(ToolError(str(error)))
        return await self._respond(run_id, tenant, (kind,), request, by, False, failure)

    async def raise_budget(
        self,
        run_id: str,
        budget: Budget,
        *,
        by: str,
        request: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Give the budget that ran out new totals. Limits that `budget` leaves out stay."""
        if not isinstance(budget, Budget):
            raise Refusal("answer.invalid", f"Give an af.Budget, not {budget!r:.80}.")
        kinds = (RequestKind.BUDGET,)
        return await self._respond(run_id, tenant, kinds, request, by, True, budget=budget)

    async def _supply(
        self,
        run_id: str,
        tenant: str | None,
        kind: RequestKind,
        request: str | None,
        by: str,
        given: object,
        what: str,
    ) -> Run:
        """Give a call its result, once that fits the type which the call recorded."""
        reader = self._reader(tenant, to_write=True)
        record = (await reader.find(run_id)).record
        state, call = named(record, request), call_meant(record, request)
        if call is None or (state and state.request.request_kind is not kind):
            # The planner refuses it, and knows best why.
            return await self._respond(run_id, tenant, (kind,), request, by, True, checked_for="")
        expected = expected_of(call, await reader.payloads(refs_of_expected(call)))
        try:
            content = dumps(expected.accept(given, what, self._limits))
        except Refusal:
            if state and state.request not in record.pending:
                raise await _too_late(reader, record, state) from None
            raise
        return await self._respond(
            run_id, tenant, (kind,), request, by, True, content, checked_for=call.id
        )

    async def _respond(
        self,
        run_id: str,
        tenant: str | None,
        kinds: tuple[RequestKind, ...],
        request: str | None,
        by: str,
        granted: bool,
        content: bytes | None = None,
        budget: Budget | None = None,
        checked_for: str | None = None,
    ) -> Run:
        system, reader = self._system, self._reader(tenant, to_write=True)
        vault = system.settings.vault
        self._limits.check_payload("The answer", len(content or b""))
        value = None if content is None else vault.pack(content)
        warnings = tuple(redaction_warnings("a person's answer", [value] if value else []))
        response = Response(
            kinds=kinds,
            request=request,
            by=vault.name("the name of who answers", by),
            granted=granted,
            value=value.ref if value else None,
            budget=budget,
            warnings=warnings,
            checked_for=checked_for,
        )
        try:
            record: Record = await system.drive(
                lambda r: m.Respond(
                    tenant=reader.tenant,
                    run_id=reader.checked(run_id),
                    reply=r,
                    order=response,
                    payloads=(value,) if value else (),
                ),
            )
        except Refusal as refusal:
            if refusal.code == "request.answered":
                record = (await reader.find(run_id)).record
                if (state := named(record, request)) and state.answer:
                    raise await _too_late(reader, record, state, response) from None
            raise
        return await reader.in_hand(record)


async def _too_late(
    reader: Reader, record: Record, state: RequestState, response: Response | None = None
) -> Refusal:
    """With what the first answer said, which the planner can't tell, since it reads no payload."""
    request, answer, said = state.request, state.answer, None
    if answer and answer.budget:
        said = limits(answer.budget)
    elif answer and answer.value and request.repeats is None:
        step = record.steps.get(request.step or "")
        visibility = step.started.visibility if step else Visibility.OPERATOR
        payloads = await reader.payloads([answer.value])
        if answer.granted:
            said = exact(read_result(shown(payloads, answer.value, visibility), None))
        else:
            said = read_detail(payloads, answer.value, visibility)
    return closed(state, response, shortened(said or ""))
