"""Which tool undoes a write, and what it is given."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from attrs import evolve

from affidavit.contracts.plans.program import GrantedTool, Program, Tool
from affidavit.contracts.values.codec import AnyLoaded

RESULT = "result"
"""The parameter by which an undo takes the write's result."""


def undo_of(write: GrantedTool) -> GrantedTool | None:
    """An undo that is an unbound method is called on the write's own object."""
    undo = write.tool.undo
    if undo is None or undo.receiver or not takes_object(undo):
        return undo
    return GrantedTool(undo.tool, write.receiver)


def takes_object(granted: GrantedTool) -> bool:
    return next(iter(granted.tool.signature.parameters), None) in ("self", "cls")


def with_undos(tools: Mapping[str, GrantedTool]) -> dict[str, GrantedTool]:
    """A step's tools and their undos, which is what an undo of one of its writes may call."""
    undos = filter(None, map(undo_of, tools.values()))
    return {**tools, **{undo.tool.spec.name: undo for undo in undos}}


def tools_to_undo(tools: Mapping[str, GrantedTool], write: str) -> dict[str, GrantedTool]:
    """Those of the step that undoes a call to `write`, given those of the step that lends them."""
    undo = undo_of(tools[write])
    assert undo is not None
    return with_undos(tools) | {undo.tool.spec.name: evolve(undo, tool=_taking_any(undo.tool))}


@lru_cache(maxsize=256)
def _taking_any(tool: Tool) -> Tool:
    """A parameter with no annotation must still take the write's typed value."""
    function = tool.function
    if not (function.takes_rest or any(p.annotation is Any for p in function.parameters)):
        return tool
    parameters = tuple(
        evolve(p, annotation=AnyLoaded) if p.annotation is Any else p for p in function.parameters
    )
    rest = function.variadics.get("**", Any)
    variadics = {**function.variadics, "**": AnyLoaded if rest is Any else rest}
    return evolve(tool, function=evolve(function, parameters=parameters, variadics=variadics))


def step_that_undoes(program: Program, step: str, tool: str) -> str | None:
    """The step of `program` whose `tool` undoes a write that was made under the path `step`.

    A child flow's tools are its step's too. In a fork the write's own step may be gone.
    """
    own = step.partition("/")[0]
    names = (own,) if tool in program.tools.get(own, ()) else program.tools
    found = {name: program.tools[name][tool] for name in names if tool in program.tools[name]}
    is_clear = len({(each.tool, *map(id, each.receiver)) for each in found.values()}) == 1
    return next((name for name, each in found.items() if is_clear and each.tool.undo), None)
