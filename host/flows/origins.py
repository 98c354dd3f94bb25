"""Where a flow is declared: the target that loads it again, and which modules are its own."""

import inspect
import os
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from attrs import define, field

from affidavit.flows.functions import is_function_kind

_NEEDS_ASYNCIO = "__affidavit_needs_asyncio__"
"""True on an integration whose library's async methods run only on asyncio."""


def declaring_modules(caller: FrameType) -> list[tuple[str, dict[str, Any]]]:
    """The file and globals of the code that makes a flow, and of the module that is running it."""
    frame = caller
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return [
        (os.path.abspath(file), scope)
        for scope in (caller.f_globals, frame.f_globals)
        if isinstance(file := scope.get("__file__"), str) and not file.startswith("<")
    ]


def found_origin(flow: object, modules: list[tuple[str, dict[str, Any]]]) -> str | None:
    """`file.py:name` for the variable that holds `flow`, or else just the file that made it."""
    for file, scope in modules:
        for name, value in list(scope.items()):
            if value is flow:
                return f"{file}:{name}"
    return modules[0][0] if modules else None


@define
class OwnCode:
    """The functions that a flow declares, from which its default event loop is chosen."""

    module: str
    """The name of the module that made the flow."""
    steps: list[Callable[..., Any]] = field(factory=list)
    others: list[Callable[..., Any]] = field(factory=list)
    """Tools, checks and guards, which may be a library's functions."""
    lists_integration: bool = False
    """A step or check lists an integration that needs asyncio."""
    awaits_integration: bool = False
    """An `async def` does, so the flow needs asyncio. A plain `def` can have a loop of its own."""

    def note_listed(self, call: Callable[..., Any], listed: Iterable[object]) -> None:
        """`listed` is the `tools=` of a step or a check."""
        if any(getattr(type(one), _NEEDS_ASYNCIO, False) for one in listed):
            self.lists_integration = True
            self.awaits_integration |= is_function_kind(call, inspect.iscoroutinefunction)
