"""A copy of a function tool whose body is a recorded call.

Validation, guardrails and the error handler stay outside the call, as the SDK's own.
"""

import asyncio
import copy
import inspect
import json
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import CellType, FunctionType
from typing import Any, TypeAlias

import agents
from agents import Agent, FunctionTool, Tool
from agents.mcp import server as servers
from agents.mcp import util
from agents.tool import _DEFAULT_FAILURE_HANDLED_ATTR, _FailureHandlingFunctionToolInvoker
from attrs import frozen
from mcp.types import CallToolResult

from affidavit.actors.executors.step_api import call_async, refused
from affidavit.contracts.refusals import Refusal
from affidavit.flows.tools import granted
from affidavit.integrations.frameworks.calls import NoAnswer, WrappedCall, as_json, with_plain_text
from affidavit.integrations.frameworks.edits import ArgumentEditor
from affidavit.integrations.frameworks.governance import GovernanceCore
from affidavit.integrations.frameworks.tools import is_write, once_per_request
from affidavit.integrations.openai_agents.errors import RequestErrors, ours_in

_Given: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
_INVOKER = "_affidavit_invoker"
_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.HostedMCPTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


def check_is_hosted(tool: Tool) -> None:
    """One that the provider runs is in the request, where the meter screens it."""
    if isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and not tool.executor):
        return
    raise refused(
        "a tool",
        "call.ungoverned",
        f"The {type(tool).__name__} {tool.name!r} would act on this machine without a record. Give "
        "the agent a function tool that does the same.",
    )


def invoker_of(tool: Tool) -> "Invoker | None":
    """Of a governed function tool."""
    return invoker_in(getattr(tool, "on_invoke_tool", None))


def invoker_in(on_invoke_tool: object) -> "Invoker | None":
    invoke = _unhandled(on_invoke_tool)
    owner, invoker = getattr(invoke, _INVOKER, (None, None))
    # `functools.wraps` hands the attribute on to a wrapper, whose own code isn't governed.
    return invoker if owner is invoke else None


def governed(tool: FunctionTool, core: GovernanceCore, agent: Agent[Any] | None) -> FunctionTool:
    """`agent` is the governed copy of the one that the tool runs, if it is from `as_tool`."""
    tool = copy.copy(tool)
    before = invoker_of(tool)
    inner = before.inner if before else _unhandled(tool.on_invoke_tool)
    if agent is not None:
        inner, tool._agent_instance = _rebound(inner, self=agent), agent
    if tool._mcp_tool_binding and "server" not in _cells(inner):
        raise _unfamiliar()
    invoker = Invoker(tool, core, inner)
    invoker.check_declaration()

    @wraps(inner)
    async def invoke(context: Any, arguments: str) -> Any:
        return await invoker.invoke(context, arguments)

    setattr(invoke, _INVOKER, (invoke, invoker))
    if isinstance(tool.on_invoke_tool, _FailureHandlingFunctionToolInvoker):
        tool.on_invoke_tool._invoke_tool_impl = invoke
    else:
        tool.on_invoke_tool = invoke
    if tool.timeout_seconds is not None and invoker.writes:
        tool.timeout_behavior = "raise_exception"
    return tool


