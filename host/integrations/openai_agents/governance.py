"""`Governance`: copies of the SDK's agents that run under their step."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from agents import Agent, FunctionTool, Handoff, RunContextWrapper, Tool
from agents.sandbox import SandboxAgent

from affidavit.actors.executors.step_api import Step, refused
from affidavit.contracts.refusals import Refusal
from affidavit.integrations.frameworks.governance import GovernanceCore
from affidavit.integrations.frameworks.tools import Declarations
from affidavit.integrations.openai_agents import errors, hooks, sessions, tools
from affidavit.integrations.prices import Prices

A = TypeVar("A", bound=Agent[Any])


class Governance:
    """List it in the step's `tools=`, once `agent` has been given the step's agents.

    `tools` maps the name of a tool that isn't an `af.tool` to its effect, to the options that
    `af.tool` would take, or to "inline". Any other such tool is a write. `name` begins the names
    of the model calls. With `on_denial="continue"`, the model is told of a denial and goes on.
    """

    __affidavit_needs_asyncio__ = True

    def __init__(
        self,
        *,
        tools: Declarations | None = None,
        prices: Prices | None = None,
        name: str = "agents",
        on_denial: str = "stop",
    ) -> None:
        core = GovernanceCore(hooks.FRAMEWORK, name, tools, prices, on_denial)
        self._governance = hooks.AgentGovernance(core, sessions.SessionCalls(name))
        self._agents: list[Agent[Any]] = []

    @property
    def __affidavit_tools__(self) -> tuple[Callable[..., Any], ...]:
        core = self._governance.core
        found = [one for a in self._agents for t in a.tools if (one := tools.invoker_of(t))]
        for invoker in found:
            if not invoker.runs_an_agent:
                core.table.register(invoker.name, invoker.function)
        if self._agents and not any(agent.mcp_servers for agent in self._agents):
            core.table.check_names({invoker.name for invoker in found})
        return (*core.tools, *self._governance.session_calls.tools)

    def agent(self, agent: A) -> A:
        """A governed copy, with copies of the agents that it hands off to or has as tools."""
        if not isinstance(agent, Agent):
            raise Refusal("option.invalid", f"agent() takes an Agent, not {agent!r:.80}.")
        if hooks.governance_of(agent) not in (None, self._governance):
            raise Refusal(
                "option.invalid",
                f"Agent {agent.name!r} has another Governance already. Give agent() the original.",
            )
        copies: dict[int, Any] = {}
        governed: A = self._copy(agent, copies)
        if Step.here() is None:
            # An agent made inside a step comes too late for any step's tools=, and would leak.
            self._agents += copies.values()
        return governed

    def _copy(self, agent: A, copies: dict[int, A]) -> A:
        if hooks.governance_of(agent):
            return agent
        if id(agent) in copies:
            return copies[id(agent)]
        if isinstance(agent, SandboxAgent):
            raise refused(
                "an agent",
                "call.ungoverned",
                f"What {agent.name!r} does in its sandbox can't be recorded. Run it from a tool of "
                'your own, declared with effect="write".',
            )
        # Unlike `clone`, this runs no code of a subclass, and keeps what it set in `__init__`.
        governed = copies[id(agent)] = copy.copy(agent)
        vars(governed).update({k: list(v) for k, v in vars(agent).items() if type(v) is list})
        vars(governed)[hooks.ATTRIBUTE] = self._governance
        governed.tools = [self._tool(tool, copies) for tool in agent.tools]
        governed.handoffs = [self._handoff(handoff, copies) for handoff in agent.handoffs]
        return governed

    def _tool(self, tool: Tool, copies: dict[int, Any]) -> Tool:
        if not isinstance(tool, FunctionTool):
            tools.check_is_hosted(tool)
            return tool
        inner = tool._agent_instance
        return tools.governed(tool, self._governance.core, inner and self._copy(inner, copies))

    def _handoff(self, handoff: Any, copies: dict[int, Any]) -> Any:
        if not isinstance(handoff, Handoff):
            return self._copy(handoff, copies)
        target: Any = handoff._agent_ref and handoff._agent_ref()
        known = target and self._copy(target, copies)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Any:
            chosen = await handoff.on_invoke_handoff(context, arguments)
            return known if chosen is target else chosen

        governed = copy.copy(handoff)
        governed.on_invoke_handoff = invoke
        if known:
            governed._agent_ref = weakref.ref(known)
        if handler := handoff.failure_error_function:
            governed.failure_error_function = errors.passing_ours_on(handler)
        return governed


hooks.install()
