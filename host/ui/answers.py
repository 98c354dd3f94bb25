"""Recording what the form of a request says."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import anyio

import affidavit as af
from affidavit.contracts.answers.expectations import Notation, Written
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.record.requests import RepeatedAnswer
from affidavit.contracts.values.strict_json import parse_json
from affidavit.ui.templating import who_and_how
from affidavit.ui.visit import Visit

Form = Mapping[str, str]


async def answered(visit: Visit) -> str:
    words = await receipt(visit.runtime, visit.query)
    return await visit.render("answered", receipt=words, run_id=visit.query["run"])


async def receipt(runtime: af.Runtime, which: Mapping[str, str]) -> str:
    """What the record says of the answer to one request."""
    trace = await runtime.trace(which.get("run", ""))
    for answer in trace.answers:
        if answer.request == which.get("request"):
            return f"The answer is on record: {who_and_how(answer)}."
    raise af.Refusal("request.unknown", f"Run {trace.run.id} has no such answer.")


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
                await runtime.approve(run_id, **who)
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
        try:
            return Written(str(parse_json(form["option"])))
        except ValueError:
            raise af.Refusal("answer.invalid", "That is not one of the options.") from None
    text = form.get("text", "").replace("\r\n", "\n")  # A browser sends each line break so.
    return Written(text, Notation.JSON if "json" in form else Notation.TEXT)


def _budget(form: Form) -> af.Budget:
    dimension, text = form.get("dimension", ""), form.get("text", "").strip()
    if dimension in DIMENSIONS:
        with suppress(ValueError):
            read: Any = {"usd": str, "seconds": float}.get(dimension, int)
            return af.Budget(**{dimension: read(text.removeprefix("$"))})
    raise af.Refusal("answer.invalid", f"{text!r:.40} is not a limit. Give a number.")
