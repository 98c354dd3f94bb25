"""A copy of a LangChain tool whose body is a recorded call.

Validation, injected arguments and `handle_tool_error` stay outside the call, as LangChain's own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langchain_core.tools.base import _get_runnable_config_param

from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.declaring.tools import granted
from affidavit.integrations.frameworks.relay import Entry
from affidavit.integrations.frameworks.roster import Roster
from affidavit.integrations.langgraph import values
from affidavit.integrations.langgraph.oversight import MARK, check_graph_is_governed


class Declined(ToolError):
    """How a `ToolException` is recorded: as a call that failed and did nothing."""


def governed_tool(tool: BaseTool, roster: Roster) -> BaseTool:
    if (tool.metadata or {}).get(MARK):
        return tool
    copy = tool.model_copy(update={"metadata": {**(tool.metadata or {}), MARK: True}})
    if _enlist(tool, roster) or roster.is_inline(tool.name):
        return copy

    def entry_for(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        check_graph_is_governed(f"Tool {tool.name!r}")
        shown = tool._filter_injected_args(kwargs)
        shown.pop(_get_runnable_config_param(body) or "", None)
        return roster.entry(tool.name, {"input": args, **shown} if args else shown)

    def send_blocking(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _recording_refusal(entry):
            return values.dump(tool._run(*args, **kwargs))

    async def send_awaited(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _recording_refusal(entry):
            return values.dump(await tool._arun(*args, **kwargs))

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(tool, StructuredTool | Tool) and tool.func is None:
            # LangChain's own complaint, which inside a write would leave its outcome unknown.
            return tool._run(*args, **kwargs)
        entry = entry_for(tool._run, args, kwargs)
        with _restoring_refusal():
            send = partial(send_blocking, entry, args, kwargs)
            return values.load(entry.blocking(send))

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        entry = entry_for(tool._arun if _is_async(tool) else tool._run, args, kwargs)
        with _restoring_refusal():
            if _is_async(tool):
                send = partial(send_awaited, entry, args, kwargs)
                return values.load(await entry.awaited(send))
            if manager := kwargs.get("run_manager"):
                kwargs["run_manager"] = manager.get_sync()
            block = partial(send_blocking, entry, args, kwargs)
            return values.load(await entry.in_thread(block))

    # On the instance, since `ToolNode` and models read the tool's class and its schema.
    vars(copy).update(_run=run, _arun=arun)
    return copy


def _enlist(tool: BaseTool, roster: Roster) -> bool:
    """Whether the tool's code is an `af.tool` already."""
    bodies = [body for name in ("func", "coroutine") if (body := getattr(tool, name, None))]
    if len({granted(body) is None for body in bodies}) > 1:
        raise Refusal(
            "tool.invalid",
            f"Only one of the func and coroutine of tool {tool.name!r} is an af.tool. Make it "
            "both or neither.",
        )
    enlisted = [roster.enlist(tool.name, body) for body in bodies or [None]]
    return all(enlisted)


def _is_async(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is not None
    return type(tool)._arun is not BaseTool._arun


@contextmanager
def _recording_refusal(entry: Entry) -> Iterator[None]:
    try:
        yield
    except ToolException as error:
        entry.check_declined(error, ToolException)
        raise Declined(str(error)) from error


@contextmanager
def _restoring_refusal() -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        raise declined.__cause__ or ToolException(str(declined)) from None
