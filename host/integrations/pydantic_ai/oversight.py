"""Refusing the agent or model that the user forgot to govern.

pydantic-ai has no hook that every agent passes, so this wraps the two functions that they all call.
Outside a step that lists a `Governance`, the wrappers do nothing.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from pydantic_ai import Agent, direct

from affidavit.integrations.frameworks.governor import must_be_governed, ungoverned
from affidavit.integrations.pydantic_ai.model import is_governed

FRAMEWORK = "pydantic-ai"


def watch(governance: type) -> None:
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
