"""Every tool that a pydantic-ai agent can call, run as a recorded call."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelRetry, RunContext, ToolReturn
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

from affidavit.contracts.calls import Denied, ToolError
from affidavit.contracts.class_names import stored_as
from affidavit.contracts.refusals import Refusal
from affidavit.flows.tools import granted
from affidavit.integrations.frameworks.calls import (
    NoAnswer,
    WrappedCall,
    uncancellable,
    with_plain_text,
)
from affidavit.integrations.frameworks.edits import ArgumentEditor
from affidavit.integrations.frameworks.governance import GovernanceCore
from affidavit.integrations.frameworks.tools import is_write, once_per_request

_OUTCOME = "pydantic_ai"
"""In a recorded result, what pydantic-ai needs besides the value, which is then at `_VALUE`."""
_VALUE = "value"
_BOOKKEEPING = (
    "pydantic_ai.toolsets._tool_search",
    "pydantic_ai.toolsets._deferred_capability_loader",
)
"""Where the tools are that only reveal other tools."""


@stored_as("affidavit.integrations.pydantic_ai", "Declined")
class Declined(ToolError):
    """How `ModelRetry` and `ToolFailed` are recorded: as a call that failed and did nothing."""

    outcome: dict[str, Any]


@dataclass
class GovernedToolset(WrapperToolset[Any]):
    core: GovernanceCore
    unit_scope: Callable[[RunContext[Any]], AbstractContextManager[RunContext[Any]]]

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        table, source = self.core.table, _source(tool)
        function, call = _function(source), None
        is_own_code = table.is_inline(name) or type(source.toolset).__module__ in _BOOKKEEPING
        if granted(function) is None and not is_own_code:
            self._check_renamed(name, source)
            call = table.call_of(name, tool_args, _editor(tool, tool_args, ctx))
        writes = call.writes if call else is_write(function)
        _check_timeout(name, tool, writes=writes)
        key = ctx.run_id, ctx.run_step, ctx.tool_call_id, name
        notes: list[str] = []
        try:
            deps = ctx.deps if writes and _takes_context(source) else None
            with (
                once_per_request(key, name, tool_args, is_write=writes, context=deps) as request,
                _errors_with(notes := request.notes),
            ):
                if request.is_answered:
                    pass
                elif call is None:
                    request.result = await self.wrapped.call_tool(name, tool_args, ctx, tool)
                else:
                    request.result = await self._record(call, name, tool_args, ctx, tool)
        except (Denied, Refusal) as denial:
            return self.core.denial_text(denial, notes)
        return _with_notes(request.result, notes) if notes else request.result

    async def _record(
        self,
        call: WrappedCall,
        name: str,
        tool_args: dict[str, Any],
        ctx: RunContext[Any],
        tool: ToolsetTool[Any],
    ) -> Any:
        async def run() -> Any:
            with self.unit_scope(ctx) as inside:
                given = tool_args | call.editor.values()
                return await _outcome(call, self.wrapped.call_tool(name, given, inside, tool))

        def send() -> Coroutine[Any, Any, Any]:
            return uncancellable(run()) if call.writes and _blocks(_source(tool)) else run()

        error = None
        with unit_bodies_run_here() as run_here:
            try:
                recorded = await call.awaited(send)
            except Declined as declined:
                recorded, error = declined.outcome, declined.__cause__
        if not _is_outcome(recorded):
            return recorded
        outcome = JSON_CODEC.load(CallToolResult, recorded[_OUTCOME])
        await apply_unit_side_effects(ctx, tool_call_side_effects(outcome), run_here=run_here)
        if isinstance(error, ModelRetry | ToolFailed):
            raise error
        return recorded[_VALUE] if _VALUE in recorded else unwrap_tool_call_result(outcome)

    def _check_renamed(self, name: str, source: ToolsetTool[Any]) -> None:
        table = self.core.table
        original = getattr(source, "original_name", None) or source.tool_def.name
        if table.is_declared(original) and not table.is_declared(name):
            raise Refusal(
                "option.invalid",
                f"tools= declares {original!r}, but the model calls it {name!r}, so it was not "
                "run. Declare it by that name.",
            )


def _editor(tool: ToolsetTool[Any], given: dict[str, Any], ctx: RunContext[Any]) -> ArgumentEditor:
    return ArgumentEditor(
        given,
        lambda: tool.tool_def.parameters_json_schema,
        lambda edited: tool.args_validator.validate_python(edited, context=ctx.validation_context),
    )


def _with_notes(result: Any, notes: list[str]) -> Any:
    """What the model is to read: the result, and then the notes of an edit or a reuse."""
    if isinstance(result, ToolReturn):
        return replace(result, return_value=_with_notes(result.return_value, notes))
    if isinstance(result, str):
        return "\n\n".join([result, *notes])
    return [*result, *notes] if isinstance(result, list) else [result, *notes]


@contextmanager
def _errors_with(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except (ModelRetry, ToolFailed) as error:
        error.message = _with_notes(error.message, notes)
        raise


async def _outcome(call: WrappedCall, running: Awaitable[Any]) -> Any:
    """The value is kept from pydantic-ai's own codec, which would give it back as JSON data."""
    returned, raised = {}, None

    async def checked() -> None:
        nonlocal raised
        try:
            returned[_VALUE] = with_plain_text(await running)
        except (ModelRetry, ToolFailed) as error:
            call.check_nothing_happened(raised := error, ModelRetry, ToolFailed)
            raise
        except ValidationError as error:
            # The model would be told to try again, but it may be the reply that didn't parse.
            if call.writes:
                raise NoAnswer(str(error)) from error
            raise

    dumped = JSON_CODEC.dump(CallToolResult, await record_tool_call_result(checked()))
    if raised is not None:
        declined = Declined(dumped["message"])
        declined.outcome = {_OUTCOME: dumped}
        raise declined from raised
    extras = [key for key, value in dumped.items() if value and key not in ("kind", "result")]
    if returned and not extras and not _is_outcome(returned[_VALUE]):
        return returned[_VALUE]
    return {_OUTCOME: dumped, **returned}


def _is_outcome(recorded: Any) -> bool:
    return (
        isinstance(recorded, dict)
        and _OUTCOME in recorded
        and recorded.keys() <= {_OUTCOME, _VALUE}
    )


def _source(tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
    while (inner := getattr(tool, "source_tool", None)) is not None:
        tool = inner
    return tool


def _function(source: ToolsetTool[Any]) -> object:
    if not isinstance(source, FunctionToolsetTool):
        return None
    return getattr(getattr(source.call_func, "__self__", None), "function", None)


def _takes_context(source: ToolsetTool[Any]) -> bool:
    owner = getattr(getattr(source, "call_func", None), "__self__", None)
    return bool(getattr(owner, "takes_ctx", False))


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
