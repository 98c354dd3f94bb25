"""Recorded values, turned back into the responses and errors that an SDK expects of httpx2.

The first pass is served this way too, so the SDK raises the same errors on every pass.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import suppress

import httpx2

from affidavit.integrations.clients.exchange import Exchange, Failed, unparsed
from affidavit.integrations.meter.api import Body, Event

# Past this, `openai` gives up instead of waiting, and must do so again on a later pass.
_LONGEST_PAUSE_SECONDS = 120


def whole_response(reply: Body, request: httpx2.Request) -> httpx2.Response:
    return _response(reply, request, httpx2.ByteStream(unparsed(reply, "body").encode()))


def buffered_response(
    head: Body, events: Iterable[Event], request: httpx2.Request
) -> httpx2.Response:
    return _response(head, request, httpx2.ByteStream(b"".join(map(_framed, events))))


def live_response(head: Body, body: "LiveBody", request: httpx2.Request) -> httpx2.Response:
    return _response(head, request, body)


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


def _response(head: Body, request: httpx2.Request, body: httpx2.AsyncByteStream) -> httpx2.Response:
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
