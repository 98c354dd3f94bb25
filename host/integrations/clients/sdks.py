"""A copy of an `openai` or `anthropic` client that sends through the meter. Neither is imported."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn, TypeVar

import httpx2

from affidavit.contracts.calls import Denied, ToolError
from affidavit.contracts.plans.manifest import strings
from affidavit.contracts.refusals import Refusal
from affidavit.integrations.clients.http import AsyncHttp, GovernedHttp, SyncHttp
from affidavit.integrations.meter import anthropic_api, openai_api
from affidavit.integrations.meter.calls import ModelCalls
from affidavit.integrations.meter.meter import Meter, unsupported
from affidavit.integrations.prices import Prices, checked

C = TypeVar("C")

_CLASSES = {"openai": ("OpenAI", "AsyncOpenAI"), "anthropic": ("Anthropic", "AsyncAnthropic")}


def sdk_of(client: object) -> str | None:
    for sdk, names in _CLASSES.items():
        if isinstance(client, tuple(getattr(sys.modules.get(sdk), name, ()) for name in names)):
            return sdk
    return None


def can_be_metered(client: Any) -> bool:
    return bool(sdk_of(client)) and isinstance(client._client, httpx2.AsyncClient | httpx2.Client)


def is_under_a_framework(client: Any) -> bool:
    return isinstance(http := getattr(client, "_client", None), GovernedHttp) and not http.alone


def governed_alone(
    client: C, sdk: str, name: str, prices: Prices | None, inline: Iterable[str]
) -> C:
    """The copy that `govern` returns, for use with no framework's `Governance`."""
    given: Any = client
    if sdk_of(client) != sdk:
        blocking, awaited = _CLASSES[sdk]
        raise Refusal(
            "option.invalid",
            f"This govern() takes an {blocking}() or an {awaited}(), not {client!r:.80}.",
        )
    if isinstance(inner := given._client, GovernedHttp):
        raise Refusal("option.invalid", "This client is governed already. Use it as it is.")
    if not can_be_metered(client):
        raise Refusal(
            "option.invalid",
            f"This client's http_client is a {type(inner).__module__}.{type(inner).__name__}. "
            "Give it one from httpx2, or none.",
        )
    calls = ModelCalls.of_a_client(name, Meter(checked(prices), strings("inline", inline)))
    copy: Any = _copy(given, inner, calls, alone=True)
    copy.__affidavit_tools__ = calls.tools
    return copy  # type: ignore[no-any-return]


def under_a_framework(client: C, calls: ModelCalls) -> C:
    """A copy that sends through a framework's model calls.

    Of a client that is governed already only the prices are kept, so that it is charged once.
    """
    given: Any = client
    inner = given._client
    if isinstance(inner, GovernedHttp):
        calls.meter.learn_prices(inner.calls.meter)
        inner = inner.inner
    return _copy(given, inner, calls, alone=False)  # type: ignore[no-any-return]


def _copy(client: Any, inner: Any, calls: ModelCalls, *, alone: bool) -> Any:
    http = AsyncHttp if isinstance(inner, httpx2.AsyncClient) else SyncHttp
    if sdk_of(client) == "anthropic":
        own = [one for one in client.middleware if not isinstance(one, _unwrapper())]
        return client.copy(
            http_client=http(inner, anthropic_api.APIS, calls, alone=alone),
            middleware=[*own, _unwrapper()()],
        )
    copy = client.copy(http_client=http(inner, openai_api.APIS, calls, alone=alone))
    copy.__class__ = _without_web_sockets(copy.__class__)
    return copy


class _NoAddress(httpx2.URL):
    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise unsupported("A WebSocket connection can't be recorded")

    def __repr__(self) -> str:
        return "<no WebSocket address>"


_NO_ADDRESS = property(lambda _: _NoAddress(), lambda _, __: None)


@cache
def _without_web_sockets(cls: type) -> type:
    """A subclass that refuses WebSockets, which the SDK opens without its HTTP client."""
    if getattr(cls, "websocket_base_url", None) is _NO_ADDRESS:
        return cls
    members = {"__module__": cls.__module__, "websocket_base_url": _NO_ADDRESS}
    return type(cls.__name__, (cls,), members)


@cache
def _unwrapper() -> type:
    """Middleware that lets our errors out of Anthropic's SDK.

    The SDK would take them for a lost connection, and retry.
    """
    import anthropic

    @contextmanager
    def unwrapped() -> Iterator[None]:
        try:
            yield
        except anthropic.APIConnectionError as error:
            if isinstance(error.__cause__, Refusal | Denied | ToolError):
                raise error.__cause__ from None
            raise

    class Unwrapper(anthropic.Middleware):
        def handle(self, request: Any, call_next: Any) -> Any:
            with unwrapped():
                return call_next(request)

        async def handle_async(self, request: Any, call_next: Any) -> Any:
            with unwrapped():
                return await call_next(request)

    return Unwrapper
