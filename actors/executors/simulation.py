"""What a dry run does in place of a tool."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from affidavit.actors.executors.binding import Bound
from affidavit.contracts.calls import ToolError
from affidavit.contracts.record.calls import ASK
from affidavit.contracts.values.samples import sample_of


def simulation(bound: Bound, simulators: Mapping[str, Any]) -> tuple[Callable[[], Any], bool]:
    """The work that stands in for a call, and whether it is async. Secrets stay references."""
    tool = bound.tool
    simulator = simulators.get(tool.spec.name, tool.simulate)
    if callable(simulator):
        values = asked_for(simulator, bound.values())
        return lambda: simulator(**values), inspect.iscoroutinefunction(simulator)

    async def constant() -> Any:
        if simulator is not None or tool.spec.name in simulators:
            return simulator
        try:
            sample = sample_of(tool.function.returns)
        except Exception as error:
            advice = f"Give tool {tool.spec.name!r} a simulator: its type has no plain value"
            raise ToolError(f"{advice} ({error}).") from None
        return [sample] if tool.streams else sample

    return constant, True


def asked_for(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_rest = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in values.items() if takes_rest or name in parameters}


def simulated_answer(values: Mapping[str, Any], simulators: Mapping[str, Any]) -> Any:
    """For `ctx.ask`: the simulator of that name, else the first choice, else no text."""
    simulator = simulators.get(ASK, next(iter(values["choices"] or ()), ""))
    return simulator(**asked_for(simulator, values)) if callable(simulator) else simulator
