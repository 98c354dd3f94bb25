"""The two tools behind a governed client or framework: for whole replies, and for streams."""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol, TypeVar

import anyio

from affidavit.actors.executors.step_api import call_sync
from affidavit.contracts.budgets import Cost
from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import AnyLoaded
from affidavit.flows.tools import tool
from affidavit.integrations.meter.api import Body
from affidavit.integrations.meter.meter import Meter, Quote
from affidavit.integrations.own_tools import identified_by, tool_of

T = TypeVar("T")
_requests: ContextVar[list[None] | None] = ContextVar("affidavit_metered", default=None)


class Attempt(Protocol):
    """One try at a request. Its methods get the arguments as recorded, with any secret masked."""

    @property
    def quote(self) -> Quote: ...
    @property
    def arguments(self) -> Body: ...
    def identity(self, arguments: Body) -> Any: ...
    async def whole(self, arguments: Body) -> Any: ...
    def stream(self, arguments: Body) -> AsyncGenerator[Any, None]: ...


class ModelCalls:
    """Declares the two model tools, with the meter's reserve and cost, and calls them.

    A recorded result carries the `billing` that prices it: at its top, or in a stream's first or
    last chunk.
    """

    def __init__(
        self, meter: Meter, names: tuple[str, str], source: str, unrecorded: tuple[str, ...]
    ) -> None:
        """`source` and `unrecorded` are in users' plans, and so can't change."""
        self.meter = meter
        self._attempt = unrecorded[-1]

        async def whole(attempt: Attempt, /, **arguments: Any) -> Any:
            return await attempt.whole(arguments)

        async def stream(attempt: Attempt, /, **arguments: Any) -> AsyncGenerator[Any, None]:
            async with aclosing(attempt.stream(arguments)) as chunks:
                async for chunk in chunks:
                    yield chunk

        self.tools = tuple(
            identified_by(
                self._declared(name, function, returns),
                source,
                unrecorded=unrecorded,
                rules=("cost", "reserve"),
            )
            for name, function, returns in (
                (names[0], whole, AnyLoaded),
                (names[1], stream, AsyncGenerator[AnyLoaded, None]),
            )
        )

    @classmethod
    def of_a_client(cls, name: str, meter: Meter) -> "ModelCalls":
        return cls(meter, (name, f"{name}_stream"), "a client", ("exchange",))

    @classmethod
    def of_a_framework(cls, name: str, meter: Meter) -> "ModelCalls":
        names = f"{name}.request", f"{name}.stream"
        return cls(meter, names, "a framework's model", ("reserve", "send"))

    async def whole(self, attempt: Attempt) -> Any:
        with _explained(attempt):
            return await self.tools[0](attempt, **attempt.arguments)

    async def streamed(self, attempt: Attempt) -> AsyncGenerator[Any, None]:
        """Chunks as they come, or in a `def` step, once they all have."""
        with _explained(attempt):
            async with aclosing(self.tools[1](attempt, **attempt.arguments)) as chunks:
                async for chunk in chunks:
                    yield chunk

    def blocking(self, attempt: Attempt, *, streams: bool = False) -> Any:
        with _explained(attempt):
            return call_sync(tool_of(self.tools[streams]), (attempt,), attempt.arguments)

    def _declared(self, name: str, function: Any, returns: Any) -> Callable[..., Any]:
        def reserve(**given: Any) -> Cost:
            attempt: Attempt = given[self._attempt]
            return attempt.quote.reserve

        def identity(**given: Any) -> Any:
            return given.pop(self._attempt).identity(given)

        def simulate() -> NoReturn:
            raise ToolError(
                f"A dry run has no reply to make up for {name!r}. Give it a simulator, as in "
                f"simulators={{{name!r}: REPLY}}. A live run's trace shows such a result."
            )

        make = inspect.Parameter
        # A rule that takes the arguments too is given a copy of them.
        reserve.__signature__ = inspect.Signature([make(self._attempt, make.KEYWORD_ONLY)])  # type: ignore[attr-defined]
        function.__signature__ = inspect.Signature(
            [make(self._attempt, make.POSITIONAL_ONLY), make("arguments", make.VAR_KEYWORD)],
            return_annotation=returns,
        )
        return tool(
            effect="model",
            name=name,
            reserve=reserve,
            cost=self._cost,
            identity=identity,
            unrecorded=self._attempt,
            simulate=simulate,
        )(function)

    def _cost(self, result: Any) -> Cost:
        match result:
            case {"billing": billing, "body": reply}:
                return self.meter.cost(billing, reply)
            case [{"billing": billing, "status": _}, *events]:
                return self.meter.stream_cost(billing, events)
            case [*_, {"billing": billing} as last]:
                return self.meter.cost(billing, last)
            case [*_, {"charged_inside": True}]:
                return Cost(tokens=0, usd=0)
        return Cost()


@contextmanager
def _explained(attempt: Attempt) -> Iterator[None]:
    """Reword refusals whose advice is meant for a tool's author, which here is not the user."""
    try:
        yield
    except Refusal as refusal:
        if refusal.code == "budget.unreserved":
            raise attempt.quote.unreserved() from None
        if refusal.code == "call.on_loop":
            raise Refusal(
                refusal.code,
                "A blocking request to a model would stall the event loop here. Use the async "
                "client or method, or make the step a plain `def`.",
            ) from None
        raise


def watch_for_metered() -> list[None]:
    """A list that gets an item for each request that a governed client sends from here."""
    _requests.set(requests := list[None]())
    return requests


def note_metered() -> None:
    if (requests := _requests.get()) is not None:
        requests.append(None)


async def in_own_thread(send: Callable[[], T]) -> T:
    """Make a blocking request. Each caller holds a thread already, so no second limit applies."""
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(send, abandon_on_cancel=True, limiter=limiter)
