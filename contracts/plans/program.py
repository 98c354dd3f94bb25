"""A plan together with the functions that carry it out."""

import inspect
from collections.abc import Callable, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any

from attrs import frozen

from affidavit.contracts.budgets import Cost
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.manifest import ToolSpec
from affidavit.contracts.plans.plan import Plan


class Role(Enum):
    """What a parameter is given."""

    VALUE = auto()
    CONTEXT = auto()
    CALLS = auto()


@frozen
class Parameter:
    name: str
    annotation: Any
    role: Role
    required: bool


@frozen(eq=False)
class Function:
    """A user's function with its annotations resolved. One that is absent is `typing.Any`."""

    call: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    """The named parameters, without `*args` and `**kwargs`."""
    takes_rest: bool
    """It has `**kwargs`. A step gets the outputs of its `needs` there."""
    returns: Any
    is_async: bool
    variadics: Mapping[str, Any] = MappingProxyType({})
    """The annotations of `*args`, by its name, and of `**kwargs`, as `**`."""


@frozen(eq=False, kw_only=True)
class Tool:
    """What `af.tool` declared. Tools are compared by identity."""

    spec: ToolSpec
    function: Function
    """For a streaming tool, `returns` is the type of one chunk."""
    signature: inspect.Signature
    """As callers see it: without any `af.Context` parameter."""
    streams: bool
    raises: tuple[type[BaseException], ...]
    approval: Function | None
    reserve: Function | None
    identity: Function | None
    reconcile: Function | None
    """These four take, by name, those of the call's arguments that they ask for."""
    cost: Callable[[Any], Cost | None] | None
    undo: "GrantedTool | None" = None
    once_per: Function | None = None
    simulate: Callable[..., Any] | None = None
    """Stands in for it in a dry run. It is no part of the plan, and nor are the next two."""
    repeatable: bool = False
    preset: Mapping[str, Any] = MappingProxyType({})
    """If it is a `partial`, the arguments that it has bound, without the unrecorded ones."""
    in_plan: bool = True
    """False for the tools by which an integration reads and saves its framework's own memory."""


@frozen
class GrantedTool:
    tool: Tool
    receiver: tuple[object, ...] = ()
    """The `self` of a tool that was declared as a bound method, for calls made by name."""


@frozen(eq=False, kw_only=True)
class Program:
    """Its mappings are read-only views."""

    plan: Plan
    stored_plan: Payload
    """`plan` as JSON."""
    steps: Mapping[str, Function]
    tools: Mapping[str, Mapping[str, GrantedTool]]
    """By step id, or that of a judge's step, then by tool name."""
    checks: Mapping[str, Function]
    guards: Mapping[str, Function]
    types: Mapping[str, Any]
    """For each step and input, the annotation that its value is stored and rebuilt under."""
    dataset_paths: Mapping[str, str]
    """Where each local dataset lies, by its id."""
    origin: str | None
    """Where the CLI can load the flow again: `/absolute/file.py:name` or a manifest's path."""
