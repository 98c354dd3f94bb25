"""`Governance`: makes the governed copies of a graph, its chat models and its tools."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel._read import DEFAULT_BOUND, PregelNode

from affidavit.contracts.refusals import Refusal
from affidavit.integrations.frameworks.governance import GovernanceCore
from affidavit.integrations.frameworks.tools import Declarations
from affidavit.integrations.langgraph import checkpointer
from affidavit.integrations.langgraph.chat import governed_model
from affidavit.integrations.langgraph.graphs import governed_graph
from affidavit.integrations.langgraph.nodes import GovernedNode, governed_writer
from affidavit.integrations.langgraph.tools import governed_tool, tell_of_edits_after_errors
from affidavit.integrations.prices import Prices

M = TypeVar("M", bound=Runnable[Any, Any])
G = TypeVar("G", bound=Pregel[Any, Any, Any, Any])


class Governance:
    """List it in the step's `tools=`, after the graph has been through `graph`.

    `tools` maps the name of a tool that isn't an `af.tool` to its effect, to the options that
    `af.tool` would take, or to "inline". Any other such tool is a write. `name` begins the names
    of the model calls. With `on_denial="continue"`, a denial is the tool's result.
    """

    __affidavit_needs_asyncio__ = True

    def __init__(
        self,
        *,
        tools: Declarations | None = None,
        prices: Prices | None = None,
        name: str = "graph",
        on_denial: str = "stop",
    ) -> None:
        self._core = GovernanceCore("langgraph", name, tools, prices, on_denial)
        self._table, self._calls = self._core.table, self._core.calls
        self._names: set[str] = set()

    @property
    def __affidavit_tools__(self) -> tuple[Callable[..., Any], ...]:
        if self._names:
            self._table.check_names(self._names)
        return (*self._core.tools, *checkpointer.TOOLS)

    def model(self, model: M) -> M:
        """A copy of a chat model, bound to tools or not, whose requests are recorded calls."""
        if isinstance(model, RunnableBinding):
            return model.model_copy(update={"bound": self.model(model.bound)})
        if not isinstance(model, BaseChatModel):
            raise Refusal(
                "option.invalid",
                f"A {type(model).__name__} is not a chat model. Govern the model first, and then "
                "add structured output, retries or fallbacks to the copy.",
            )
        return governed_model(model, self._calls)

    def tools(self, tools: Iterable[BaseTool | Callable[..., Any]]) -> list[BaseTool]:
        """Governed copies, for tools that a node calls itself. `graph` finds a `ToolNode`'s."""
        given = [tool if isinstance(tool, BaseTool) else as_tool(tool) for tool in tools]
        self._names.update(tool.name for tool in given)
        return [governed_tool(tool, self._core) for tool in given]

    def graph(self, graph: G) -> G:
        """A copy of a compiled graph that runs no ungoverned tool or model, and no write twice."""
        if not isinstance(graph, Pregel):
            raise Refusal(
                "option.invalid",
                f"A {type(graph).__name__} is not a compiled graph. Pass builder.compile().",
            )
        return governed_graph(graph, {name: self._node(name, n) for name, n in graph.nodes.items()})

    def _node(self, name: str, node: PregelNode) -> PregelNode:
        if isinstance(node.bound, GovernedNode):
            return node
        changes: dict[str, Any] = {"writers": [governed_writer(name, w) for w in node.writers]}
        if node.bound is not DEFAULT_BOUND:
            changes["bound"] = GovernedNode(name, self._inside(node.bound))
        return node.copy(changes)

    def _inside(self, bound: Runnable[Any, Any]) -> Runnable[Any, Any]:
        if isinstance(bound, Pregel):
            return self.graph(bound)
        if not isinstance(bound, ToolNode):
            return bound
        node = copy.copy(bound)
        node.func, node.afunc = node._func, node._afunc
        node._tools_by_name = {tool.name: tool for tool in self.tools(bound.tools_by_name.values())}
        tell_of_edits_after_errors(node)
        return node
