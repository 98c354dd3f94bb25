"""Recording a model whose client can't be metered, by the framework's own request and reply."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.actors.executors.step_api import Step, refused
from affidavit.contracts.calls import ToolError
from affidavit.integrations.frameworks.calls import run_on
from affidavit.integrations.meter.api import Body, counts
from affidavit.integrations.meter.calls import ModelCalls, in_own_thread, watch_for_metered
from affidavit.integrations.meter.meter import Quote
from affidavit.integrations.meter.other_api import COUNTING, OTHER

Chunk: TypeAlias = dict[str, Any]
"""Part of an answer. The last may have `usage`, as `usage_of` makes it."""

_UNRECORDED_SETTINGS = ("extra_headers", "extra_query", "headers", "api_key", "timeout")


@frozen(kw_only=True)
class ModelRequest:
    model: str
    provider: str | None
    messages: list[Any]
    options: dict[str, Any]
    """These two are recorded, and hold nothing that varies between passes."""
    settings: dict[str, Any]
    parts: Iterable[str] = ()
    """The type of each piece of content."""
    tools: Iterable[str] = ()
    """The type of each tool: "function" unless the provider runs it."""
    counts_only: bool = False

    def blocking(self, calls: ModelCalls, send: Callable[[], list[Chunk]]) -> list[Chunk]:
        chunks: list[Chunk] = calls.blocking(self._attempt(calls, partial(in_own_thread, send)))
        return chunks

    async def awaited(
        self, calls: ModelCalls, send: Callable[[], Coroutine[Any, Any, list[Chunk]]]
    ) -> list[Chunk]:
        """`send` runs on the caller's loop, which in a `def` step is not the runtime's."""
        if not Step.required("A governed model").on_loop:
            send = partial(in_own_thread, partial(run_on, asyncio.get_running_loop(), send))
        chunks: list[Chunk] = await calls.whole(self._attempt(calls, send))
        return chunks

    async def streamed(
        self, calls: ModelCalls, send: Callable[[], AsyncGenerator[Chunk, None]]
    ) -> AsyncGenerator[Chunk, None]:
        """Chunks as they come, or in a `def` step, once they all have."""

        async def whole() -> list[Chunk]:
            return [chunk async for chunk in send()]

        if not Step.required("A governed model").on_loop:
            for chunk in await self.awaited(calls, whole):
                yield chunk
            return
        async with aclosing(calls.streamed(self._attempt(calls, send))) as chunks:
            async for chunk in chunks:
                yield chunk

    def _attempt(self, calls: ModelCalls, send: Callable[[], Any]) -> "_Attempt":
        body = {
            **self.settings,
            "model": self.model,
            "text": [self.messages, self.options],
            "parts": [{"type": kind} for kind in dict.fromkeys(self.parts)],
            "tools": [{"type": kind} for kind in self.tools],
        }
        quote = calls.meter.quote(COUNTING if self.counts_only else OTHER, body, self.provider)
        arguments = {"model": self.model, "messages": self.messages, "options": self.options}
        return _Attempt(quote, arguments, send)


@frozen
class _Attempt:
    quote: Quote
    arguments: Body
    send: Callable[[], Any]

    def identity(self, arguments: Body) -> Body:
        return arguments

    async def whole(self, arguments: Body) -> list[Chunk]:
        metered = self._begin(arguments)
        *chunks, last = await self.send()
        return [*chunks, self._billed(last, metered)]

    async def stream(self, arguments: Body) -> AsyncGenerator[Chunk, None]:
        metered = self._begin(arguments)
        async with aclosing(self.send()) as chunks:
            async for chunk in chunks:
                yield self._billed(chunk, metered) if "usage" in chunk else chunk

    def _begin(self, recorded: Body) -> list[None]:
        """Refuse a masked request. Gives a list that grows if a governed client sends it."""
        if recorded != self.arguments:
            why = "The request holds a secret, which can't be masked for this model"
            raise ToolError(
                refused("a model", "call.masked", f"{why}, so it was not sent.").message
            )
        return watch_for_metered()

    def _billed(self, last: Chunk, metered: list[None]) -> Chunk:
        """Mark the last chunk with how it is charged: here, or already by a governed client."""
        return last | ({"charged_inside": True} if metered else {"billing": self.quote.billing})


def usage_of(input_tokens: int, output_tokens: int, **details: int | None) -> dict[str, int]:
    """`details` have the names of `genai_prices.Usage`."""
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, **counts(**details)}


def without_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _UNRECORDED_SETTINGS}


class Ordinals(dict[str, int]):
    """Numbers generated ids by first appearance, which is all that they mean to a model."""

    def __missing__(self, key: str) -> int:
        return self.setdefault(key, len(self))
