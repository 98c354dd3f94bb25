"""One value of a run or an artifact, raw and never cut."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import affidavit as af
from affidavit.contracts.artifacts.records import split_id
from affidavit.contracts.names import step_name
from affidavit.ui.addresses import call_link, link, step_link
from affidavit.ui.visit import Visit

T = TypeVar("T")

_OF_A_CALL: Mapping[str, tuple[str, Callable[[af.CallTrace], Any]]] = {
    "arguments": ("The arguments of", lambda call: call.arguments),
    "asked": ("The arguments that were asked for, of", lambda call: call.requested_arguments),
    "result": ("The result of", lambda call: call.result),
    "error": ("The error of", lambda call: call.error),
    "conversation": (
        "The conversation up to the reply of",
        lambda call: {"arguments": call.arguments, "result": call.result},
    ),
}
_VALUES = ("arguments", "asked", "result", "input", "output", "payload")
"""The rest are the text of an error or a reason."""


async def value(visit: Visit) -> str:
    of, key = visit.text("of"), visit.query.get("key", "")
    try:
        if of in ("payload", "narrative", "evidence"):
            title, given, back = await _of_an_artifact(visit.runtime, visit.query["id"], of)
        else:
            run_id = await visit.run_id()
            title, given, back = _of_a_run(await visit.runtime.trace(run_id), run_id, of, key)
    except KeyError:
        message = f"There is no value {of!r:.40} {key!r:.80} here. Follow a link from a run's page."
        raise af.Refusal("option.invalid", message) from None
    is_text = isinstance(given, str) and (of not in _VALUES or visit.text("as") == "text")
    other = {"id": visit.query["id"], "of": of, "key": key, "as": None if is_text else "text"}
    can_switch = isinstance(given, str) and of in _VALUES
    return await visit.render(
        "value",
        title=title,
        given=given,
        is_text=is_text,
        back=back,
        other=link("value", **other) if can_switch else None,
    )


async def _of_an_artifact(runtime: af.Runtime, named: str, of: str) -> tuple[str, Any, str]:
    if of == "evidence":
        run_id = split_id(named)[0]
        given = {each.id: each for each in await runtime.evidence(run_id)}[named]
        return f"The evidence {given.kind}", given.detail, link("run", id=run_id)
    artifact = await runtime.artifact(named)
    title = f"The {'content' if of == 'payload' else of} of {artifact.name or 'an artifact'}"
    return title, getattr(artifact, of), link("artifact", id=named)


def _of_a_run(trace: af.Trace, run_id: str, of: str, key: str) -> tuple[str, Any, str]:
    """Its title, itself and the way back. Raises `KeyError` if the run has no such value."""
    run, page = trace.run, link("run", id=run_id)
    if of in _OF_A_CALL:
        call = {call.id: call for step in trace.steps for call in step.calls}[key]
        title, read = _OF_A_CALL[of]
        return f"{title} a call to {call.tool}", read(call), call_link(run_id, key)
    match of:
        case "input":
            return f"The input {key}", trace.inputs[key], page
        case "output":
            step = f"{trace.path}/{key}" if trace.path else key
            return f"The output of {key}", run.outputs[key], step_link(run_id, step)
        case "step_error":
            error = {step.id: step.error for step in trace.steps}[key]
            return f"The error of {step_name(key)}", error, step_link(run_id, key)
        case "reason":
            return f"Why {run.flow} is {run.status}", run.reason, page
        case "message" | "traceback" if run.failure:
            return f"The failure of {run.flow}", getattr(run.failure, of), page
        case "finding":
            finding = _at(run.findings, key)
            return f"The finding of {finding.rule}", finding.reason, page
        case "warning":
            return "A warning", _at(run.warnings, key), page
        case "upgrade":
            return "What an upgrade changed", _at(trace.upgrades, key).changes, page
        case "answer":
            answer = {answer.request: answer for answer in trace.answers}[key]
            return f"The reason that {answer.by} gave", answer.reason, page
    raise KeyError(of)


def _at(items: Sequence[T], number: str) -> T:
    return {str(index): item for index, item in enumerate(items)}[number]
