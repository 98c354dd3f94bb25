"""Reading parts of parsed JSON, with refusals that say where the fault is."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from affidavit.contracts.refusals import Refusal
from affidavit.observing.reported import invalid

_NUMBER = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?")
_WORDS = {dict: "an object", list: "a list", str: "text", bool: "a boolean", type(None): "missing"}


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


def an_object(what: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise misshapen(what, value, "an object")
    return value


def a_text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise misshapen(what, value, "text")
    return value


def objects(what: str, value: object) -> list[dict[str, Any]]:
    """Exporters leave an empty list out, or write it as null."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise misshapen(what, value, "a list")
    return [an_object(f"{what}[{index}]", item) for index, item in enumerate(value)]


def whole(value: object) -> int | None:
    """A whole number of zero or more, whether quoted or bare, or else `None`."""
    if type(value) not in (int, float, str) or not _NUMBER.fullmatch(text := str(value).strip()):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) else None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
