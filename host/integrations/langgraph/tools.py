"""A copy of a LangChain tool whose body is a recorded call, made once for each request.

Validation, injected arguments and `handle_tool_error` stay outside the call, as LangChain's own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy as shallow_copy
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from attrs import field, frozen
from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langchain_core.tools.base import _get_runnable_config_param
from langchain_core.utils.pydantic import model_json_schema
from langgraph._internal._constants import CONFIG_KEY_RUNTIME
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from affidavit.actors.executors.step_api import Step
from affidavit.contracts.calls import Denied, ToolError
from affidavit.contracts.class_names import stored_as
from affidavit.contracts.refusals import Refusal
from affidavit.flows.tools import granted
from affidavit.integrations.frameworks.calls import NoAnswer, WrappedCall
from affidavit.integrations.frameworks.edits import ArgumentEditor
from affidavit.integrations.frameworks.governance import GovernanceCore
from affidavit.integrations.frameworks.tools import (
    ToolRequest,
    ToolTable,
    is_write,
    once_per_request,
)
from affidavit.integrations.langgraph import values
from affidavit.integrations.langgraph.callbacks import MARK, check_graph_is_governed, request_key


@stored_as("affidavit.integrations.langgraph", "Declined")
class Declined(ToolError):
    """How a `ToolException` is recorded: as a call that failed and did nothing."""


@frozen
class _ModelsRequest:
    id: str
    arguments: Any
    tries: list[ToolRequest] = field(factory=list)


_current_request: ContextVar[_ModelsRequest | None] = ContextVar(
    "affidavit_answering", default=None
)
"""LangChain doesn't tell a tool's body which request of the model's it answers, if any."""
_untold: ContextVar[list[str] | None] = ContextVar("affidavit_untold", default=None)
"""Inside a `ToolNode`, the notes of a tool that raised, and so had no message to put them in."""


def governed_tool(tool: BaseTool, core: GovernanceCore) -> BaseTool:
    if (tool.metadata or {}).get(MARK):
        return tool
    copy = tool.model_copy(update={"metadata": {**(tool.metadata or {}), MARK: True}})
    table = core.table
    is_own_code = _register(tool, table) or table.is_inline(tool.name)
    body = _own_code(tool) if is_own_code else _recorded(tool, table)
    # On the instance, since `ToolNode` and models read the tool's class and its schema.
    vars(copy).update(body, **_public_methods(copy, core))
    return copy


