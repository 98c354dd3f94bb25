"""Whether a framework's tool has the arguments that its rules and its undo ask for.

Its wrapper takes any arguments, so `af.tool` can't tell.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from affidavit.contracts.plans.program import GrantedTool, Role
from affidavit.contracts.plans.undoing import RESULT, takes_object
from affidavit.contracts.refusals import suggestion
from affidavit.flows.functions import Declared


class Needs:
    """The parameters with no default of the functions in one tool's options."""

    def __init__(
        self, tool: str, rules: Mapping[str, Callable[..., Any]], undo: GrantedTool | None
    ) -> None:
        self._of_rules = [
            (f"The {key} function of tool {tool!r}", parameter.name)
            for key, rule in rules.items()
            for parameter in Declared(rule).function().parameters
            if parameter.required and parameter.role is not Role.CONTEXT
        ]
        self._of_undo: list[tuple[str, str]] = []
        if undo is not None:
            self._of_undo = [
                (f"The undo {undo.tool.spec.name!r} of tool {tool!r}", p.name)
                for p in list(undo.tool.signature.parameters.values())[takes_object(undo) :]
                if p.name == RESULT or (p.default is p.empty and p.kind is not p.VAR_KEYWORD)
            ]

    def unmet(self, arguments: Collection[str]) -> str | None:
        for place, name in self._of_undo:
            if name == RESULT and name in arguments:
                return f"{place} takes {name!r}, which is also a parameter of the tool."
        for needs, known in ((self._of_rules, arguments), (self._of_undo, [*arguments, RESULT])):
            for place, name in needs:
                if name not in known:
                    can_have = f"it can have only ({', '.join(known)})"
                    return f"{place} asks for {name!r}, but {can_have}.{suggestion(name, known)}"
        return None


def parameters_of(function: object) -> list[str] | None:
    """`None` if it may take any. A decorator may take others than the function inside it."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    found = inspect.signature(function, follow_wrapped=False).parameters
    is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in found.values())
    return None if is_open else list(found)
