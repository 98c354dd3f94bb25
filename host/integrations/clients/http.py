"""HTTP clients that make each attempt of an SDK a model call.

They sit under the SDK's retry loop, and pass what is sent to the HTTP client that it had before, so
its proxies, hooks and connections stay in use.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext
from functools import partial
from typing import Any

import httpx2

from affidavit.actors.executors.step_api import Step
from affidavit.contracts.values.generated_fields import Steadied
from affidavit.contracts.values.heads import Folds
from affidavit.integrations.clients.exchange import (
    Exchange,
    Failed,
    LiveBody,
    buffered_response,
    failed_response,
    response_of,
    whole_response,
)
from affidavit.integrations.clients.tool_results import ToolResults
from affidavit.integrations.meter.api import Api, Event
from affidavit.integrations.meter.calls import ModelCalls, in_own_thread, note_metered
from affidavit.integrations.meter.meter import Prompt, unsupported
from affidavit.integrations.prices import provider_at


class _EarlierRequests:
    """What is known of the messages that a step has sent, and is likely to send again."""

    def __init__(self) -> None:
        self.prompts = Folds[Prompt]()
        self.steadied = Folds[Steadied]()


class GovernedHttp:
    """What the async and the blocking client share. `inner` is the HTTP client that sends."""

    def __init__(self, inner: Any, apis: Sequence[Api], calls: ModelCalls, *, alone: bool) -> None:
        """`alone`: no framework's `Governance` sees to the tools that the model asks for."""
        self.inner, self.calls, self.alone = inner, calls, alone
        self._apis = apis
        # The bare transport can send nothing, so there is no way round `send`.
        bare: Any = httpx2.AsyncBaseTransport()
        options = {"transport": bare, "trust_env": False, "timeout": self.inner.timeout}
        super().__init__(**options)

    @property
    def is_closed(self) -> bool:
        return bool(self.inner.is_closed)

    def build_request(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.build_request(*args, **kwargs)

    def _exchange(
        self, request: httpx2.Request, send: Callable[[httpx2.Request], Awaitable[httpx2.Response]]
    ) -> Exchange:
        """Refuses all but a model call, which is the only thing that is safe to send again."""
        path = request.url.path
        api = next((api for api in self._apis if path.endswith(f"/{api.path}")), None)
        if request.method != "POST" or api is None:
            raise unsupported(f"{request.method} {path} is not a model call")
        step, body = Step.required("A governed model"), json.loads(request.read())
        earlier = step.cached(_EarlierRequests)
        quote = self.calls.meter.quote(api, body, provider_at(str(request.url)), earlier.prompts)
        note_metered()
        return Exchange(request, send, api, body, quote, step.has_format_1_calls, earlier.steadied)

    def _noting_results(self, exchange: Exchange) -> AbstractContextManager[None]:
        if not self.alone:
            return nullcontext()
        step = Step.required("A governed model")
        names = step.local(ToolResults).unrecorded_in(step, exchange.body)
        return step.after_unrecorded(names) if names else nullcontext()

    def _reason_to_stop(self, exchange: Exchange, reply: Any) -> str | None:
        """Why the step must not have this reply, or this part of one."""
        if not self.alone:
            return None
        step = Step.required("A governed model")
        return step.local(ToolResults).check_reply(step, exchange, reply, self.calls)


class AsyncHttp(GovernedHttp, httpx2.AsyncClient):
    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        exchange = self._exchange(request, partial(self.inner.send, stream=True, **options))
        try:
            with self._noting_results(exchange):
                response = await self._call(request, exchange)
        except Failed as failure:
            response = failed_response(failure, exchange, request)
        if not stream:
            await response.aread()
        return response

    async def _call(self, request: httpx2.Request, exchange: Exchange) -> httpx2.Response:
        api, body = exchange.api, exchange.body
        if not body.get("stream"):
            reply = await self.calls.whole(exchange)
            return whole_response(await self._checked(exchange, reply), request)
        events = self._events(exchange)
        head = await anext(events)
        wanted = partial(api.as_asked, body)
        live = LiveBody(events, request, ends=api.ends, wanted=wanted)
        return response_of(head, request, live)

    async def _events(self, exchange: Exchange) -> AsyncGenerator[Event, None]:
        async with aclosing(self.calls.streamed(exchange)) as events:
            async for event in events:
                yield await self._checked(exchange, event)

    async def _checked(self, exchange: Exchange, reply: Any) -> Any:
        if reason := self._reason_to_stop(exchange, reply):
            await Step.required("A governed model").stop(reason)
        return reply

    async def aclose(self) -> None:
        await self.inner.aclose()


class SyncHttp(GovernedHttp, httpx2.Client):
    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        exchange = self._exchange(request, partial(self._in_thread, options))
        try:
            with self._noting_results(exchange):
                response = self._call(request, exchange)
        except Failed as failure:
            response = failed_response(failure, exchange, request)
        if not stream:
            response.read()
        return response

    def _call(self, request: httpx2.Request, exchange: Exchange) -> httpx2.Response:
        # The same tools as an async client's: only a streaming tool is redacted across its chunks.
        streams = bool(exchange.body.get("stream"))
        result = self.calls.blocking(exchange, streams=streams)
        if reason := self._reason_to_stop(exchange, result):
            Step.required("A governed model").stop_blocking(reason)
        if not streams:
            return whole_response(result, request)
        events = (event for event in result[1:] if exchange.api.as_asked(exchange.body, event))
        return buffered_response(result[0], events, request)

    async def _in_thread(self, options: dict[str, Any], request: httpx2.Request) -> httpx2.Response:
        read = await in_own_thread(partial(self.inner.send, request, **options))
        headers = read.headers.copy()
        headers.pop("content-encoding", None)
        return httpx2.Response(
            read.status_code, headers=headers, content=read.content, request=request
        )

    def close(self) -> None:
        self.inner.close()
