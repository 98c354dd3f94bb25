"""JSON trees as bytes: as they are stored, and in the canonical form of RFC 8785."""

import math
from decimal import Decimal
from hashlib import sha256
from typing import Any, TypeAlias

import orjson

from affidavit.contracts.refusals import Refusal

Json: TypeAlias = Any
"""`None`, a bool, int, float or str, a list of these, or a dict of them with string keys."""

MAX_SAFE_INTEGER = 2**53 - 1
_ORJSON_BUFFER_BYTES = 4096
"""However short orjson's result is, it holds on to this much, which a copy doesn't."""


def dumps(tree: Json) -> bytes:
    """Compact JSON, with keys in their order. Users' values go through `encode` first."""
    try:
        data = orjson.dumps(tree)
    except orjson.JSONEncodeError as error:
        raise _not_json(error) from None
    return bytes(memoryview(data)) if len(data) < _ORJSON_BUFFER_BYTES else data


def dumps_text(tree: Json) -> str:
    try:
        return orjson.dumps(tree).decode()
    except orjson.JSONEncodeError as error:
        raise _not_json(error) from None


def loads(data: bytes | str) -> Json:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise Refusal(
            "value.malformed",
            f"The text is not valid JSON: {error.msg} at line {error.lineno}, "
            f"column {error.colno}.",
        ) from None


def canonical(tree: Json) -> bytes:
    """The RFC 8785 form. It takes every number for a double, so `encode` tags what that blurs."""
    try:
        if _sorting_suffices([tree]):
            return orjson.dumps(tree, option=orjson.OPT_SORT_KEYS)
        return orjson.dumps(_arranged(tree))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise _not_json(error) from None


def digest(tree: Json) -> str:
    """The hex SHA-256 of the canonical form, which key order doesn't change."""
    return sha256(canonical(tree)).hexdigest()


def _not_json(error: Exception) -> Refusal:
    reason = "it holds a lone surrogate" if isinstance(error, UnicodeError) else error
    return Refusal("value.unsupported", f"The value can't be written as JSON: {reason}.")


def _sorting_suffices(items: Any) -> bool:
    """Whether orjson's sorted output is already canonical, as it is for most trees."""
    for item in items:
        kind = type(item)
        if kind is str or item is None or kind is bool:
            continue
        if kind is dict:
            if not ("".join(item).isascii() and _sorting_suffices(item.values())):
                return False
        elif kind is int:
            if not -MAX_SAFE_INTEGER <= item <= MAX_SAFE_INTEGER:
                return False
        elif kind is float:
            if not _prints_alike(item):
                return False
        elif not ((kind is list or kind is tuple) and _sorting_suffices(item)):
            return False
    return True


def _prints_alike(number: float) -> bool:
    return 1e-4 <= abs(number) < 1e15 and not number.is_integer()


def _arranged(tree: Json) -> Json:
    if tree is None or isinstance(tree, str | bool):
        return tree
    if isinstance(tree, dict):
        return {key: _arranged(tree[key]) for key in sorted(tree, key=_code_units)}
    if isinstance(tree, list | tuple):
        return list(map(_arranged, tree))
    if isinstance(tree, int):
        return tree if abs(tree) <= MAX_SAFE_INTEGER else orjson.Fragment(_number(float(tree)))
    if isinstance(tree, float):
        return tree if _prints_alike(tree) else orjson.Fragment(_number(tree))
    raise TypeError(f"it holds a {type(tree).__name__}")


def _code_units(key: str) -> bytes:
    return str.encode(key, "utf-16-be")


def _number(number: float) -> str:
    """ECMAScript's spelling. Its digits are those of `repr`; only the layout differs."""
    if not math.isfinite(number):
        raise ValueError("it holds a number that is not finite")
    if number == 0:
        return "0"
    text = repr(number)
    mantissa, _, exponent = text.partition("e")
    if not exponent:
        return text.removesuffix(".0")
    if -7 < int(exponent) < 21:
        return format(Decimal(text), "f")
    return f"{mantissa}e{int(exponent):+d}"
