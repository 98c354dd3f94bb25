"""Whether code at some place in a step may still make a call, and which."""

from collections.abc import Mapping
from typing import Any

import anyio

from affidavit.actors.executors.attempt import Place
from affidavit.contracts.plans.program import GrantedTool, Tool
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import Effect


async def check_authority(place: Place) -> None:
    if refusal := place.attempt.refusal(place):
        # Code that retries in a loop must not keep the event loop from others.
        await anyio.lowlevel.checkpoint()
        raise refusal


def grant_of(
    step: str, known: Mapping[str, GrantedTool], tool: Tool, args: tuple[Any, ...]
) -> GrantedTool:
    granted = known.get(tool.spec.name)
    if (
        granted is None
        or granted.tool is not tool
        or (granted.receiver and not (args and args[0] is granted.receiver[0]))
    ):
        raise undeclared(step, known, tool.spec.name)
    return granted


def undeclared(step: str, known: Mapping[str, GrantedTool], name: str) -> Refusal:
    other = " It has another tool of that name." if name in known else suggestion(name, known)
    return Refusal(
        "call.undeclared",
        f"Step {step!r} did not declare tool {name!r}.{other} Add it to the step's tools=[...].",
    )


def check_may_write(place: Place, what: str) -> None:
    if place.call is not None and place.call.effect is not Effect.WRITE:
        raise Refusal(
            "call.nested_write",
            f"Tool {place.call.tool!r} is declared as {place.call.effect}, so it can't use {what}, "
            'which writes. Declare it with effect="write".',
        )


async def proceed(place: Place, *, recorded: bool) -> None:
    """The last look before a flight takes off: the step may have been stopped in the meantime."""
    if not place.attempt.may_begin(place, recorded=recorded):
        await place.attempt.park(place)
    await check_authority(place)
