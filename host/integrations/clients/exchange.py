"""One HTTP attempt as JSON values, with no request header, and back as what an SDK expects.

The first pass is served this way too, so the SDK raises the same errors on every pass.
"""

import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, cast

import anyio
import httpx2
from attrs import define

from affidavit.contracts.calls import ToolError
from affidavit.contracts.class_names import stored_as
from affidavit.contracts.values.generated_fields import Steadied, steady
from affidavit.contracts.values.heads import Folds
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
_LONGEST_PAUSE_SECONDS = 120
"""Past this, `openai` gives up instead of waiting, and must do so on a later pass too."""


@stored_as("affidavit.integrations.clients", "Failed")
class Failed(Exception):
    """An attempt that the provider may have charged for.

    `reply` is its answer. If there was none, `kind` names the class of httpx2's error.
    """

    def __init__(self, message: str, *, reply: Body | None = None, kind: str = "") -> None:
        super().__init__(message)
        self.reply = reply
        self.kind = kind


@stored_as("affidavit.integrations.clients", "Declined")
class Declined(Failed, ToolError):
    """An attempt that never arrived or was turned away, and so cost nothing."""


@define
class Exchange:
    """One HTTP request of an SDK, and how to send it and record its response."""

    request: httpx2.Request
    send: Callable[[httpx2.Request], Awaitable[httpx2.Response]]
    api: Api
    body: Body
    """As the caller gave it."""
    quote: Quote
    ids_count: bool
    """Whether the call is known by the ids in its messages too, as in format 1."""
    steadied: Folds[Steadied]
    sent: bool = False
    """Stays false if the record answers."""

    @property
    def arguments(self) -> Body:
        return {"endpoint": self.api.path, "body": self.body}

    def identity(self, arguments: Body) -> Any:
        return arguments if self.ids_count else steady(arguments, self.steadied)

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
        """Mask the request's credentials, which gateways and h11 quote when they reject one."""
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


def whole_response(reply: Body, request: httpx2.Request) -> httpx2.Response:
    return response_of(reply, request, httpx2.ByteStream(unparsed(reply, "body").encode()))


def buffered_response(
    head: Body, events: Iterable[Event], request: httpx2.Request
) -> httpx2.Response:
    return response_of(head, request, httpx2.ByteStream(b"".join(map(_framed, events))))


def failed_response(
    failure: Failed, exchange: Exchange, request: httpx2.Request
) -> httpx2.Response:
    """Raises the transport's error if there was no response."""
    if failure.reply is None:
        raise _transport_error(failure, request) from None
    response = whole_response(failure.reply, request)
    if not exchange.sent and _pause_seconds(response.headers) <= _LONGEST_PAUSE_SECONDS:
        # The pause was served when this was recorded. Another could pass for a divergence.
        response.headers["retry-after-ms"] = "1"
    return response


class LiveBody(httpx2.AsyncByteStream):
    """A response body that hands the SDK a recorded call's events as they come."""

    def __init__(
        self,
        events: AsyncGenerator[Event, None],
        request: httpx2.Request,
        *,
        ends: Callable[[Event], bool],
        wanted: Callable[[Event], bool],
    ) -> None:
        self._events = events
        self._request = request
        self._ends = ends
        self._wanted = wanted

    async def __aiter__(self) -> AsyncIterator[bytes]:
        # Readers stop at the last event. Were the call still open, it would count as abandoned.
        last = b""
        try:
            async for event in self._events:
                if last or self._ends(event):
                    last += _framed(event)
                elif self._wanted(event):
                    yield _framed(event)
        except Failed as failure:
            if not last:
                raise _transport_error(failure, self._request) from None
        yield last

    async def aclose(self) -> None:
        # One that another task is reading can't be closed, and ends with that task or its step.
        if not self._events.ag_running:  # type: ignore[attr-defined]
            await self._events.aclose()


def response_of(
    head: Body, request: httpx2.Request, body: httpx2.AsyncByteStream
) -> httpx2.Response:
    given = head.get("headers", {"content-type": "application/json"})
    headers = httpx2.Headers(given, encoding="utf-8")
    # Whatever the server's charset was, the body is now in UTF-8.
    headers["content-type"] = headers.get("content-type", "").partition(";")[0]
    return httpx2.Response(head.get("status", 200), headers=headers, stream=body, request=request)


def _framed(event: Event) -> bytes:
    name = event.get("event", "message")
    lines = [] if name == "message" else [f"event: {name}"]
    lines += (f"data: {line}" for line in unparsed(event, "data").split("\n"))
    return "\n".join([*lines, "", ""]).encode()


def _transport_error(failure: Failed, request: httpx2.Request) -> httpx2.RequestError:
    cls = getattr(httpx2, failure.kind, None)
    if not (isinstance(cls, type) and issubclass(cls, httpx2.RequestError)):
        cls = httpx2.ReadError
    return cls(str(failure), request=request)


def _pause_seconds(headers: httpx2.Headers) -> float:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) / per_second
    # It is a date, which runs out by itself.
    return float("inf") if "retry-after" in headers else 0
