"""`govern` for the `openai` client: chat completions, responses and embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from affidavit.contracts.refusals import Refusal
from affidavit.extras import needs

needs("openai", "openai")
needs("genai_prices", "openai")

import httpx2  # noqa: E402
import openai  # noqa: E402

from affidavit.integrations.clients import dialect as d  # noqa: E402
from affidavit.integrations.clients.http import governed  # noqa: E402
from affidavit.integrations.prices import Price, Prices  # noqa: E402

__all__ = ["Price", "govern"]

C = TypeVar("C", bound=openai.OpenAI | openai.AsyncOpenAI)

# Any other kind of tool is run by the provider, and may change things.
_OWN_TOOLS = ("function", "custom", "namespace", "computer", "local_shell", "apply_patch")
_SEARCHES = ("web_search", "file_search", "tool_search")
_TEXT_PARTS = (
    *(None, "message", "text", "input_text", "output_text", "reasoning_text", "refusal"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def govern(client: C, *, prices: Prices | None = None, name: str = "openai") -> C:
    """A copy of `client` whose requests are recorded model calls. List it in a step's `tools=`.

    `prices` come before those of `genai-prices`. Its tools are called `name` and `name_stream`.
    """
    if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI):
        raise Refusal(
            "option.invalid",
            f"This govern() takes an OpenAI() or an AsyncOpenAI(), not {client!r:.80}.",
        )
    return governed(client, _DIALECT, name, prices, websocket_base_url=_NoWebSocket())


class _NoWebSocket(httpx2.URL):
    """An address that refuses to be read: the SDK opens WebSockets without its HTTP client."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise d.unsupported("A WebSocket connection can't be recorded")

    def __repr__(self) -> str:
        return "<no WebSocket address>"


def _side_effect(body: d.Body) -> str | None:
    # A stored prompt can bring tools that the request doesn't show.
    for key in ("background", "conversation", "prompt"):
        if body.get(key):
            return f"{key}="
    hosted = (kind for kind in d.tool_types(body) if not kind.startswith(_OWN_TOOLS + _SEARCHES))
    return next((f"the tool {kind!r}" for kind in hosted), None)


def _is_text(part: Mapping[str, Any]) -> bool:
    """Whether its size bounds its tokens. Media, and what is given by id, can be of any size."""
    kind = part.get("type")
    if kind == "reasoning":
        return bool(part.get("encrypted_content"))
    return kind in _TEXT_PARTS and not part.get("audio") and set(part) - {"type"} != {"id"}


def _prompt_bound(body: d.Body, key: str) -> int | None:
    if body.get("previous_response_id") or not all(map(_is_text, d.parts_of(body.get(key)))):
        return None
    return d.prompt_bound(body)


def _chat_bounds(body: d.Body) -> d.Bounds | None:
    if body.get("web_search_options") is not None:
        return None
    limit = d.limit_of(body, "max_completion_tokens", "max_tokens")
    if limit is not None and body.get("prediction"):
        # Predicted tokens that the model rejects are charged as output.
        limit += d.size_of(body["prediction"])
    return d.Bounds(_prompt_bound(body, "messages"), limit, d.limit_of(body, "n") or 1)


def _chat_usage(reply: d.Body) -> d.Usage:
    usage = reply["usage"]
    read = usage.get("prompt_tokens_details") or {}
    written = usage.get("completion_tokens_details") or {}
    details = d.counts(
        cache_read_tokens=read.get("cached_tokens"),
        cache_write_tokens=read.get("cache_write_tokens"),
        input_audio_tokens=read.get("audio_tokens"),
        output_audio_tokens=written.get("audio_tokens"),
    )
    totals = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    return totals | details


def _chat_gather(events: Sequence[d.Event]) -> d.Body:
    """Some servers report a running total, which is the cost only if the stream wasn't cut."""
    last: d.Body = [event["data"] for event in events if event.get("data", {}).get("usage")][-1]
    finished = all(choice.get("finish_reason") for choice in last.get("choices") or ())
    return last if finished or any(map(_is_done, events)) else {}


def _is_done(event: d.Event) -> bool:
    return str(event.get("text")).startswith("[DONE]")


def _asks_for_usage(body: d.Body) -> bool:
    return bool((body.get("stream_options") or {}).get("include_usage"))


def _with_usage(body: d.Body) -> d.Body:
    if not body.get("stream") or _asks_for_usage(body):
        return body
    return {**body, "stream_options": {**(body.get("stream_options") or {}), "include_usage": True}}


def _as_asked(body: d.Body, event: d.Event) -> bool:
    """The chunk of usage has no choices, and would break code that reads `chunk.choices[0]`."""
    data = event.get("data")
    only_usage = isinstance(data, dict) and data.get("usage") and not data.get("choices")
    return _asks_for_usage(body) or not only_usage


def _response_bounds(body: d.Body) -> d.Bounds | None:
    searches = any(kind.startswith(_SEARCHES) for kind in d.tool_types(body))
    if searches or body.get("context_management"):
        return None
    return d.Bounds(_prompt_bound(body, "input"), d.limit_of(body, "max_output_tokens"))


def _response_usage(reply: d.Body) -> d.Usage:
    usage = reply["usage"]
    read = usage.get("input_tokens_details") or {}
    items = [item.get("type") for item in reply.get("output") or ()]
    details = d.counts(
        cache_read_tokens=read.get("cached_tokens"),
        cache_write_tokens=read.get("cache_write_tokens"),
        web_searches=items.count("web_search_call"),
        storage_searches=items.count("file_search_call"),
    )
    return {key: usage[key] for key in ("input_tokens", "output_tokens")} | details


def _ends_response(event: d.Event) -> bool:
    data = event.get("data")
    return isinstance(data, dict) and data.get("type") in _LAST_EVENTS


_DIALECT = d.Dialect(
    provider="openai",
    side_effect=_side_effect,
    endpoints=(
        d.Endpoint(
            path="chat/completions",
            bounds=_chat_bounds,
            usage=_chat_usage,
            gather=_chat_gather,
            ends=_is_done,
            as_sent=_with_usage,
            as_asked=_as_asked,
        ),
        d.Endpoint(
            path="responses",
            bounds=_response_bounds,
            usage=_response_usage,
            gather=lambda events: next(filter(_ends_response, events), {})["data"]["response"],
            ends=_ends_response,
        ),
        d.Endpoint(
            path="embeddings",
            bounds=lambda body: d.Bounds(d.size_of(body), 0),
            usage=lambda reply: {
                "input_tokens": reply["usage"]["prompt_tokens"],
                "output_tokens": 0,
            },
        ),
        d.Endpoint(path="responses/input_tokens"),
        d.Endpoint(path="moderations"),
    ),
)
