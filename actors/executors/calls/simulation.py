"""What a dry run does in place of a tool."""

import inspect
from collections.abc import Callable, Mapping
from types import GenericAlias
from typing import Any

import anyio

from affidavit.actors.executors.bound_call import BoundCall
from affidavit.actors.mail.channels import Snapshot
from affidavit.actors.mail.messages import Simulators
from affidavit.contracts.calls import ToolError
from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.values.codec import write
from affidavit.contracts.values.samples import sample_of


def simulation(bound: BoundCall, simulators: Simulators, limits: Limits) -> Callable[[], Any]:
    """The async work that stands in for a call. Secrets stay references.

    All that can go wrong does so inside the work, where it fails the call and not an actor.
    """
    tool = bound.tool
    simulator = simulators.get(tool.spec.name, tool.simulate)

    async def work() -> Any:
        if callable(simulator):
            result = await _called(simulator, asked_for(simulator, bound.values()))
        elif simulator is not None:
            result = simulator.copy()
        else:
            result = _sample(tool)
        # Were it found unstorable any later, a simulated write would have an unknown outcome.
        returns = tool.function.returns
        annotation = GenericAlias(list, returns) if tool.streams else returns
        write(result, annotation, path="result", limits=limits)
        return result

    return work


async def _called(simulator: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    def call() -> tuple[Any]:
        """In a tuple, because trio refuses a coroutine as a thread's result."""
        result = simulator(**values)
        return (list(result) if inspect.isgenerator(result) else result,)

    if inspect.iscoroutinefunction(simulator):
        return await simulator(**values)
    (result,) = await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
    if inspect.isasyncgen(result):
        return [chunk async for chunk in result]
    return await result if inspect.isawaitable(result) else result


def _sample(tool: Tool) -> Any:
    try:
        sample = sample_of(tool.function.returns)
    except Exception as error:
        name = tool.spec.name
        raise ToolError(
            f"Give tool {name!r} a simulator: its type has no plain value ({error}). "
            f"Name it in simulators={{{name!r}: RESULT}}."
        ) from None
    return [sample] if tool.streams else sample


def asked_for(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A built-in such as `dict`, which names no parameter.
        return {}
    takes_rest = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in values.items() if takes_rest or name in parameters}


def simulated_answer(
    name: str, values: Mapping[str, Any], simulators: Simulators, sample: Any
) -> Any:
    """For `ctx.ask` or `ctx.receive`: the simulator of that name, else the sample."""
    simulator = simulators.get(name, sample)
    if isinstance(simulator, Snapshot):
        return simulator.copy()
    return simulator(**asked_for(simulator, values)) if callable(simulator) else simulator
