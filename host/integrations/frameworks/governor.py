"""What each framework's `Governance` is made of."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from affidavit.actors.executors.access import Step
from affidavit.contracts.calls import Denied
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.plans.program import Tool
from affidavit.integrations.frameworks.roster import Declarations, Roster
from affidavit.integrations.meter.calls import ModelCalls
from affidavit.integrations.meter.meter import Meter
from affidavit.integrations.own_tools import tool_of
from affidavit.integrations.prices import Prices, checked

_frameworks: WeakKeyDictionary[Tool, str] = WeakKeyDictionary()


class Governor:
    def __init__(
        self,
        framework: str,
        name: str,
        tools: Declarations | None,
        prices: Prices | None,
        on_denial: str,
    ) -> None:
        self.name = name
        self.roster = Roster(name, tools)
        self.calls = ModelCalls.of_a_framework(name, Meter(checked(prices), self.roster.inline))
        self._stops = chosen("on_denial", on_denial, ("stop", "continue")) == "stop"
        _frameworks[tool_of(self.calls.tools[0])] = framework

    @property
    def tools(self) -> tuple[Callable[..., Any], ...]:
        return (*self.calls.tools, *self.roster.tools)

    def told_of(self, denial: Denied) -> str:
        """What the model gets as the denied tool's result. By default the denial is raised."""
        if self._stops:
            raise denial
        return str(denial)


def must_be_governed(framework: str) -> bool:
    """Whether this is the own code of a step that lists that framework's `Governance`.

    What a tool does inside itself is covered by its own effect and cost.
    """
    step = Step.here()
    if step is None or step.in_call:
        return False
    return any(_frameworks.get(tool) == framework for tool in step.tools)
