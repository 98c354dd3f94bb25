"""Keeping the tools that an integration declares from changing the fingerprints of plans."""

from collections.abc import Callable
from typing import Any, TypeVar

from attrs import evolve

from affidavit.contracts.plans.program import Tool
from affidavit.contracts.values.jsontext import digest
from affidavit.flows.tools import granted

F = TypeVar("F", bound=Callable[..., Any])


def tool_of(function: Callable[..., Any]) -> Tool:
    """The `Tool` behind a function that `af.tool` returned."""
    found = granted(function)
    assert found is not None
    return found.tool


def identified_by(function: F, *parts: str, **spec: Any) -> F:
    """Put `parts` in place of the tool's source, in the identity of every plan that grants it.

    Were our own code part of that, a release that edited it would refuse to resume users' runs.
    `spec` likewise keeps other fields of its specification as those plans have them.
    """
    tool = tool_of(function)
    # In place, because calls are matched to grants by the identity of the `Tool`.
    object.__setattr__(tool, "spec", evolve(tool.spec, source=digest(list(parts)), **spec))
    return function


def outside_the_plan(function: F) -> F:
    """For a tool that users don't ask for, and whose grant must leave their plans as they were."""
    object.__setattr__(tool_of(function), "in_plan", False)
    return function
