"""What a flow notes about its code as it is declared, for choosing its event loop later."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from attrs import define, field

from affidavit.declaring.functions import has_colour

_NEEDS_ASYNCIO = "__affidavit_needs_asyncio__"
"""True on an integration whose library's async methods run only on asyncio."""


@define
class OwnCode:
    """No part of the plan."""

    module: str
    """The name of the one that made the flow."""
    steps: list[Callable[..., Any]] = field(factory=list)
    others: list[Callable[..., Any]] = field(factory=list)
    """Tools, checks and guards, which may be a library's functions."""
    lists_integration: bool = False
    """One that needs asyncio. A plain `def` can use it under trio, on a loop of its own."""
    awaits_integration: bool = False
    """An `async def` lists it."""

    def note_listed(self, call: Callable[..., Any], listed: Iterable[object]) -> None:
        """`listed` is the `tools=` of a step or a check."""
        if any(getattr(type(one), _NEEDS_ASYNCIO, False) for one in listed):
            self.lists_integration = True
            self.awaits_integration |= has_colour(call, inspect.iscoroutinefunction)
