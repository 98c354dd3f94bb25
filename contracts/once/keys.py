"""From what a `once_per` function returns to the hash that is all the store keeps of it."""

import unicodedata
from collections.abc import Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from uuid import UUID

from affidavit.contracts.limits import MAX_KEY_DEPTH
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json, digest
from affidavit.contracts.values.placeholders import Secret


def key_hash(tenant: str, tool: str, value: object) -> str:
    """Values that read the same are one key, since a model may send 42 once and "42" next."""
    text = _as_text(tool, value, MAX_KEY_DEPTH)
    if text in (None, "", []):  # A missing id, which unrelated calls would share.
        raise _unfit(tool, repr(value))
    return digest([tenant, tool, text])


def _as_text(tool: str, value: object, depth: int) -> Json:
    if depth < 0:
        raise _unfit(tool, f"a value nested more than {MAX_KEY_DEPTH} deep")
    match value:
        case Enum():
            return _as_text(tool, value.value, depth - 1)
        case None | bool():
            return value
        case str():
            return unicodedata.normalize("NFC", value)
        case int() | float() | Decimal():
            text = f"{Decimal(str(value or 0)):f}"  # Zero has no sign.
            return text.rstrip("0").removesuffix(".") if "." in text else text
        case datetime() if value.tzinfo is not None:
            return value.astimezone(UTC).isoformat()
        case date():
            return value.isoformat()
        case UUID() | PurePath():
            return _as_text(tool, str(value), depth)
        case bytes():
            return value.hex()
        case Secret():
            return {"secret": value.name}
        case tuple() | list():
            return [_as_text(tool, item, depth - 1) for item in value]
        case set() | frozenset():
            return [*sorted(digest(_as_text(tool, item, depth - 1)) for item in value)]
        case Mapping():
            return [*sorted(digest(_as_text(tool, item, depth - 1)) for item in value.items())]
    raise _unfit(tool, type(value).__name__)


def _unfit(tool: str, what: str) -> Refusal:
    return Refusal(
        "tool.invalid",
        f"The once_per function of tool {tool!r} returned {what}, so the call was not sent. "
        "Return a string that isn't empty, a number, a UUID or a date, or a tuple of those.",
    )
