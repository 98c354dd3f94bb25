"""One HTTP attempt, turned into JSON values that can be recorded. No request header is in them."""

import json
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
from attrs import define

from affidavit.contracts.calls import ToolError
from affidavit.integrations.clients.dialect import Body, Event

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
_OVERLOADED = (503, 529)
_TIMED_OUT = (408, 499)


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
    billing: Body
    """What the request's price depends on."""
    sent: bool = False
    """Stays false if the record answers."""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[httpx2.Response]:
        """A successful response, with its body still to read."""
        self.sent = True
        try:
            response = await self.send(self.request)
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

    def head(self, response: httpx2.Response) -> Body:
        kept = {k: v for k, v in response.headers.items() if k.startswith(_KEPT_HEADERS)}
        return {"status": response.status_code, "headers": kept, "billing": self.billing}

    def event(self, sent: httpx2.ServerSentEvent) -> Event:
        event = {"event": sent.event, **parsed(sent.data, "data")}
        data = event.get("data")
        if sent.event == "error" or (isinstance(data, dict) and data.get("error")):
            event.update(parsed(self._scrubbed(sent.data), "data"))
        return event

    def _error_reply(self, response: httpx2.Response) -> Failed:
        status, text = response.status_code, self._scrubbed(response.text)
        free = status in _OVERLOADED or (status < 500 and status not in _TIMED_OUT)
        reply = {**self.head(response), **parsed(text, "body")}
        return (Declined if free else Failed)(f"HTTP {status}: {text:.300}", reply=reply)

    def _scrubbed(self, text: str) -> str:
        """Gateways quote a key that they reject, and so does h11 if it ends in a newline."""
        for name, value in self.request.headers.items():
            if any(word in name for word in _CREDENTIALS):
                for part in value.split():
                    if len(part) >= _SHORTEST_CREDENTIAL:
                        text = text.replace(part, "***")
        return text


def parsed(text: str, key: str) -> dict[str, Any]:
    try:
        return {key: json.loads(text)}
    except ValueError:
        return {"text": text}


def unparsed(value: dict[str, Any], key: str) -> str:
    return json.dumps(value[key]) if key in value else value.get("text", "")
