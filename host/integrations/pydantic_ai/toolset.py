"""Every tool that a pydantic-ai agent can call, run as a recorded call."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelRetry, RunContext
from pydantic_ai._enqueue import unit_bodies_run_here
from pydantic_ai.durable_exec import JSON_CODEC, CallToolResult
from pydantic_ai.durable_exec._toolset import (
    apply_unit_side_effects,
    record_tool_call_result,
    tool_call_side_effects,
    unwrap_tool_call_result,
)
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_core import to_jsonable_python

from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.declaring.tools import granted
from affidavit.integrations.frameworks import relay
from affidavit.integrations.frameworks.models import dicts_in
from affidavit.integrations.frameworks.roster import Entry, NoAnswer, Roster, is_write

_OUTCOME = "pydantic_ai"
"""The one key of a recorded result that is more than a plain value."""
_BOOKKEEPING = (
    "pydantic_ai.toolsets._tool_search",
    "pydantic_ai.toolsets._deferred_capability_loader",
)
"""Where the tools are that only reveal other tools."""


class Declined(ToolError):
    """How `ModelRetry` and `ToolFailed` are recorded: as a call that failed and did nothing."""

    outcome: dict[str, Any]


@dataclass
class GovernedToolset(WrapperToolset[Any]):
    roster: Roster
    unit_scope: Callable[[RunContext[Any]], AbstractContextManager[RunContext[Any]]]

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        source = _source(tool)
        function = _function(source)
        if granted(function) is not None:
            _check_timeout(name, tool, writes=is_write(function))
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        if self.roster.is_inline(name) or type(source.toolset).__module__ in _BOOKKEEPING:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        self._check_renamed(name, source)
        entry = self.roster.entry(name, to_jsonable_python(tool_args, bytes_mode="base64"))
        _check_timeout(name, tool, writes=entry.writes)

        async def run() -> Any:
            with self.unit_scope(ctx) as inside:
                return await _outcome(entry, self.wrapped.call_tool(name, tool_args, inside, tool))

        def send() -> Coroutine[Any, Any, Any]:
            return _to_its_end(run()) if entry.writes and _blocks(source) else run()

        with unit_bodies_run_here() as run_here:
            try:
                recorded = await relay.call_awaited(entry.relay, send, entry.arguments)
            except Declined as declined:
                recorded = declined.outcome
        if not _is_outcome(recorded):
            return recorded
        outcome = JSON_CODEC.load(CallToolResult, recorded[_OUTCOME])
        await apply_unit_side_effects(ctx, tool_call_side_effects(outcome), run_here=run_here)
        return unwrap_tool_call_result(outcome)

    def _check_renamed(self, name: str, source: ToolsetTool[Any]) -> None:
        original = getattr(source, "original_name", None) or source.tool_def.name
        if self.roster.is_declared(original) and not self.roster.is_declared(name):
            raise Refusal(
                "option.invalid",
                f"tools= declares {original!r}, but the model calls it {name!r}, so it was not "
                "run. Declare it by that name.",
            )


async def _outcome(entry: Entry, call: Awaitable[Any]) -> Any:
    async def checked() -> Any:
        try:
            return await call
        except (ModelRetry, ToolFailed) as error:
            entry.check_declined(error)
            raise
        except ValidationError as error:
            # The model would be told to try again, but it may be the reply that didn't parse.
            if entry.writes:
                raise NoAnswer(str(error)) from error
            raise

    dumped = JSON_CODEC.dump(CallToolResult, await record_tool_call_result(checked()))
    if dumped["kind"] in ("model_retry", "tool_failed"):
        declined = Declined(dumped["message"])
        declined.outcome = {_OUTCOME: dumped}
        raise declined
    extras = [key for key, value in dumped.items() if value and key not in ("kind", "result")]
    result = dumped.get("result")
    if dumped["kind"] != "tool_return" or extras or _is_outcome(result) or _has_kind(result):
        return {_OUTCOME: dumped}
    return result


def _is_outcome(recorded: Any) -> bool:
    return isinstance(recorded, dict) and list(recorded) == [_OUTCOME]


def _has_kind(result: Any) -> bool:
    """Whether pydantic-ai would rebuild some of it, as it does a `ToolReturn` or a file."""
    return any("kind" in item for item in dicts_in(result))


async def _to_its_end(work: Coroutine[Any, Any, Any]) -> Any:
    """A thread can't be cancelled, and the runtime must see a write as running while it is."""
    task = asyncio.ensure_future(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()


def _source(tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
    while (inner := getattr(tool, "source_tool", None)) is not None:
        tool = inner
    return tool


def _function(source: ToolsetTool[Any]) -> object:
    if not isinstance(source, FunctionToolsetTool):
        return None
    return getattr(getattr(source.call_func, "__self__", None), "function", None)


def _blocks(source: ToolsetTool[Any]) -> bool:
    return isinstance(source, FunctionToolsetTool) and not source.is_async


def _check_timeout(name: str, tool: ToolsetTool[Any], *, writes: bool) -> None:
    source = _source(tool)
    seconds = tool.tool_def.timeout or getattr(source.toolset, "timeout", None)
    if writes and seconds is not None and _blocks(source):
        raise Refusal(
            "tool.invalid",
            f"Tool {name!r} writes, and after pydantic-ai's timeout of {seconds} seconds its "
            "thread would go on while the model tried again. Give timeout= to af.tool or in "
            "tools= instead.",
        )
