"""What has to be known of an API to govern its requests."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attrs import frozen

from affidavit.contracts.refusals import Refusal

Body = dict[str, Any]
Event = dict[str, Any]
"""A server-sent event: its name as `event`, and its JSON as `data` or anything else as `text`."""
Usage = dict[str, int]
"""Counts under the names of `genai_prices.Usage`."""

# Providers put text of their own before a prompt, and more if it has tools.
_TEMPLATE_TOKENS = 128
_TOOL_PROMPT_TOKENS = 1024


@frozen
class Bounds:
    """The most tokens that a request can use. `None` leaves only the context window as a limit."""

    input_tokens: int | None
    output_tokens: int | None
    choices: int = 1


@frozen(kw_only=True)
class Endpoint:
    path: str
    bounds: Callable[[Body], Bounds | None] | None = None
    """Gives `None` for a request that nothing bounds. A free endpoint has no such function."""
    usage: Callable[[Body], Usage] = lambda _: {}
    """From a reply. It may raise if the reply reports none: the call then costs its reserve."""
    gather: Callable[[Sequence[Event]], Body] = lambda _: {}
    """What `usage` needs of a reply, from a stream that reached its end."""
    ends: Callable[[Event], bool] = lambda _: False
    as_sent: Callable[[Body], Body] = lambda body: body
    as_asked: Callable[[Body, Event], bool] = lambda _, __: True
    """Whether an event would have come without what `as_sent` added."""


@frozen(kw_only=True)
class Dialect:
    provider: str
    endpoints: tuple[Endpoint, ...]
    side_effect: Callable[[Body], str | None]
    """The part of a model request, if any, that could change something."""

    def at(self, path: str) -> Endpoint:
        return next(endpoint for endpoint in self.endpoints if endpoint.path == path)

    def read(self, method: str, path: str, content: Callable[[], bytes]) -> tuple[Endpoint, Body]:
        """Refuses all but a model call, which is the only thing that is safe to send again."""
        found = next((one for one in self.endpoints if path.endswith(f"/{one.path}")), None)
        if method != "POST" or found is None:
            raise unsupported(f"{method} {path} is not a model call")
        body = json.loads(content())
        if (part := self.side_effect(body)) is not None:
            raise unsupported(f"With {part}, a request to {found.path} can change things")
        return found, body


def unsupported(what: str) -> Refusal:
    return Refusal(
        "call.unsupported",
        f"{what}, so the governed client didn't send it. Send it with the client that you gave to "
        'govern(), from a tool of your own, declared with effect="write" if it changes anything.',
    )


def size_of(value: object) -> int:
    """Bytes of JSON. A token is at least a byte, and a message's keys outweigh its role markers."""
    return len(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace"))


def prompt_bound(body: Body) -> int:
    return size_of(body) + _TEMPLATE_TOKENS + (_TOOL_PROMPT_TOKENS if body.get("tools") else 0)


def limit_of(body: Body, *keys: str) -> int | None:
    """Some servers take a limit of zero or less to mean none."""
    limits = [body[key] for key in keys if body.get(key) is not None]
    bounded = limits and all(type(limit) is int and limit > 0 for limit in limits)
    return max(limits) if bounded else None


def parts_of(value: object) -> Iterator[Mapping[str, Any]]:
    """The messages in a list, and all the content within them."""
    if isinstance(value, list):
        for item in value:
            yield from parts_of(item)
    elif isinstance(value, dict):
        yield value
        yield from parts_of(value.get("content"))
        yield from parts_of(value.get("output"))


def tool_types(body: Body) -> list[str]:
    tools = body.get("tools")
    listed = tools if isinstance(tools, list) else ()
    return [str(tool.get("type") or "custom") for tool in listed if isinstance(tool, dict)]


def counts(**reported: int | None) -> Usage:
    return {name: count for name, count in reported.items() if count}
