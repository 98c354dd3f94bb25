"""The model tools of a framework: what a request reserves, and what its answer costs."""

import json
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import aclosing
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.contracts.budgets import Cost
from affidavit.declaring.tools import tool
from affidavit.integrations import prices as pricing
from affidavit.integrations.frameworks import relay
from affidavit.integrations.own_tools import identified_by

Chunk: TypeAlias = dict[str, Any]
"""Part of an answer, as JSON data. One may have `usage`, as `usage_of` makes it."""

_FRAMING_TOKENS = 64
_TOOL_PROMPT_TOKENS = 700
"""Providers add a prompt of their own to a request that offers tools."""
_UNRECORDED_SETTINGS = ("extra_headers", "extra_query", "headers", "api_key", "timeout")


@frozen(kw_only=True)
class ModelRequest:
    """A request as it is recorded: with nothing in it that varies between passes."""

    model: str
    provider: str | None
    messages: list[Any]
    options: dict[str, Any]
    output_tokens: int | None
    choices: int = 1
    self_contained: bool = True
    """The provider adds nothing to the input, such as a linked file or search results."""

    def input_tokens(self) -> int | None:
        """No token is shorter than a byte."""
        if not self.self_contained:
            return None
        size = len(
            json.dumps([self.messages, self.options], ensure_ascii=False).encode("utf-8", "replace")
        )
        return size + _FRAMING_TOKENS + _TOOL_PROMPT_TOKENS * bool(self.options.get("tools"))

    def usage_of(self, input_tokens: int, output_tokens: int, **details: int) -> Chunk | None:
        """`None` if nothing was reported, so that the call is charged its reserve."""
        if not input_tokens:
            return None
        counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        counts.update((key, count) for key, count in details.items() if count)
        return {"model": self.model, "provider": self.provider, **counts}


def without_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _UNRECORDED_SETTINGS}


class Ordinals(dict[str, int]):
    """Numbers generated ids by first appearance, which is all that they mean to a model."""

    def __missing__(self, key: str) -> int:
        return self.setdefault(key, len(self))


def dicts_in(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        yield from dicts_in(list(tree.values()))
    elif isinstance(tree, list):
        for child in tree:
            yield from dicts_in(child)


class ModelCalls:
    def __init__(self, prefix: str, prices: pricing.Prices | None) -> None:
        self._prices = pricing.checked(prices)
        self._request = self._declared(f"{prefix}.request", _request)
        self._stream = self._declared(f"{prefix}.stream", _stream)
        self.tools = (self._request, self._stream)

    def _declared(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        declare = tool(
            effect="model",
            name=name,
            reserve=lambda reserve: reserve,
            cost=self._cost,
            unrecorded=("send", "reserve"),
        )
        return identified_by(declare(function), "a framework's model")

    def blocking(self, request: ModelRequest, send: Callable[[], list[Chunk]]) -> list[Chunk]:
        chunks: list[Chunk] = self._request(send, **self._arguments(request))
        return chunks

    async def awaited(
        self, request: ModelRequest, send: Callable[[], Coroutine[Any, Any, list[Chunk]]]
    ) -> list[Chunk]:
        chunks: list[Chunk] = await relay.call_awaited(
            self._request, send, self._arguments(request)
        )
        return chunks

    async def streamed(
        self, request: ModelRequest, send: Callable[[], AsyncGenerator[Chunk, None]]
    ) -> AsyncGenerator[Chunk, None]:
        """Chunks as they come, or in a `def` step, once they all have."""

        async def whole() -> list[Chunk]:
            return [chunk async for chunk in send()]

        if not relay.on_runtime_loop():
            for chunk in await self.awaited(request, whole):
                yield chunk
            return
        async with aclosing(self._stream(send, **self._arguments(request))) as chunks:
            async for chunk in chunks:
                yield chunk

    def _arguments(self, request: ModelRequest) -> dict[str, Any]:
        reserve = pricing.reserve_for(
            request.model,
            provider=request.provider,
            input_tokens=request.input_tokens(),
            output_tokens=request.output_tokens,
            prices=self._prices,
            choices=request.choices,
        )
        return {
            "reserve": reserve,
            "model": request.model,
            "messages": request.messages,
            "options": request.options,
        }

    def _cost(self, chunks: list[Chunk]) -> Cost | None:
        usage = chunks[-1].get("usage") if chunks else None
        return pricing.cost_of(**usage, prices=self._prices) if usage else None


def _request(send: Any, reserve: Cost, model: str, messages: Any, options: Any) -> Any:
    return send()


async def _stream(
    send: Any, reserve: Cost, model: str, messages: Any, options: Any
) -> AsyncGenerator[Any, None]:
    async with aclosing(send()) as chunks:
        async for chunk in chunks:
            yield chunk
