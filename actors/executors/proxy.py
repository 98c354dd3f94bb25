"""How code that runs on a worker finds its way back to the host."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from affidavit.contracts.plans.program import Tool

if TYPE_CHECKING:
    from affidavit.actors.executors.context import Context


class Proxy(Protocol):
    """On a worker, it stands where the host has a `Place`."""

    def context(self) -> "Context": ...

    async def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def call_blocking(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


current_proxy: ContextVar[Proxy | None] = ContextVar("affidavit_proxy", default=None)
