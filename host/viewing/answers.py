"""Carrying out a submitted answer."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import trio

import affidavit as af
from affidavit.contracts.answers.expected import Notation, Written
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.record.requests import RepeatedAnswer
from affidavit.contracts.values.handwritten import parse_json

Form = Mapping[str, str]


class Answers:
    """Each form names the request that its page showed, and answers no other."""

    def __init__(self, runtime: af.Runtime) -> None:
        self._runtime = runtime
        self._turns: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    async def give(self, form: Form) -> None:
        """A form that is sent again waits for the first, and then succeeds without effect."""
        async with self._turns.setdefault(form.get("request", ""), trio.Lock()):
            with suppress(RepeatedAnswer):
                await self._give(form)

    async def _give(self, form: Form) -> None:
        runtime, run_id, action = self._runtime, form.get("run", ""), form.get("action", "")
        who: dict[str, Any] = {"by": form.get("by", "").strip(), "request": form.get("request", "")}
        match action:
            case "approve":
                await runtime.approve(run_id, **who)
            case "deny":
                await runtime.deny(run_id, reason=form.get("reason") or None, **who)
            case "answer":
                await runtime.answer(run_id, _entry(form), **who)
            case "happened":
                await runtime.resolve(run_id, happened=True, result=_entry(form), **who)
            case "resend":
                await runtime.resolve(run_id, happened=False, **who)
            case "fail":
                error = form.get("reason") or f"{who['by']} found that the write did not happen"
                await runtime.resolve(run_id, happened=False, error=error, **who)
            case "raise":
                await runtime.raise_budget(run_id, _budget(form), **who)
            case _:
                raise af.Refusal("answer.invalid", f"{action!r:.40} is no answer to this request.")


def _entry(form: Form) -> Written:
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