@frozen
class Invoker:
    """Runs one governed function tool for each request of the model's."""

    tool: FunctionTool
    core: GovernanceCore
    inner: Callable[[Any, str], Awaitable[Any]]
    """Takes the model's arguments as text. Of a `function_tool`, it validates them first."""

    @property
    def name(self) -> str:
        return self.tool.qualified_name

    @property
    def runs_an_agent(self) -> bool:
        return self.tool._agent_instance is not None

    @property
    def function(self) -> Any:
        """The user's own code."""
        return self._validated or self.inner

    @property
    def writes(self) -> bool:
        if granted(self.function) is not None:
            return is_write(self.function)
        return not self._is_inline and self.core.table.writes(self.name)

    @property
    def _is_inline(self) -> bool:
        return self.runs_an_agent or self.core.table.is_inline(self.name)

    @property
    def _validated(self) -> Any:
        """The function of a `function_tool`."""
        cell = _cells(self.inner).get("the_func")
        return cell and cell.cell_contents

    @property
    def _takes_context(self) -> bool:
        schema = _cells(self.inner).get("schema")
        return bool(
            schema.cell_contents.takes_context if schema else not self.tool._mcp_tool_binding
        )

    def check_declaration(self) -> None:
        """Options that were given for this tool must not go unused."""
        is_declared, binding = self.core.table.is_declared, self.tool._mcp_tool_binding
        short = binding[1] if binding else self.tool.name
        if self.runs_an_agent and is_declared(self.name):
            why = f"{self.name!r} is an agent, whose calls are the step's own. Declare its tools"
        elif is_declared(short) and not is_declared(self.name):
            why = f"the model calls {short!r} by the name {self.name!r}. Declare it by that name"
        else:
            return self.core.table.check_parameters(self.name, self._validated)
        raise Refusal("option.invalid", f"tools= is not valid: {why}.")

    async def invoke(self, context: Any, arguments: str) -> Any:
        request = RequestErrors.of(context)
        try:
            writes = self.writes
            own = context.context if writes and self._takes_context else None
            with once_per_request(
                request, self.name, arguments, is_write=writes, context=own
            ) as asked:
                request.notes = asked.notes
                if not asked.is_answered:
                    asked.result = await self._run(request, context, arguments)
        except Exception as error:
            if (denial := ours_in(error)) is None:
                raise
            told = self.core.denial_text(denial, request.notes)
            # Like the SDK's own text for an error, it needn't fit the tool's output schema.
            setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)
            return told
        if not asked.notes:
            return asked.result
        setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)
        return _with_notes(asked.result, asked.notes)

    async def _run(self, request: RequestErrors, context: Any, arguments: str) -> Any:
        if self._is_inline and granted(self.function) is None:
            return await self.inner(context, arguments)
        if self._validated:
            call = partial(self._call_validated, request)
            inner = _rebound(self.inner, the_func=call, is_sync_function_tool=False)
            return await inner(context, arguments)
        if self.tool._mcp_tool_binding:
            with _recording_mcp_call(self._call_of, request):
                return await self.inner(context, arguments)
        shown = _parsed(arguments)

        def given(edit: dict[str, Any]) -> _Given:
            return (context, json.dumps(as_json(shown | edit)) if edit else arguments), {}

        return await self._call(request, shown, given)

    def _call_of(self, shown: dict[str, Any]) -> WrappedCall:
        def validate(edited: dict[str, Any]) -> Any:
            schema = _cells(self.inner).get("schema")
            if schema is None:
                return edited
            model = schema.cell_contents.params_pydantic_model
            return vars(model.model_validate(edited, by_name=True))

        return self.core.table.call_of(
            self.name, shown, ArgumentEditor(shown, lambda: self.tool.params_json_schema, validate)
        )

    async def _call_validated(self, request: RequestErrors, /, *args: Any, **kwargs: Any) -> Any:
        schema = _cells(self.inner)["schema"].cell_contents
        named = schema.signature.bind_partial(*args).arguments

        def given(edit: dict[str, Any]) -> _Given:
            positional = {name: edit.get(name, value) for name, value in named.items()}
            others = {name: edit.get(name, value) for name, value in kwargs.items()}
            return inspect.BoundArguments(schema.signature, OrderedDict(positional)).args, others

        shown = dict(list(named.items())[schema.takes_context :]) | kwargs
        return await self._call(request, shown, given)

    async def _call(
        self,
        request: RequestErrors,
        shown: dict[str, Any],
        given: Callable[[dict[str, Any]], _Given],
    ) -> Any:
        """`given` makes the function's arguments, with those that a person has edited."""
        function = self.function
        blocks = self._validated and not inspect.iscoroutinefunction(function)

        def run() -> Any:
            args, kwargs = given(call.editor.values())
            return function(*args, **kwargs)

        async def send() -> Any:
            return with_plain_text(await run())

        with request.calling(writes=self.writes):
            if own := granted(function):
                args, kwargs = given({})
                if not blocks:
                    return await function(*args, **kwargs)
                if granted(getattr(function, "__wrapped__", None)):  # A decorator of the user's.
                    return await asyncio.to_thread(function, *args, **kwargs)
                return await call_async(own.tool, (*own.receiver, *args), kwargs)
            call = self._call_of(shown)
            if blocks:
                return await call.in_thread(lambda: with_plain_text(run()))
            return await call.awaited(send)


def _with_notes(result: Any, notes: list[str]) -> Any:
    """What the model is to read: the result, and then the notes of an edit or a reuse."""
    if isinstance(text := agents.ItemHelpers._convert_tool_output(result), str):
        return "\n\n".join([text, *notes])
    parts = result if isinstance(result, list | tuple) else [result]
    return [*parts, *(agents.ToolOutputText(text=note) for note in notes)]


