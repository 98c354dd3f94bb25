"""People's answers, as a runtime takes them."""

from typing import Any

from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.errors import record_error
from affidavit.actors.vault import redaction_warnings
from affidavit.contracts.budgets import Budget
from affidavit.contracts.calls import ToolError
from affidavit.contracts.reading.arguments import read_arguments
from affidavit.contracts.reading.details import detail_of
from affidavit.contracts.record.requests import Response, addressed
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.values.annotations.owntype import own_type
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest, dumps
from affidavit.contracts.vocabulary import RequestKind
from affidavit.running.interface.base import RuntimeBase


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
        """Answer a `ctx.ask`."""
        reader, tree = self._reader(tenant), encode(value, path="answer", limits=self._limits)
        kinds = (RequestKind.QUESTION,)
        response = Response(kinds=kinds, request=request, by=by, granted=True)
        question = addressed((await reader.find(run_id)).record, response)
        assert question.call is not None
        ref = question.call.arguments
        choices = read_arguments((await reader.payloads([ref]))[ref])["choices"]
        if choices is not None and digest(tree) not in {digest(encode(c)) for c in choices}:
            raise Refusal(
                "answer.invalid", f"{value!r:.80} is not one of the choices: {choices!r}."
            )
        answer = dumps(tree)
        return await self._respond(run_id, tenant, kinds, question.id, by, True, answer)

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

        With `happened=False` and an `error`, it is not resent: the step gets that `af.ToolError`.
        """
        if type(happened) is not bool or (result if not happened else error) is not None:
            raise Refusal(
                "answer.invalid",
                "Give happened=True, with the write's result if any, or happened=False with none.",
            )
        given = (
            dumps(encode(result, own_type(result), path="result", limits=self._limits))
            if happened
            else None
        )
        given = given if error is None else record_error(ToolError(str(error)))
        kinds = (RequestKind.UNKNOWN_OUTCOME,)
        return await self._respond(run_id, tenant, kinds, request, by, happened, given)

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
        )
        record: Record = await system.drive(
            lambda r: m.Respond(
                tenant=reader.tenant,
                run_id=reader.checked(run_id),
                reply=r,
                order=response,
                payloads=(value,) if value else (),
            ),
        )
        return await reader.in_hand(record)
