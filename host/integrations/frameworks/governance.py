"""What the frameworks' `Governance` classes share, and when ungoverned code is refused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from affidavit.actors.executors.step_api import Step, refused
from affidavit.contracts.calls import Denied
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Effect
from affidavit.integrations.frameworks.tools import SEND, Declarations, ToolTable
from affidavit.integrations.meter.calls import ModelCalls
from affidavit.integrations.meter.meter import Meter
from affidavit.integrations.own_tools import tool_of
from affidavit.integrations.prices import Prices, checked

_frameworks: WeakKeyDictionary[Tool, str] = WeakKeyDictionary()
_exempt = ContextVar("affidavit_exempt", default=False)
_MASKED = "The call was not sent, since its arguments hold a secret or the mask of one."


class GovernanceCore:
    """A `Governance`'s model calls, its table of tools, and what it does with a denial."""

    def __init__(
        self,
        framework: str,
        name: str,
        tools: Declarations | None,
        prices: Prices | None,
        on_denial: str,
    ) -> None:
        self.name = name
        self.table = ToolTable(name, tools)
        self.calls = ModelCalls.of_a_framework(name, Meter(checked(prices), self.table.inline))
        self._stops = chosen("on_denial", on_denial, ("stop", "continue")) == "stop"
        _frameworks[tool_of(self.calls.tools[0])] = framework

    @property
    def tools(self) -> tuple[Callable[..., Any], ...]:
        return (*self.calls.tools, *self.table.tools)

    def denial_text(self, denial: Denied | Refusal, notes: Sequence[str]) -> str:
        """The text that the model gets for a denied call, if `on_denial` is "continue".

        Otherwise this raises the denial. It raises every refusal too, except that of a secret in
        the arguments, which the model can leave out. The request's `notes` come first, since the
        reason for denying an edited call is about the edited arguments.
        """
        if self._stops or (isinstance(denial, Refusal) and denial.code != "call.masked"):
            raise denial
        return "\n\n".join([*notes, str(denial) if isinstance(denial, Denied) else _MASKED])


def must_be_governed(framework: str) -> bool:
    """Whether an ungoverned agent, graph or model of that framework is to be refused here.

    It is in a step that lists its `Governance`, and in a framework's own tools there. What an
    `af.tool` or a tool declared "model" does inside itself is covered by its own effect and cost.
    """
    step = Step.here()
    if step is None or (step.in_call and not _is_watched(step.calling)):
        return False
    return any(_frameworks.get(tool) == framework for tool in step.tools)


def _is_watched(tool: Tool | None) -> bool:
    """Whether `tool` wraps a framework's own tool, inside which models must be governed too."""
    if tool is None or tool.spec.effect is Effect.MODEL or _exempt.get():
        return False
    return SEND in tool.spec.unrecorded


@contextmanager
def exempt() -> Iterator[None]:
    """Allow ungoverned models in this block: code that a call runs, but no model asked for."""
    token = _exempt.set(True)
    try:
        yield
    finally:
        _exempt.reset(token)


def in_a_call() -> bool:
    step = Step.here()
    return step is not None and step.in_call


def ungoverned(what: str, message: str) -> Refusal:
    """The recorded refusal of an agent, graph, model or tool that isn't governed."""
    if in_a_call():
        message += ' Declare the tool around it "inline", or "model" to leave it ungoverned.'
    return refused(what, "call.ungoverned", message)
