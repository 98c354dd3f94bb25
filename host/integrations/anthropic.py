"""`govern` for the `anthropic` client: messages, whole or streamed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from affidavit.contracts.refusals import Refusal
from affidavit.extras import needs

needs("anthropic", "anthropic")
needs("genai_prices", "anthropic")

import anthropic  # noqa: E402

from affidavit.contracts.calls import Denied, ToolError  # noqa: E402
from affidavit.integrations.clients import dialect as d  # noqa: E402
from affidavit.integrations.clients.http import governed  # noqa: E402
from affidavit.integrations.prices import Price, Prices  # noqa: E402

__all__ = ["Price", "govern"]

C = TypeVar("C", bound=anthropic.Anthropic | anthropic.AsyncAnthropic)

# The caller runs these, but Anthropic defines them, in text that isn't in the request.
_DEFINED_TOOLS = ("bash_", "computer_", "memory_", "text_editor_")
_DEFINITION_TOKENS = 8192
_SEARCHES = ("web_search_", "web_fetch_", "tool_search_")
_TEXT_PARTS = (None, "text", "thinking", "redacted_thinking", "tool_use", "tool_result")


def govern(client: C, *, prices: Prices | None = None, name: str = "anthropic") -> C:
    """A copy of `client` whose requests are recorded model calls. List it in a step's `tools=`.

    `prices` come before those of `genai-prices`. Its tools are called `name` and `name_stream`.
    """
    if not isinstance(client, anthropic.Anthropic | anthropic.AsyncAnthropic):
        raise Refusal(
            "option.invalid",
            f"This govern() takes an Anthropic() or an AsyncAnthropic(), not {client!r:.80}.",
        )
    return governed(client, _DIALECT, name, prices, middleware=[*client.middleware, _Unwrap()])


class _Unwrap(anthropic.Middleware):
    """The SDK takes any error under it for a lost connection, and would retry a refusal."""

    def handle(self, request: Any, call_next: Any) -> Any:
        with _unwrapped():
            return call_next(request)

    async def handle_async(self, request: Any, call_next: Any) -> Any:
        with _unwrapped():
            return await call_next(request)


@contextmanager
def _unwrapped() -> Iterator[None]:
    try:
        yield
    except anthropic.APIConnectionError as error:
        if isinstance(error.__cause__, Refusal | Denied | ToolError):
            raise error.__cause__ from None
        raise


def _side_effect(body: d.Body) -> str | None:
    for key in ("mcp_servers", "container"):
        if body.get(key):
            return f"{key}="
    harmless = ("custom", *_DEFINED_TOOLS, *_SEARCHES)
    hosted = (kind for kind in d.tool_types(body) if not kind.startswith(harmless))
    return next((f"the tool {kind!r}" for kind in hosted), None)


def _bounds(body: d.Body) -> d.Bounds | None:
    tools = d.tool_types(body)
    compacts = "compact" in str(body.get("context_management"))
    if compacts or body.get("fallbacks") or any(kind.startswith(_SEARCHES) for kind in tools):
        return None
    limit = d.limit_of(body, "max_tokens")
    if any(part.get("type") not in _TEXT_PARTS for part in d.parts_of(body.get("messages"))):
        return d.Bounds(None, limit)
    defined = sum(kind.startswith(_DEFINED_TOOLS) for kind in tools)
    return d.Bounds(d.prompt_bound(body) + defined * _DEFINITION_TOKENS, limit)


def _usage(reply: d.Body) -> d.Usage:
    usage = reply["usage"]
    # The totals leave out what compacting the context took.
    extra = [one for one in usage.get("iterations") or () if one.get("type") == "compaction"]

    def total(key: str) -> int:
        return sum(part.get(key) or 0 for part in (usage, *extra))

    read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    details = d.counts(
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=(usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"),
        web_searches=(usage.get("server_tool_use") or {}).get("web_search_requests"),
    )
    # Here, unlike anywhere else, `input_tokens` leaves out the cached ones.
    inputs = sum(part["input_tokens"] for part in (usage, *extra)) + read + written
    outputs = sum(part["output_tokens"] for part in (usage, *extra))
    return {"input_tokens": inputs, "output_tokens": outputs} | details


def _gather(events: Sequence[d.Event]) -> d.Body:
    """The counts are running totals, which are the cost only if the stream wasn't cut."""
    usage: d.Body = {}
    for event in events:
        if event["event"] in ("message_start", "message_delta"):
            reported = event["data"].get("message", event["data"])["usage"]
            usage.update((key, count) for key, count in reported.items() if count is not None)
    return {"usage": usage} if any(map(_ends, events)) else {}


def _ends(event: d.Event) -> bool:
    return event.get("event") == "message_stop"


_DIALECT = d.Dialect(
    provider="anthropic",
    side_effect=_side_effect,
    endpoints=(
        d.Endpoint(path="v1/messages", bounds=_bounds, usage=_usage, gather=_gather, ends=_ends),
        d.Endpoint(path="v1/messages/count_tokens"),
    ),
)
