"""Recording what the form of a request says."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from weakref import WeakValueDictionary

import anyio

import affidavit as af
from affidavit.contracts.answers.expectations import Notation, Written
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.names import step_name
from affidavit.contracts.phrases import exact, keywords
from affidavit.contracts.record.requests import RepeatedAnswer
from affidavit.ui.edits import edits_in, option
from affidavit.ui.templating import who_and_how
from affidavit.ui.visit import Visit

Form = Mapping[str, str]


async def answered(visit: Visit) -> str:
    words = await receipt(visit.runtime, visit.query)
    return await visit.render("answered", receipt=words, run_id=visit.query["run"])


async def receipt(runtime: af.Runtime, which: Form) -> str:
    """What the record says of the answer to one request."""
    trace = await runtime.trace(which.get("run", ""))
    if (answer := _answer_in(trace, which)) is None:
        raise af.Refusal("request.unknown", f"Run {trace.run.id} has no such answer.")
    return f"The answer is on record: {_told(trace, answer)}"


async def standing(runtime: af.Runtime, which: Form) -> tuple[str, str]:
    """Whether a request that has left a page is `open`, `closed` or its edit `refused`, and how."""
    trace = await runtime.trace(which.get("run", ""))
    if answer := _answer_in(trace, which):
        call = _call_of(trace, answer)
        # An edit that stands is still on its call, while another call's may have been refused.
        is_refused = answer.edited and call and not call.tries and not call.requested_arguments
        for again in trace.run.waiting_on if is_refused else ():
            if again.objection and (again.step, again.tool) == (answer.step, answer.tool):
                return "refused", f"Nothing was sent, and it asks again: {again.objection}"
        return "closed", f"Already answered: {_told(trace, answer)}"
    for request in trace.run.waiting_on:
        if request.id == which.get("request"):
            has_expired = request.expires_at and request.expires_at <= datetime.now(UTC)
            return ("closed", "It has expired.") if has_expired else ("open", "")
    return "closed", "It has expired, or needs no answer now."


def _answer_in(trace: af.Trace, which: Form) -> af.Answer | None:
    return next((each for each in trace.answers if each.request == which.get("request")), None)


def _call_of(trace: af.Trace, answer: af.Answer) -> af.CallTrace | None:
    calls = (call for step in trace.steps for call in step.calls)
    return next((call for call in calls if call.id == answer.call), None)


def _told(trace: af.Trace, answer: af.Answer) -> str:
    about = filter(None, (answer.tool, answer.step and f"step {step_name(answer.step)}"))
    words = f"{who_and_how(answer)} ({', '.join([*about, f'flow {trace.run.flow}'])})."
    call = _call_of(trace, answer)
    if answer.edited and call and (asked := call.requested_arguments) is not None:
        new = {n: v for n, v in call.arguments.items() if exact(v) != exact(asked.get(n))}
        words += f" Edited to {keywords(new)}."
    return words


class Answers:
    """Records what a form says. Each names the request that its page showed, and no other."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[tuple[str, str], anyio.Lock] = WeakValueDictionary()

    async def give(self, visit: Visit, form: Form) -> None:
        """A form that is sent again waits for the first, and then succeeds without effect."""
        key = visit.operator.tenant, form.get("request", "")
        async with self._locks.setdefault(key, anyio.Lock()):
            with suppress(RepeatedAnswer):
                await self._give(visit, form)

    async def _give(self, visit: Visit, form: Form) -> None:
        runtime, run_id, action = visit.runtime, form.get("run", ""), form.get("action", "")
        by = form.get("by", "").strip() if visit.asks_name else visit.operator.name
        who: dict[str, Any] = {"by": by, "request": form.get("request", "")}
        match action:
            case "approve":
                await runtime.approve(run_id, arguments=edits_in(form), **who)
            case "deny":
                await runtime.deny(run_id, reason=form.get("reason") or None, **who)
            case "answer":
                await runtime.answer(run_id, _written(form), **who)
            case "happened":
                await runtime.resolve(run_id, happened=True, result=_written(form), **who)
            case "resend":
                await runtime.resolve(run_id, happened=False, **who)
            case "fail":
                error = form.get("reason") or f"{who['by']} found that the write did not happen"
                await runtime.resolve(run_id, happened=False, error=error, **who)
            case "raise":
                await runtime.raise_budget(run_id, _budget(form), **who)
            case _:
                raise af.Refusal("answer.invalid", f"{action!r:.40} is no answer to this request.")


def _written(form: Form) -> Written:
    if "option" in form:
        return option(form["option"])
    return Written(form.get("text", ""), Notation.JSON if "json" in form else Notation.TEXT)


def _budget(form: Form) -> af.Budget:
    dimension, text = form.get("dimension", ""), form.get("text", "").strip()
    if dimension in DIMENSIONS:
        with suppress(ValueError, af.Refusal):
            read: Any = {"usd": str, "seconds": float}.get(dimension, int)
            return af.Budget(**{dimension: read(text.removeprefix("$"))})
    message = f"{text!r:.40} is not a limit. Give a number, with no commas, such as 1500."
    raise af.Refusal("answer.invalid", message)