def _unhandled(on_invoke_tool: Any) -> Any:
    is_handled = isinstance(on_invoke_tool, _FailureHandlingFunctionToolInvoker)
    return on_invoke_tool._invoke_tool_impl if is_handled else on_invoke_tool


def _parsed(arguments: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(arguments or "{}"), dict):
            return parsed
    return {"input": arguments}


def _cells(function: Any) -> dict[str, CellType]:
    """The variables of one of the SDK's closures, which is where it keeps a tool's parts."""
    if not isinstance(function, FunctionType):
        return {}
    if not function.__globals__.get("__name__", "").startswith("agents."):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _unfamiliar() -> Refusal:
    return refused(
        "a tool",
        "call.ungoverned",
        "A tool's on_invoke_tool isn't the one that the SDK gave it, so it can't be governed. Give "
        "the tool as the SDK made it.",
    )


def _rebound(function: Any, **values: Any) -> Any:
    """A copy of such a closure with other values."""
    cells = _cells(function)
    if not values.keys() <= cells.keys():
        raise _unfamiliar()
    cells |= {name: CellType(value) for name, value in values.items()}
    made = FunctionType(function.__code__, function.__globals__, closure=tuple(cells.values()))
    vars(made).update(vars(function))
    return made


@frozen
class _McpCall:
    """Records the request to an MCP server that the SDK is about to make for a tool."""

    call_for: Callable[[dict[str, Any]], WrappedCall]
    request: RequestErrors

    async def call(self, call_tool: Any, name: str, arguments: dict[str, Any], **meta: Any) -> Any:
        _mcp_call.set(None)  # This task is the request's own.
        server = getattr(call_tool, "__self__", None)
        if isinstance(server, servers._MCPServerWithClientSession):
            # Inside a write, this complaint to the model would leave its outcome unknown.
            server._validate_required_parameters(name, arguments)
        call = self.call_for(arguments)

        async def send() -> Any:
            token = _unsent.set([name] if call.writes else None)
            try:
                result = await call_tool(name, arguments | call.editor.values(), **meta)
            finally:
                _unsent.reset(token)
            dumped = result.model_dump(mode="json", by_alias=True, exclude_unset=True)
            if call.writes and dumped.get("isError"):
                raise NoAnswer(f"The server answered with an error: {dumped['content']!r:.300}")
            return dumped

        with self.request.calling(writes=call.writes):
            answer = await call.awaited(send)
        return _as_result(answer)


_mcp_call: ContextVar[_McpCall | None] = ContextVar("affidavit_mcp_call", default=None)

_unsent: ContextVar[list[str] | None] = ContextVar("affidavit_unsent", default=None)
"""Within a write, its name until it has been sent. The SDK's tasks share the list."""


@contextmanager
def _recording_mcp_call(
    call_for: Callable[[dict[str, Any]], WrappedCall], request: RequestErrors
) -> Iterator[None]:
    token = _mcp_call.set(_McpCall(call_for, request))
    try:
        yield
    finally:
        _mcp_call.reset(token)


def _as_result(answer: Any) -> CallToolResult:
    """A person, `reconcile` or `simulate` may give just what the model is to read."""
    if not (isinstance(answer, dict) and isinstance(answer.get("content"), list)):
        text = answer if isinstance(answer, str) else json.dumps(as_json(answer))
        answer = {"content": [{"type": "text", "text": text}]}
    return CallToolResult.model_validate(answer)


def install_mcp_hooks() -> None:
    """Have the SDK's MCP requests recorded, and a write sent only once whatever it retries."""
    start = vars(util)["_start_if_active"]
    attempt = servers._MCPServerWithClientSession._call_tool_with_session

    def start_recorded(call_tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if invocation := _mcp_call.get():
            call_tool = partial(invocation.call, call_tool)
        return start(call_tool, *args, **kwargs)

    @wraps(attempt)
    async def attempt_once(*args: Any, **kwargs: Any) -> Any:
        if (unsent := _unsent.get()) is not None:
            if not unsent:
                # The one error that ends each of the SDK's retry loops.
                raise servers._MCPToolDefinitionError("The write got no answer, and isn't resent.")
            unsent.clear()
        return await attempt(*args, **kwargs)

    vars(util)["_start_if_active"] = start_recorded
    servers._MCPServerWithClientSession._call_tool_with_session = attempt_once  # type: ignore[method-assign]
