"""Values as plain JSON for people and scripts to read. It is lossy, and never read back."""

import math
from base64 import b64encode
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from affidavit.contracts.limits import DEEPEST_NESTING
from affidavit.contracts.values import hints
from affidavit.contracts.values.jsontext import Json
from affidavit.contracts.values.locations import Fault
from affidavit.contracts.values.placeholders import Secret, Withheld
from affidavit.contracts.values.stored import library
from affidavit.contracts.values.stored.scalars import is_unicode

# Python refuses to print more than 4,300 digits, and so would `json.dumps`.
_MAX_PRINTED_BITS = 14_000
_MAX_PLAIN_EXPONENT = 1_000


def readable(value: object) -> Json:
    """Never refuses: what has no JSON likeness shows as its type, such as `<socket>`."""
    return _readable(value, set())


def _readable(value: Any, enclosing: set[int]) -> Json:
    if isinstance(value, Secret):
        return {"$secret": value.name}
    if isinstance(value, Withheld):
        return {"$withheld": value.reason}
    if isinstance(value, Enum):
        return _readable(value.value, enclosing)
    kind: Any = type(value)
    conversion = library.conversion_of(kind)
    if isinstance(value, str | bytes | bytearray) or not (
        conversion or isinstance(value, Mapping | Sequence | Set) or hints.has_fields(kind)
    ):
        return _scalar(value)
    if id(value) in enclosing or len(enclosing) >= DEEPEST_NESTING:
        return "..."
    enclosing.add(id(value))
    if conversion and not isinstance(value, Mapping):
        tree = _converted(value, conversion, enclosing)
    else:
        tree = _container(value, enclosing)
    enclosing.remove(id(value))
    return tree


def _converted(value: Any, conversion: library.Conversion, enclosing: set[int]) -> Json:
    with suppress(Fault):
        plain = conversion.take_apart(value)[0]
        return _readable(library.masked_secret(plain) if conversion.is_secret else plain, enclosing)
    return _scalar(value)


def _container(value: Any, enclosing: set[int]) -> Json:
    if isinstance(value, Sequence):
        return [_readable(item, enclosing) for item in value]
    if isinstance(value, Set):
        return sorted((_readable(member, enclosing) for member in value), key=_order)
    if not isinstance(value, Mapping):
        names = [name for name in hints.field_names(type(value)) if hasattr(value, name)]
        extra = getattr(value, "__pydantic_extra__", None) or {}
        value = {name: getattr(value, name) for name in names} | extra
    tree = {}
    for key, item in value.items():
        name = str(_readable(key, enclosing))
        while name in tree:  # 1 and "1" are two keys, and neither entry may vanish.
            name += "'"
        tree[name] = _readable(item, enclosing)
    return tree


def _order(tree: Json) -> tuple[bool, Any]:
    return (False, tree) if isinstance(tree, int | float) else (True, str(tree))


def _scalar(value: object) -> Json:
    match value:
        case None | bool():
            return value
        case str() | PurePath() | UUID():
            text = str(value)
            return text if is_unicode(text) else text.encode(errors="backslashreplace").decode()
        case int():
            return int(value) if value.bit_length() <= _MAX_PRINTED_BITS else hex(value)
        case float():
            return float(value) if math.isfinite(value) else repr(float(value))
        case Decimal():
            return format(value, "f" if abs(value.adjusted()) <= _MAX_PLAIN_EXPONENT else "E")
        case bytes() | bytearray():
            return b64encode(value).decode("ascii")
        case date() | time():
            return value.isoformat()
        case timedelta():
            return _duration(value)
    return f"<{type(value).__name__}>"


def _duration(span: timedelta) -> str:
    microseconds = span // timedelta(microseconds=1)
    seconds, fraction = divmod(abs(microseconds), 1_000_000)
    digits = f"{seconds}.{fraction:06}".rstrip("0").rstrip(".")
    return f"{'-' if microseconds < 0 else ''}PT{digits}S"
