"""What a tool's stand-in does when it is called: find its step, and get onto the runtime's loop."""

from collections.abc import AsyncGenerator
from typing import Any

import anyio
import anyio.from_thread

from affidavit.actors.executors.attempt import Place, Unwound
from affidavit.actors.executors.calls.calling import ToolCall
from affidavit.actors.executors.context import Context, place_or_refusal
from affidavit.actors.executors.proxy import current_proxy
from affidavit.actors.usercode.containment import Error, Value
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.refusals import Refusal


def _place_for(tool: Tool) -> Place:
    return place_or_refusal(f"Tool {tool.spec.name!r}")


async def call_async(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if proxy := current_proxy.get():
        return await proxy.call(tool, args, kwargs)
    place = _place_for(tool)
    if place.attempt.shop.on_loop():
        return await ToolCall(place, Context).result(tool, args, kwargs)
    # A `def` step that runs an event loop of its own, as frameworks' blocking methods do.
    return await anyio.to_thread.run_sync(_from_thread, place, tool, args, kwargs)


def call_sync(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if proxy := current_proxy.get():
        return proxy.call_blocking(tool, args, kwargs)
    place = _place_for(tool)
    if place.attempt.shop.on_loop():
        raise would_block(tool.spec.name)
    return _from_thread(place, tool, args, kwargs)


def would_block(name: str) -> Refusal:
    return Refusal(
        "call.on_loop",
        f"Tool {name!r} is a plain function, and calling it here would block the event loop. "
        f"Use `await ctx.call({name}, ...)`, or make the step a plain `def`.",
    )


async def call_stream(
    tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncGenerator[Any, None]:
    if current_proxy.get() or not (place := _place_for(tool)).attempt.shop.on_loop():
        for chunk in await call_async(tool, args, kwargs):
            yield chunk
        return
    chunks = ToolCall(place, Context).chunks(tool, args, kwargs)
    try:
        async for chunk in chunks:
            yield chunk
    finally:
        await chunks.aclose()


def _from_thread(place: Place, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attempt = place.attempt
    if attempt.gone:
        raise attempt.refusal(place) or Unwound

    async def call() -> Value | Error:
        try:
            return Value(await ToolCall(place, Context).result(tool, args, kwargs))
        except (Exception, Unwound) as error:
            return Error(error)

    try:
        outcome = anyio.from_thread.run(call, token=attempt.shop.loop)
    except BaseException:
        # The step was cancelled, or the loop is gone.
        raise Unwound from None
    if isinstance(outcome, Error):
        raise outcome.error
    return outcome.value
