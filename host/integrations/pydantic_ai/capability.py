"""`Governance`: the capability that puts a pydantic-ai agent under its step.

pydantic-ai has no hook that every agent passes, so this wraps the two functions that they all call.
Outside a step that lists a `Governance`, the wrappers do nothing.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from pydantic_ai import Agent, RunContext, direct
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    CapabilityOperationId,
    DurabilityEngineSpec,
    DurableOperationId,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
    WorkspaceCall,
)
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from pydantic_core import to_jsonable_python

from affidavit.actors.executors.step_api import Step, refused
from affidavit.integrations.frameworks.governance import (
    GovernanceCore,
    exempt,
    must_be_governed,
    ungoverned,
)
from affidavit.integrations.frameworks.tools import Declarations, ToolTable
from affidavit.integrations.prices import Prices
from affidavit.integrations.pydantic_ai.model import governed, is_governed, steady
from affidavit.integrations.pydantic_ai.toolset import GovernedToolset

FRAMEWORK = "pydantic-ai"


def _refuse_ungoverned_agents(governance: type) -> None:
    def has_it(agent: Agent[Any, Any], options: dict[str, Any]) -> bool:
        found: list[object] = []
        for capability in (agent.root_capability, *(options.get("capabilities") or ())):
            getattr(capability, "apply", lambda _: None)(found.append)
        return any(isinstance(capability, governance) for capability in found)

    Agent.iter = _guarded(  # type: ignore[method-assign]
        Agent.iter,
        lambda agent, *_, **options: has_it(agent, options),
        "An agent without the capability Governance was not run. Add it to its capabilities=.",
    )
    direct._prepare_model = _guarded(
        direct._prepare_model,
        lambda model, *_, **__: is_governed(model),
        "A direct request to a model isn't governed, so it was not sent. Make it from an agent "
        'that has the capability Governance, or from a tool with effect="model".',
    )


def _guarded(function: Any, is_allowed: Callable[..., bool], message: str) -> Any:
    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if must_be_governed(FRAMEWORK) and not is_allowed(*args, **kwargs):
            raise ungoverned("an agent or model", message)
        return function(*args, **kwargs)

    return guarded


class Operations(JournalCallableOperationBackend[None]):
    """Runs other capabilities' durable operations, such as a workspace's, as recorded calls."""

    def __init__(self, agent_name: str, table: ToolTable) -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=agent_name, config=config)
        self._table = table

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        # Models and tools are wrapped directly, so nothing else is ever bound to this backend.
        assert isinstance(operation_id, CapabilityOperationId)
        name = f"{operation_id.capability_id}.{operation_id.operation}"
        if self._table.is_inline(name):
            return await body()

        async def send() -> object:
            with exempt():
                return await body()

        given = cache_key[0] if isinstance(cache_key[0], WorkspaceCall) else cache_key[1]
        call = self._table.call_of(name, steady(to_jsonable_python(given, bytes_mode="base64")))
        return await call.awaited(send)


class Governance(BaseDurabilityCapability[Any]):
    """List it in the agent's `capabilities=` and in the step's `tools=`. Agents can share one.

    `tools` maps the name of a tool that isn't an `af.tool` to its effect, to the options that
    `af.tool` would take, or to "inline". Any other such tool is a write. `name` begins the names
    of the model calls. With `on_denial="continue"`, the model is told of a denial and goes on.
    """

    __affidavit_needs_asyncio__ = True

    engine_spec = DurabilityEngineSpec(
        engine_name="Affidavit",
        durable_unit_noun="call",
        durable_container_noun="step",
        codec=JSON_CODEC,
        # The base class would need an id on every toolset, and would miss those added later.
        wrapped_toolset_kinds=frozenset(),
    )

    def __init__(
        self,
        *,
        tools: Declarations | None = None,
        prices: Prices | None = None,
        name: str = "agent",
        on_denial: str = "stop",
    ) -> None:
        super().__init__(name=name)
        # Each agent gets a shallow copy of this object, so these are shared with them all.
        self._core = GovernanceCore(FRAMEWORK, name, tools, prices, on_denial)
        self._table, self._calls = self._core.table, self._core.calls
        self._agents: dict[int, AbstractAgent[Any, Any]] = {}

    @property
    def __affidavit_tools__(self) -> tuple[Callable[..., Any], ...]:
        toolsets = [toolset for agent in self._agents.values() for toolset in agent.toolsets]
        functions = [named for toolset in toolsets for named in _functions(toolset)]
        for name, function in functions:
            self._table.register(name, function)
        if self._agents and all(map(_shows_all_its_tools, toolsets)):
            self._table.check_names({*dict(functions), *self._operation_names})
            for name, function in functions:
                self._table.check_parameters(name, function)
        return self._core.tools

    @property
    def _operation_names(self) -> set[str]:
        bound = (self.from_agent(agent) for agent in self._agents.values())
        keys = (key for one in bound if one for key in one._capability_declarations)
        return {"workspace.call", *(".".join(key) for key in keys)}

    @property
    def in_durable_context(self) -> bool:
        return Step.here() is not None

    def get_durable_operation_backend(self) -> Operations:
        return Operations(self.name, self._table)

    def _bind_to_agent(self, agent: AbstractAgent[Any, Any]) -> None:
        if not self.in_durable_context:
            # An agent made inside a step comes too late for any step's tools=, and would leak.
            self._agents[id(agent)] = agent

    def _companion_capabilities(self) -> list[AbstractCapability[Any]]:
        return [_AllTools(self), *super()._companion_capabilities()]

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> None:
        return None

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        request_context.model = governed(request_context.model, self._calls)
        response: ModelResponse = await handler(request_context)
        return response

    async def _ensure_durable_model(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Runs after each hook that could have chosen another model."""
        request_context.model = governed(request_context.model, self._calls)
        return request_context

    @asynccontextmanager
    async def _durable_model_scope(
        self, model_id: str | None, run_context: RunContext[Any], *, serving: bool = False
    ) -> AsyncGenerator[tuple[Model, RunContext[Any]]]:
        """Another capability's operation, such as a summary, pays for the model that it uses."""
        async with super()._durable_model_scope(model_id, run_context, serving=serving) as scope:
            model, ctx = scope
            ctx.model = model = governed(model, self._calls)
            yield model, ctx

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any
    ) -> Any:
        name = output_context.function_name or "the output function"
        if output_context.has_function and not self._table.is_inline(name):
            raise refused(
                "an output function",
                "call.ungoverned",
                f"The output function {name!r} would run again on every resume and replay, so it "
                "was not run. If that is safe, because it acts only through af.tool functions, "
                f'give Governance tools={{"{name}": "inline"}}.',
            )
        return output


def _leaves(toolset: AbstractToolset[Any]) -> list[AbstractToolset[Any]]:
    leaves: list[AbstractToolset[Any]] = []
    toolset.apply(leaves.append)
    return leaves


def _functions(toolset: AbstractToolset[Any]) -> Iterator[tuple[str, object]]:
    for leaf in _leaves(toolset):
        if isinstance(leaf, FunctionToolset):
            yield from ((name, tool.function) for name, tool in leaf.tools.items())


def _shows_all_its_tools(toolset: AbstractToolset[Any]) -> bool:
    """Any other kind of toolset may rename tools, or have some that only a run finds."""
    return isinstance(toolset, FunctionToolset) or not _leaves(toolset)


@dataclass
class _AllTools(AbstractCapability[Any]):
    """Outside every other capability, so that tools which their wrappers add are governed too."""

    governance: Governance

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=(AbstractCapability,))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        governance = self.governance
        return GovernedToolset(toolset, governance._core, governance._tool_run_context_scope)


_refuse_ungoverned_agents(Governance)
