"""Where the SDK's runner meets a governed agent, or is refused one that isn't.

The SDK has no hook that every run passes, so this wraps the functions that they all call. For an
ungoverned agent outside a step that lists a `Governance`, the wrappers do nothing.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

from agents import Agent, FunctionTool, RunState, run, tool
from agents.exceptions import InputGuardrailTripwireTriggered, ModelBehaviorError
from agents.models.openai_responses import OpenAIResponsesWSModel
from agents.run_internal import guardrails, run_loop, tool_execution, turn_resolution
from attrs import frozen

from affidavit.actors.executors.step_api import Step
from affidavit.integrations.clients.http import GovernedHttp
from affidavit.integrations.frameworks.governance import (
    GovernanceCore,
    in_a_call,
    must_be_governed,
    ungoverned,
)
from affidavit.integrations.openai_agents import errors, models, tools
from affidavit.integrations.openai_agents.sessions import BufferedSession, SessionCalls

FRAMEWORK = "openai-agents"
ATTRIBUTE = "_affidavit_governance"


@frozen(eq=False)
class AgentGovernance:
    """The parts of its `Governance` that a governed agent carries."""

    core: GovernanceCore
    session_calls: SessionCalls


def governance_of(agent: object) -> AgentGovernance | None:
    governance = getattr(agent, ATTRIBUTE, None)
    return governance if isinstance(governance, AgentGovernance) else None


def install() -> None:
    _wrap(run.AgentRunner, "run", _run)
    _wrap(run.AgentRunner, "run_streamed", _run_streamed)
    _wrap(run, "start_streaming", _start_streaming)
    _wrap(run_loop, "get_model", _get_model)
    for module in (run_loop, turn_resolution):
        _wrap(module, "get_all_tools", _get_all_tools)
    _wrap(turn_resolution, "execute_tools_and_side_effects", _act_on_reply)
    for module in (tool, tool_execution):
        _wrap(module, "maybe_invoke_function_tool_failure_error_function", _text_for_error)
    _wrap(tool._FailureHandlingFunctionToolInvoker, "__call__", _invoke_tool)
    for model in (*models.ON_THE_OPENAI_SDK, OpenAIResponsesWSModel):
        _wrap(model, "_fetch_response", _fetch_response)
    tools.install_mcp_hooks()


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    inner = getattr(owner, name)

    def plain(*args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await around(inner, *args, **kwargs)

    setattr(owner, name, wraps(inner)(awaited if inspect.iscoroutinefunction(inner) else plain))


def _checked(agent: Agent[Any]) -> AgentGovernance | None:
    if governance := governance_of(agent):
        Step.required(f"The governed agent {agent.name!r}")
    elif must_be_governed(FRAMEWORK):
        raise _ungoverned(f"Agent {agent.name!r}", "Use the copy that governance.agent() returns")
    return governance


def _ungoverned(what: str, advice: str) -> Exception:
    message = f"{what} isn't governed, so it was not run. {advice}."
    return ungoverned("an agent, model or tool", message)


def _prepare_run(agent: Agent[Any], given: object, options: dict[str, Any]) -> bool:
    """Whether the run is governed. If so, its session in `options` is now buffered."""
    resumed = given._current_agent if isinstance(given, RunState) else None
    governance = _checked(resumed or agent)
    if governance and options.get("session") is not None:
        options["session"] = BufferedSession(options["session"], governance.session_calls)
    return governance is not None


async def _run_and_save(inner: Any, *args: Any, **options: Any) -> Any:
    session = options.get("session")
    async with session.saving() if isinstance(session, BufferedSession) else nullcontext():
        with errors.unwrapped():
            return await inner(*args, **options)


def _run(inner: Any, runner: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
    if _prepare_run(starting_agent, input, options):
        return _run_and_save(inner, runner, starting_agent, input, **options)
    return inner(runner, starting_agent, input, **options)


def _run_streamed(inner: Any, runner: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
    _prepare_run(starting_agent, input, options)
    return inner(runner, starting_agent, input, **options)


def _start_streaming(inner: Any, **options: Any) -> Any:
    """The stream's reader waits for this, so the session is saved by the time the events end."""
    if governance_of(options["streamed_result"].current_agent):
        return _run_and_save(inner, **options)
    return inner(**options)


def _get_model(inner: Any, agent: Agent[Any], config: Any) -> Any:
    governance = _checked(agent)
    model = inner(agent, config)
    return models.governed(model, governance.core.calls) if governance else model


async def _get_all_tools(inner: Any, agent: Agent[Any], context: Any) -> Any:
    governance = _checked(agent)
    found = await inner(agent, context)
    return [_governed_tool(one, governance.core) for one in found] if governance else found


async def _act_on_reply(inner: Any, **options: Any) -> Any:
    """The SDK lets tools race parallel input guardrails, which a wait for approval would cut."""
    gate = guardrails._input_guardrail_tool_gate.get()
    if gate and gate.task and governance_of(options["bindings"].public_agent):
        await asyncio.wait([gate.task])
        if gate.rejection is not None:
            raise InputGuardrailTripwireTriggered(gate.rejection)
        gate.task.result()
    return await inner(**options)


def _governed_tool(one: Any, core: GovernanceCore) -> Any:
    """Those of MCP servers are made anew for each turn."""
    if not isinstance(one, FunctionTool):
        tools.check_is_hosted(one)
    elif tools.invoker_of(one) is None:
        if not one._mcp_tool_binding:
            raise _ungoverned(f"Tool {one.name!r}", "Add it before calling governance.agent()")
        return tools.governed(one, core, None)
    return one


async def _text_for_error(inner: Any, *, function_tool: Any, context: Any, error: Any) -> Any:
    """The text that the model gets for a tool's error, or `None` to have the SDK raise it."""
    if tools.invoker_of(function_tool):
        is_stop = not isinstance(error, Exception)  # The runtime cancels a step that must wait.
        if is_stop or errors.ours_in(error) or not errors.may_reach_model(context):
            return None
    elif not errors.may_reach_model(context) and not isinstance(error, ModelBehaviorError):
        return None  # A `function_tool` that the code of a governed write has wrapped.
    text = await inner(function_tool=function_tool, context=context, error=error)
    request = errors.RequestErrors.kept_on(context)
    return "\n\n".join([text, *request.notes]) if request and isinstance(text, str) else text


def _invoke_tool(inner: Any, invoker: Any, *args: Any, **kwargs: Any) -> Any:
    if must_be_governed(FRAMEWORK) and not in_a_call() and tools.invoker_in(invoker) is None:
        name = getattr(invoker._function_tool, "name", "")
        raise _ungoverned(f"Tool {name!r}", "Give it to a governed agent")
    return inner(invoker, *args, **kwargs)


def _fetch_response(inner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    is_metered = isinstance(getattr(model._client, "_client", None), GovernedHttp)
    if must_be_governed(FRAMEWORK) and not is_metered:
        raise _ungoverned(f"The model {model.model!r}", "Give it to a governed agent")
    return inner(model, *args, **kwargs)
