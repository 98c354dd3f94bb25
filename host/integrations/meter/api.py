"""The description of a provider's API that the meter needs, and helpers to read its JSON."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from enum import Enum, auto
from typing import Any

from attrs import define, field, frozen

Body = dict[str, Any]
Event = dict[str, Any]
"""A server-sent event: its name as `event`, and its JSON as `data` or anything else as `text`."""
Variant = Mapping[str, str]
"""What picks among a model's prices, such as `{"service_tier": "priority"}`."""

DEFINITION_TOKENS = 8192
"""For a tool that the caller runs and the provider describes, in text that isn't in the request."""


class Kind(Enum):
    """What a request's field, item or tool, or a field of the usage, means for the bill."""

    HARMLESS = auto()
    """It costs nothing, or no more than its size says."""
    PRICED = auto()
    """The API's own `bounds` or `usage` function reads it."""
    HIDDEN_INPUT = auto()
    """It adds input that only the context window bounds: a file, or history that a server holds."""
    UNBOUNDED = auto()
    SIDE_EFFECT = auto()


def by_kind(**names: str) -> Mapping[str, Kind]:
    """`by_kind(harmless="a b")` gives `{"a": Kind.HARMLESS, "b": Kind.HARMLESS}`."""
    return {name: Kind[kind.upper()] for kind, listed in names.items() for name in listed.split()}


@define
class Bounds:
    """The most that a request can use. A limit of `None` leaves only the context window."""

    input_tokens: int | None
    output_tokens: int | None = None
    choices: int = 1
    searches: int = 0
    """How many the provider may run. It may ask the model again after each."""
    search_tokens: int | None = 0
    """What one search may add to the input."""
    variants: Sequence[Variant] = ({},)
    """Each that it may be served as."""
    surcharge: Decimal = Decimal(1)
    """A factor for what costs more than the list of prices knows."""
    unbounded: str | None = None
    """Why nothing bounds it, as the end of a sentence about the request."""
    side_effects: dict[str, str] = field(factory=dict)
    """By the name of the field or tool, how a message says it."""
    unpriced: list[str] = field(factory=list)
    """What may add to the bill unseen."""

    def add_input(self, tokens: int | None) -> None:
        known = self.input_tokens
        self.input_tokens = None if tokens is None or known is None else known + tokens

    def add_search_result(self, tokens: int | None) -> None:
        known = self.search_tokens
        self.search_tokens = None if tokens is None or known is None else max(known, tokens)


@frozen
class Usage:
    """What one model did for a request."""

    counts: Mapping[str, int]
    """Under the names of `genai_prices.Usage`, where `input_tokens` includes the cached ones."""
    model: str | None = None
    """If it may be another than the request named."""
    surcharge: Decimal = Decimal(1)


@frozen(kw_only=True)
class Api:
    """One endpoint: what each part of a request means for the bill, and how to read a reply."""

    path: str
    provider: str | None
    """Whose prices apply at an address that no known provider has, such as a gateway's."""
    free: bool = False
    prompt: str = "messages"
    """The field that holds the items."""
    fields: Mapping[str, Kind] = field(factory=dict)
    items: Mapping[str, Kind] = field(factory=dict)
    tools: Mapping[str, Kind] = field(factory=dict)
    """By their types, without any date."""
    usage_fields: Mapping[str, Kind] = field(factory=dict)
    """By their own names, at any depth."""
    item_kind: Callable[[Body], str] = lambda item: str(item.get("type") or "message")
    tool_kind: Callable[[Body], str] = lambda tool: str(tool.get("type") or "custom")
    bounds: Callable[[Body, Sequence[Body], Bounds], None] = lambda *_: None
    """Reads the request's priced fields, and its priced tools, into the bounds."""
    usage: Callable[[Body], Sequence[Usage]] = lambda _: ()
    """From a reply. It may raise if the reply reports none: the call then costs its reserve."""
    gather: Callable[[Sequence[Event]], Body] = lambda _: {}
    """What `usage` needs of a reply, from a stream that reached its end."""
    ends: Callable[[Event], bool] = lambda _: False
    as_sent: Callable[[Body], Body] = lambda body: body
    as_asked: Callable[[Body, Event], bool] = lambda _, __: True
    """Whether an event would have come without what `as_sent` added."""


def size_of(value: object) -> int:
    """Bytes of JSON. A token is at least a byte, and a message's keys outweigh its role markers."""
    return len(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace"))


def limit_of(fields: Body, *keys: str) -> int | None:
    """Some servers take a limit of zero or less to mean none."""
    limits = [fields[key] for key in keys if fields.get(key) is not None]
    bounded = limits and all(type(limit) is int and limit > 0 for limit in limits)
    return max(limits) if bounded else None


def counts(**reported: int | None) -> dict[str, int]:
    return {name: count for name, count in reported.items() if count}


def part_of(fields: Body, key: str) -> Body:
    part = fields.get(key)
    return part if isinstance(part, dict) else {}


def dicts_in(tree: Any, keys: Sequence[str] | None = None) -> Iterator[Body]:
    """Every object in JSON data, outermost first. With `keys`, it looks inside only those."""
    pending = [tree]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            yield value
            pending += reversed(value.values()) if keys is None else map(value.get, keys)
