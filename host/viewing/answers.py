"""Carrying out a submitted answer."""

from collections.abc import Mapping
from typing import Any

import affidavit as af
from affidavit.contracts.values.handwritten import json_or_text


async def give_answer(runtime: af.Runtime, form: Mapping[str, str]) -> None:
    """It is bound to the request that the page showed, so a second click can't answer the next."""
    run_id, action = form.get("run", ""), form.get("action", "")
    text = form.get("text", "").replace("\r\n", "\n")  # A browser sends each line break so.
    asked = (await runtime.get(run_id)).waiting_on
    request = next((each for each in asked if each.id == form.get("request")), None)
    if request is None:
        raise af.Refusal(
            "request.answered", "That request is no longer open, so this answer was not recorded."
        )
    who: dict[str, Any] = {"by": form.get("by", "").strip(), "request": request.id}
    match action:
        case "approve":
            await runtime.approve(run_id, **who)
        case "deny":
            await runtime.deny(run_id, reason=form.get("reason") or None, **who)
        case "answer":
            await runtime.answer(run_id, _answer(request, form.get("choice", ""), text), **who)
        case "happened":
            result = json_or_text(text) if text else None
            await runtime.resolve(run_id, happened=True, result=result, **who)
        case "resend":
            await runtime.resolve(run_id, happened=False, **who)
        case "fail":
            error = form.get("reason") or f"{who['by']} found that the write did not happen"
            await runtime.resolve(run_id, happened=False, error=error, **who)
        case "raise" if request.kind is af.RequestKind.BUDGET:
            await runtime.raise_budget(run_id, _budget(request, text.strip()), **who)
        case _:
            raise af.Refusal("answer.invalid", f"{action!r:.40} is no answer to this request.")


def _answer(request: af.Request, choice: str, text: str) -> Any:
    choices = request.arguments.get("choices")
    if choices is None and text.strip():
        return json_or_text(text)
    by_number = {str(number): value for number, value in enumerate(choices or ())}
    if choice not in by_number:
        raise af.Refusal("answer.invalid", "No answer was given. Go back, and give one.")
    return by_number[choice]


def _budget(request: af.Request, text: str) -> af.Budget:
    dimension = request.arguments["dimension"]
    try:
        limit: Any = {"usd": str, "seconds": float}.get(dimension, int)(text.removeprefix("$"))
    except ValueError:
        message = f"{text!r:.40} is not a limit of {dimension}. Give a number."
        raise af.Refusal("answer.invalid", message) from None
    return af.Budget(**{dimension: limit})
