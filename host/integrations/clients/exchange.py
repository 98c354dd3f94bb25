"""One HTTP attempt, turned into JSON values that can be recorded. No request header is in them."""

import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, cast

import anyio
import httpx2
from attrs import define

from affidavit.contracts.calls import ToolError
from affidavit.contracts.values.generated import steady
from affidavit.integrations.meter.api import Api, Body, Event
from affidavit.integrations.meter.meter import Quote, is_free

_KEPT_HEADERS = (
    "anthropic-ratelimit-",
    "content-type",
    "request-id",
    "retry-after",
    "x-ratelimit-",
    "x-request-id",
    "x-should-retry",
)
_CREDENTIALS = ("auth", "cookie", "key", "secret", "token")
_SHORTEST_CREDENTIAL = 8
_BEFORE_SENDING = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.LocalProtocolError,
    httpx2.PoolTimeout,
    httpx2.UnsupportedProtocol,
)


class Failed(Exception):
    """An attempt that the provider may have charged for.

    `reply` is its answer. If there was none, `kind` names the class of httpx2's error.
    """

    def __init__(self, message: str, *, reply: Body | None = None, kind: str = "") -> None:
        super().__init__(message)
        self.reply = reply
        self.kind = kind


class Declined(Failed, ToolError):
    """An attempt that never arrived or was turned away, and so cost nothing."""


@define
class Exchange:
    request: httpx2.Request
    send: Callable[[httpx2.Request], Awaitable[httpx2.Response]]
    api: Api
    body: Body
    """As the caller gave it."""
    quote: Quote
    ids_count: bool
    """Whether the call is known by the ids in its messages too, as in format 1."""
    sent: bool = False
    """Stays false if the record answers."""

    @property
    def arguments(self) -> Body:
        return {"endpoint": self.api.path, "body": self.body}

    def identity(self, arguments: Body) -> Any:
        return arguments if self.ids_count else steady(arguments)

    async def whole(self, arguments: Body) -> Body:
        async with self._opened(arguments["body"]) as response:
            await response.aread()
        return {**self._head(response), **parsed(response.text, "body")}

    async def stream(self, arguments: Body) -> AsyncGenerator[Event, None]:
        """The response's head, and then its events."""
        async with self._opened(arguments["body"]) as response:
            yield self._head(response)
            # The SDKs read events whatever the content type says.
            response.headers["content-type"] = "text/event-stream"
            source = aiter(httpx2.EventSource(response, max_event_size=None))
            async with aclosing(cast(AsyncGenerator[Any, None], source)) as events:
                async for event in events:
                    yield self._event(event)

    @asynccontextmanager
    async def _opened(self, recorded: Body) -> AsyncIterator[httpx2.Response]:
        """A successful response, with its body still to read."""
        body = self.api.as_sent(recorded)
        request = self.request if body == self.body else _with_body(self.request, body)
        self.sent = True
        try:
            response = await self.send(request)
            try:
                if not response.is_success:
                    await response.aread()
                    raise self._error_reply(response)
                yield response
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        except (httpx2.RequestError, ssl.SSLError, anyio.EndOfStream) as error:
            failure = Declined if isinstance(error, _BEFORE_SENDING) else Failed
            kind = type(error).__name__
            raise failure(self._scrubbed(str(error) or kind), kind=kind) from None

    def _head(self, response: httpx2.Response) -> Body:
        kept = {k: v for k, v in response.headers.items() if k.startswith(_KEPT_HEADERS)}
        return {"status": response.status_code, "headers": kept, "billing": self.quote.billing}

    def _event(self, sent: httpx2.ServerSentEvent) -> Event:
        event = {"event": sent.event, **parsed(sent.data, "data")}
        data = event.get("data")
        if sent.event == "error" or (isinstance(data, dict) and data.get("error")):
            event.update(parsed(self._scrubbed(sent.data), "data"))
        return event

    def _error_reply(self, response: httpx2.Response) -> Failed:
        status, text = response.status_code, self._scrubbed(response.text)
        reply = {**self._head(response), **parsed(text, "body")}
        failure = Declined if is_free(status, reply.get("body")) else Failed
        return failure(f"HTTP {status}: {text:.300}", reply=reply)

    def _scrubbed(self, text: str) -> str:
        """Gateways quote a key that they reject, and so does h11 if it ends in a newline."""
        for name, value in self.request.headers.items():
            if any(word in name for word in _CREDENTIALS):
                for part in value.split():
                    if len(part) >= _SHORTEST_CREDENTIAL:
                        text = text.replace(part, "***")
        return text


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


def parsed(text: str, key: str) -> dict[str, Any]:
    try:
        return {key: json.loads(text)}
    except ValueError:
        return {"text": text}


def unparsed(value: dict[str, Any], key: str) -> str:
    return json.dumps(value[key]) if key in value else value.get("text", "")
