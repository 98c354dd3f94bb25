"""Whether code somewhere in a step may still make a call, and which."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio

from affidavit.actors.executors.call_site import CallSite
from affidavit.contracts.names import step_name
from affidavit.contracts.plans.program import GrantedTool, Tool
from affidavit.contracts.record.events import Warned
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.vocabulary import Effect, Visibility


async def check_authority(site: CallSite) -> None:
    if refusal := site.refusal():
        # Code that retries in a loop must not keep the event loop from others.
        await anyio.lowlevel.checkpoint()
        raise refusal


def grant_of(
    step: str, known: Mapping[str, GrantedTool], tool: Tool, args: tuple[Any, ...]
) -> GrantedTool:
    """The step's declaration of `tool`, which for a method includes its object. Refuses if none."""
    granted = known.get(tool.spec.name)
    if (
        granted is None
        or granted.tool is not tool
        or (granted.receiver and not (args and args[0] is granted.receiver[0]))
    ):
        raise undeclared(step, known, tool.spec.name)
    return granted


def undeclared(step: str, known: Mapping[str, GrantedTool], name: str) -> Refusal:
    """A step may pass its words to a model, so with others an open run would diverge."""
    other = " It has another tool of that name." if name in known else suggestion(name, known)
    return Refusal(
        "call.undeclared",
        f"Step {step!r} did not declare tool {name!r}.{other} Add it to the step's tools=[...].",
    )


def check_may_write(site: CallSite, what: str) -> None:
    if site.call is not None and site.call.effect is not Effect.WRITE:
        raise Refusal(
            "call.nested_write",
            f"Tool {site.call.tool!r} is declared as {site.call.effect}, so it can't use {what}, "
            'which writes. Declare it with effect="write".',
        )


def check_outside_tools(site: CallSite, what: str) -> None:
    if site.call is not None:
        raise Refusal(
            "call.inside_tool",
            f"Tool {site.call.tool!r} can't use {what}, since it isn't run again in a resume or "
            "replay. Use it in the step.",
        )


def note_refusal(site: CallSite, what: str, refusal: Refusal) -> None:
    """A refused call is a warning on the run, even if the code or its framework catches it."""
    step_pass, detail = site.step_pass, None
    if step_pass.token.visibility is Visibility.OPERATOR:
        detail = step_pass.pack(detail_of(refusal.message), "a refusal")
        step_pass.unsent_payloads.append(detail)
    summary = (
        f"Step {step_name(step_pass.token.step)!r} was refused a call to {what} ({refusal.code})."
    )
    step_pass.unsent_events.append(Warned("call.refused", summary, detail.ref if detail else None))


@contextmanager
def noting_refusals(site: CallSite, what: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        note_refusal(site, what, refusal)
        raise
