"""Where a call to a tool begins: it finds its step, and gets onto the runtime's event loop.

The function that `af.tool` returns calls one of these in place of the user's own.
"""

from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from functools import partial
from typing import Any

from affidavit.actors.executors.bridge import from_thread, on_runtime_loop
from affidavit.actors.executors.call_site import CallSite, current_site
from affidavit.actors.executors.calls.tools import call_tool, stream_tool
from affidavit.actors.executors.context import current_proxy, site_or_refusal
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.refusals import Refusal


def _site_for(tool: Tool) -> CallSite:
    return current_site.get() or site_or_refusal(f"Tool {tool.spec.name!r}")


def call_async(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
    """Await it at once. As a coroutine itself, it would add a frame to each call in flight."""
    if proxy := current_proxy.get():
        return proxy.call(tool, args, kwargs)
    site = _site_for(tool)
    if site.step_pass.services.on_loop():
        return call_tool(site, tool, args, kwargs)
    return on_runtime_loop(site, partial(call_tool, site, tool, args, kwargs))


def call_sync(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if proxy := current_proxy.get():
        return proxy.call_blocking(tool, args, kwargs)
    site = _site_for(tool)
    if site.step_pass.services.on_loop():
        raise would_block(tool.spec.name)
    return from_thread(site, partial(call_tool, site, tool, args, kwargs))


def would_block(name: str) -> Refusal:
    return Refusal(
        "call.on_loop",
        f"Tool {name!r} is a plain function, and calling it here would block the event loop. "
        f"Use `await ctx.call({name}, ...)`, or make the step a plain `def`.",
    )


async def call_stream(
    tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncGenerator[Any, None]:
    if current_proxy.get() or not (site := _site_for(tool)).step_pass.services.on_loop():
        for chunk in await call_async(tool, args, kwargs):
            yield chunk
        return
    async with aclosing(stream_tool(site, tool, args, kwargs)) as chunks:
        async for chunk in chunks:
            yield chunk
