"""HTTP clients that make each attempt of an SDK a model call.

They sit under the SDK's retry loop, and pass what is sent to the HTTP client that it had before, so
its proxies, hooks and connections stay in use.
"""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
import httpx2

from affidavit.actors.executors.entry import call_sync
from affidavit.contracts.refusals import Refusal
from affidavit.integrations.clients import responses
from affidavit.integrations.clients.dialect import Body, Dialect, Endpoint
from affidavit.integrations.clients.exchange import Exchange, Failed
from affidavit.integrations.clients.metering import Meter, tools_for
from affidavit.integrations.own_tools import tool_of
from affidavit.integrations.prices import Prices, checked

C = TypeVar("C")


def governed(client: C, dialect: Dialect, name: str, prices: Prices | None, **options: Any) -> C:
    """A copy of an SDK's client that sends through the runtime, and can be listed in `tools=`."""
    sdk: Any = client
    inner, meter = sdk._client, Meter(dialect, checked(prices))
    if isinstance(inner, _Governed):
        raise Refusal(
            "option.invalid",
            "This client is governed already, and would be charged twice. Use it as it is.",
        )
    if not isinstance(inner, httpx2.AsyncClient | httpx2.Client):
        raise Refusal(
            "option.invalid",
            f"This client's http_client is a {type(inner).__module__}.{type(inner).__name__}. "
            "Give it one from httpx2, or none.",
        )
    http = (_AsyncHttp if isinstance(inner, httpx2.AsyncClient) else _SyncHttp)(inner, name, meter)
    copy = sdk.copy(http_client=http, **options)
    copy.__affidavit_tools__ = (http.whole, http.streamed)
    return copy  # type: ignore[no-any-return]


class _Governed:
    def __init__(self, inner: Any, name: str, meter: Meter) -> None:
        self._inner = inner
        self._meter = meter
        self.whole, self.streamed = tools_for(name, meter)
        # The bare transport can send nothing, so there is no way round `send`.
        bare: Any = httpx2.AsyncBaseTransport()
        options = {"transport": bare, "trust_env": False, "timeout": self._inner.timeout}
        super().__init__(**options)

    @property
    def is_closed(self) -> bool:
        return bool(self._inner.is_closed)

    def build_request(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.build_request(*args, **kwargs)

    def _prepare(
        self,
        request: httpx2.Request,
        send: Callable[[httpx2.Request], Awaitable[httpx2.Response]],
    ) -> tuple[Endpoint, Body, Exchange]:
        endpoint, body = self._meter.dialect.read(request.method, request.url.path, request.read)
        if (sent := endpoint.as_sent(body)) is not body:
            request = _with_body(request, sent)
        billing = self._meter.billing(request.url, endpoint, body)
        return endpoint, body, Exchange(request, send, billing)

    @contextmanager
    def _explaining(self, exchange: Exchange, body: Body) -> Iterator[None]:
        """The runtime's advice is for those who wrote the tool."""
        try:
            yield
        except Refusal as refusal:
            if refusal.code == "budget.unreserved":
                raise self._meter.unreserved(exchange.billing, body) from None
            if refusal.code == "call.on_loop":
                raise Refusal(
                    refusal.code,
                    "A blocking client would stall the event loop here. Govern the async client, "
                    "or make the step a plain `def`.",
                ) from None
            raise


class _AsyncHttp(_Governed, httpx2.AsyncClient):
    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        send = partial(self._inner.send, stream=True, **options)
        endpoint, body, exchange = self._prepare(request, send)
        try:
            with self._explaining(exchange, body):
                response = await self._call(request, endpoint, body, exchange)
        except Failed as failure:
            response = responses.failed_response(failure, exchange, request)
        if not stream:
            await response.aread()
        return response

    async def _call(
        self, request: httpx2.Request, endpoint: Endpoint, body: Body, exchange: Exchange
    ) -> httpx2.Response:
        if not body.get("stream"):
            reply = await self.whole(endpoint.path, body, exchange)
            return responses.whole_response(reply, request)
        events = self.streamed(endpoint.path, body, exchange)
        head = await anext(events)
        wanted = partial(endpoint.as_asked, body)
        live = responses.LiveBody(events, request, ends=endpoint.ends, wanted=wanted)
        return responses.live_response(head, live, request)

    async def aclose(self) -> None:
        await self._inner.aclose()


class _SyncHttp(_Governed, httpx2.Client):
    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        endpoint, body, exchange = self._prepare(request, partial(self._in_thread, options))
        try:
            with self._explaining(exchange, body):
                response = self._call(request, endpoint, body, exchange)
        except Failed as failure:
            response = responses.failed_response(failure, exchange, request)
        if not stream:
            response.read()
        return response

    def _call(
        self, request: httpx2.Request, endpoint: Endpoint, body: Body, exchange: Exchange
    ) -> httpx2.Response:
        # The same tools as an async client's: only a streaming tool is redacted across its chunks.
        tool = tool_of(self.streamed if body.get("stream") else self.whole)
        result = call_sync(tool, (endpoint.path, body, exchange), {})
        if not tool.streams:
            return responses.whole_response(result, request)
        events = (event for event in result[1:] if endpoint.as_asked(body, event))
        return responses.buffered_response(result[0], events, request)

    async def _in_thread(self, options: dict[str, Any], request: httpx2.Request) -> httpx2.Response:
        # Each caller holds a thread already, so their number needs no second limit.
        read = await anyio.to_thread.run_sync(
            partial(self._inner.send, request, **options),
            abandon_on_cancel=True,
            limiter=anyio.CapacityLimiter(1),
        )
        headers = read.headers.copy()
        headers.pop("content-encoding", None)
        return httpx2.Response(
            read.status_code, headers=headers, content=read.content, request=request
        )

    def close(self) -> None:
        self._inner.close()


def _with_body(request: httpx2.Request, body: Body) -> httpx2.Request:
    headers = request.headers.copy()
    headers.pop("content-length", None)
    return httpx2.Request(
        request.method,
        request.url,
        headers=headers,
        content=json.dumps(body).encode(),
        extensions=request.extensions,
    )
