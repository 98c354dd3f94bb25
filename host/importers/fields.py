"""Reading fields and token counts from parsed JSON, with refusals that say where the fault is."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from attrs import frozen

from affidavit.contracts.refusals import Refusal
from affidavit.flows.documents import unquoted
from affidavit.importers.observations import EPOCH, Gaps, invalid

Fields = dict[str, Any]

_NUMBER = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?")
_WORDS = {dict: "an object", list: "a list", str: "text", bool: "a boolean", type(None): "missing"}
_MOST_TOKENS = 10**12


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of any refusal."""
    try:
        yield
    except Refusal as refusal:
        if not place:
            raise
        raise Refusal(refusal.code, f"{place}: {refusal.message}") from None


def misshapen(what: str, value: object, wanted: str) -> Refusal:
    return invalid(f"{what} is {_WORDS.get(type(value), 'a number')}, and must be {wanted}.")


def an_object(what: str, value: object) -> Fields:
    if not isinstance(value, dict):
        raise misshapen(what, value, "an object")
    return value


def a_text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise misshapen(what, value, "text")
    return value


def objects(what: str, value: object) -> list[Fields]:
    """Exporters leave an empty list out, or write it as null."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise misshapen(what, value, "a list")
    return [an_object(f"{what}[{index}]", item) for index, item in enumerate(value)]


def member(value: object, *path: str) -> Any:
    """What lies under these keys, or `None` if anything on the way is not an object."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def decoded(value: object) -> Any:
    """As `unquoted`, and text in JSON's quotation marks loses them. Some writers add two pairs."""
    for _ in range(2):
        if isinstance(value, str) and value.startswith('"'):
            match unquoted(f"[{value}]"):
                case [text]:
                    value = text
    return unquoted(value)


def iso_time(value: object) -> datetime | None:
    """`None` if it is unreadable. Langfuse and LangSmith leave out the zone, and mean UTC."""
    with suppress(TypeError, ValueError):
        at = datetime.fromisoformat(value)  # type: ignore[arg-type]
        at = at if at.tzinfo else at.replace(tzinfo=UTC)
        return at if at > EPOCH and at.year < 9000 else None
    return None


def whole(value: object) -> int | None:
    """A whole number of zero or more, whether quoted or bare, or else `None`."""
    if type(value) not in (int, float, str) or not _NUMBER.fullmatch(text := str(value).strip()):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) else None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@frozen
class UsageKeys:
    """The keys that may hold each count of tokens. The first that is present is taken."""

    input: tuple[str, ...]
    output: tuple[str, ...]
    total: tuple[str, ...]
    extras: tuple[str, ...] = ()
    """Counts that the input doesn't include."""


IN_SPANS = UsageKeys(
    (
        *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
        *("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
    ),
    (
        *("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        *("llm.token_count.completion", "ai.usage.outputTokens", "ai.usage.completionTokens"),
    ),
    (
        *("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total"),
        "ai.usage.totalTokens",
    ),
)
IN_MESSAGES = UsageKeys(
    ("input_tokens", "prompt_tokens"),
    ("output_tokens", "completion_tokens"),
    ("total_tokens",),
    ("cache_creation_input_tokens", "cache_read_input_tokens"),
)


def has_usage(fields: Mapping[str, object], names: UsageKeys) -> bool:
    return any(fields.get(name) is not None for name in (*names.input, *names.output, *names.total))


def tokens_in(
    fields: Mapping[str, object], names: UsageKeys, gaps: Gaps, place: str, *, answers: bool = True
) -> int | None:
    """The total of tokens, or `None` unless all of it is known. An embedding `answers` none."""

    def count(*spellings: str) -> int | None:
        for name in spellings:
            if (given := fields.get(name)) is not None:
                if (number := whole(given)) is not None and number <= _MOST_TOKENS:
                    return number
                gaps.add("A token count is unreadable", place)
        return None

    total, read, written = count(*names.total), count(*names.input), count(*names.output)
    extras = [count(name) for name in names.extras if fields.get(name) is not None]
    parts = [read, written if answers else written or 0, *extras]
    known = [part for part in parts if part is not None]
    if total is not None:
        return total
    if len(known) == len(parts):
        return sum(known)
    if read is not None or written is not None:
        gaps.add("Only part of the usage is known, so it is not counted", place)
    return None