def _public_methods(tool: BaseTool, core: GovernanceCore) -> dict[str, Any]:
    """`run` and `arun`, which note the model's request and turn a denial into its answer."""

    def told(denial: Denied | Refusal, call_id: str | None) -> Any:
        text = core.denial_text(denial, _notes())
        if call_id is None:
            return text
        return ToolMessage(text, tool_call_id=call_id, name=tool.name, status="error")

    @contextmanager
    def answering(given: Any, call_id: str | None) -> Iterator[None]:
        asked = tool._filter_injected_args(given) if isinstance(given, dict) else given
        token = _current_request.set(None if call_id is None else _ModelsRequest(call_id, asked))
        untold = [] if (of_node := _untold.get()) is None or call_id is None else of_node
        try:
            yield
            untold.clear()
        except Exception:
            untold[:] = _notes()
            raise
        finally:
            _current_request.reset(token)

    def run(tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with answering(tool_input, kwargs.get("tool_call_id")):
            try:
                return _with_notes(type(tool).run(tool, tool_input, *args, **kwargs))
            except (Denied, Refusal) as denial:
                return told(denial, kwargs.get("tool_call_id"))

    async def arun(tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with answering(tool_input, kwargs.get("tool_call_id")):
            try:
                return _with_notes(await type(tool).arun(tool, tool_input, *args, **kwargs))
            except (Denied, Refusal) as denial:
                return told(denial, kwargs.get("tool_call_id"))

    return {"run": run, "arun": arun}


def tell_of_edits_after_errors(node: ToolNode) -> None:
    """There the node or its middleware writes the message, and the tool doesn't."""

    @contextmanager
    def noting() -> Iterator[list[str]]:
        token = _untold.set(notes := list[str]())
        try:
            yield notes
        finally:
            _untold.reset(token)

    def run_one(call: Any, *args: Any) -> Any:
        with noting() as notes:
            return _told(type(node)._run_one(node, call, *args), call["id"], notes)

    async def arun_one(call: Any, *args: Any) -> Any:
        with noting() as notes:
            return _told(await type(node)._arun_one(node, call, *args), call["id"], notes)

    vars(node).update(_run_one=run_one, _arun_one=arun_one)


def _notes() -> list[str]:
    asked = _current_request.get()
    return [note for each in asked.tries for note in each.notes] if asked else []


def _with_notes(result: Any) -> Any:
    asked = _current_request.get()
    return _told(result, asked.id, _notes()) if asked else result


def _told(result: Any, request: str, notes: list[str]) -> Any:
    """The message that answers the model's request also tells of an edit or a reused result."""
    if not notes:
        return result

    def noted(content: Any) -> Any:
        if isinstance(content, str):
            return "\n\n".join([content, *notes])
        return [*content, *({"type": "text", "text": note} for note in notes)]

    def told(part: Any) -> Any:
        match part:
            case ToolMessage() if part.tool_call_id == request:
                return part.model_copy(update={"content": noted(part.content)})
            case {"content": str() | list() as content} if part.get("tool_call_id") == request:
                return {**part, "content": noted(content)}
            case Command(update=state) if hasattr(state, "__dict__"):
                vars(state := shallow_copy(state)).update(told(vars(state)))
                return replace(part, update=state)
            case Command():
                return replace(part, update=told(part.update))
            case list() if type(part) is list:
                return list(map(told, part))
            case dict() if type(part) is dict:
                return {key: told(value) for key, value in part.items()}
        return part

    return told(result)


def _own_code(tool: BaseTool) -> dict[str, Any]:
    """For an `af.tool`, which records itself, and for an inline tool."""
    writes = any(map(is_write, _bodies(tool)))

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _once(tool, writes=writes) as request:
            if not request.is_answered:
                request.result = tool._run(*args, **kwargs)
        return request.result

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        with _once(tool, writes=writes) as request:
            if not request.is_answered:
                request.result = await tool._arun(*args, **kwargs)
        return request.result

    return {"_run": run, "_arun": arun}


def _schema_of(tool: BaseTool) -> dict[str, Any]:
    whole = tool.tool_call_schema
    return {
        **(whole if isinstance(whole, dict) else model_json_schema(whole)),
        "properties": tool.args,
    }


def _recorded(tool: BaseTool, table: ToolTable) -> dict[str, Any]:
    def call_for(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> WrappedCall:
        check_graph_is_governed(f"Tool {tool.name!r}")
        shown = tool._filter_injected_args(kwargs)
        shown.pop(_get_runnable_config_param(body) or "", None)
        asked = _current_request.get()

        def validate(edited: dict[str, Any]) -> Any:
            added = ("run_manager", _get_runnable_config_param(body))
            injected = {name: value for name, value in kwargs.items() if name not in added}
            return tool._parse_input(injected | edited, asked.id if asked else None)

        editor = ArgumentEditor(shown, partial(_schema_of, tool), validate)
        return table.call_of(tool.name, {"input": args, **shown} if args else shown, editor)

    def send_blocking(call: WrappedCall, as_text: bool, /, *args: Any, **kwargs: Any) -> Any:
        kwargs |= call.editor.values()
        with _recording_tool_exception(call):
            return _stored(tool, call, tool._run(*args, **kwargs), as_text=as_text)

    async def send_awaited(call: WrappedCall, as_text: bool, /, *args: Any, **kwargs: Any) -> Any:
        kwargs |= call.editor.values()
        with _recording_tool_exception(call):
            return _stored(tool, call, await tool._arun(*args, **kwargs), as_text=as_text)

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(tool, StructuredTool | Tool) and tool.func is None:
            # LangChain's own complaint, which inside a write would leave its outcome unknown.
            return tool._run(*args, **kwargs)
        call, as_text = call_for(tool._run, args, kwargs), _current_request.get() is not None
        with _restoring_tool_exception(), _once(tool, writes=call.writes) as request:
            if not request.is_answered:
                send = partial(send_blocking, call, as_text, *args, **kwargs)
                request.result = call.blocking(send)
        return values.load(request.result)

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        call = call_for(tool._arun if _is_async(tool) else tool._run, args, kwargs)
        as_text = _current_request.get() is not None
        with _restoring_tool_exception(), _once(tool, writes=call.writes) as request:
            if request.is_answered:
                pass
            elif _is_async(tool):
                send = partial(send_awaited, call, as_text, *args, **kwargs)
                request.result = await call.awaited(send)
            else:
                if manager := kwargs.get("run_manager"):
                    kwargs["run_manager"] = manager.get_sync()
                block = partial(send_blocking, call, as_text, *args, **kwargs)
                request.result = await call.in_thread(block)
        return values.load(request.result)

    return {"_run": run, "_arun": arun}


@contextmanager
def _once(tool: BaseTool, *, writes: bool) -> Iterator[ToolRequest]:
    asked = _current_request.get()
    if asked is None or Step.here() is None:
        yield ToolRequest(None)
        return
    configurable = (var_child_runnable_config.get() or {}).get("configurable", {})
    context = getattr(configurable.get(CONFIG_KEY_RUNTIME), "context", None) if writes else None
    key = request_key(tool.name, asked.id)
    with once_per_request(key, tool.name, asked.arguments, is_write=writes, context=context) as one:
        asked.tries.append(one)
        yield one


def _stored(tool: BaseTool, call: WrappedCall, result: Any, *, as_text: bool) -> Any:
    """`as_text`: LangChain will make a message of the result, so only the model reads it."""
    is_pair = tool.response_format == "content_and_artifact" and type(result) is tuple
    content = result[0] if is_pair and result else result
    if call.writes and _reports_an_error(content):
        raise NoAnswer(str(content.content))
    if as_text:
        content = values.or_its_text(content)
    return values.dump((content, *result[1:]) if is_pair and result else content)


def _reports_an_error(result: Any) -> bool:
    """As an MCP result does, or the message that an adapter's tool makes of one."""
    if isinstance(result, ToolMessage):
        return result.status == "error"
    return type(result).__name__ == "CallToolResult" and bool(getattr(result, "is_error", False))


def _bodies(tool: BaseTool) -> list[Any]:
    return [body for name in ("func", "coroutine") if (body := getattr(tool, name, None))]


def _register(tool: BaseTool, table: ToolTable) -> bool:
    """Whether the tool's code is an `af.tool` already."""
    bodies = _bodies(tool)
    if len({granted(body) is None for body in bodies}) > 1:
        raise Refusal(
            "tool.invalid",
            f"Only one of the func and coroutine of tool {tool.name!r} is an af.tool. Make it "
            "both or neither.",
        )
    registered = [table.register(tool.name, body) for body in bodies or [None]]
    if isinstance(tool, StructuredTool):  # A `Tool`'s text comes by position, as `input`.
        for body in bodies:
            table.check_parameters(tool.name, body)
    return all(registered)


def _is_async(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is not None
    return type(tool)._arun is not BaseTool._arun


@contextmanager
def _recording_tool_exception(call: WrappedCall) -> Iterator[None]:
    try:
        yield
    except ToolException as error:
        call.check_nothing_happened(error, ToolException)
        raise Declined(str(error)) from error


@contextmanager
def _restoring_tool_exception() -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        raise declined.__cause__ or ToolException(str(declined)) from None
