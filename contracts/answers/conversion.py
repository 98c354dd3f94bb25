"""Values and text as a shape wants them. What doesn't fit raises a `Fault` that says where."""

import math
import operator
import re
from base64 import b64decode
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from importlib import import_module
from itertools import chain, repeat
from pathlib import PurePath
from typing import Any
from uuid import UUID

from affidavit.contracts.answers.shapes import (
    ANY,
    SCALARS,
    Shape,
    in_words,
    index_of,
    index_written,
    is_checked_by_pydantic,
)
from affidavit.contracts.phrases import listed
from affidavit.contracts.values import hints
from affidavit.contracts.values.codec import decode_plain, encode
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.locations import KEY, Fault, segment
from affidavit.contracts.values.placeholders import Secret
from affidavit.contracts.values.strict_json import parse_json
from affidavit.contracts.values.typecheck import mismatch

_WHOLE = re.compile(r"[+-]?[0-9]+")
_NUMBER = re.compile(r"[+-]?([0-9]++\.?[0-9]*+|\.[0-9]++)([eE][+-]?[0-9]{1,3})?")
_SHOWN_SECONDS = re.compile(r"^(-?)PT(.+)S$")
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_NOTHINGS = {"": None, "null": None, "none": None}
_COMPARISONS: Mapping[str, Callable[[Any, Any], bool]] = {
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le")},
    "min_length": operator.ge,
    "max_length": operator.le,
    "multiple_of": lambda number, step: Fraction(number) % Fraction(step) == 0,
    "decimal_places": lambda number, places: (
        (Fraction(number) * 10 ** int(places)).denominator == 1
    ),
}


def _matching(pattern: re.Pattern[str], text: str) -> str:
    """Python's own parsers also take `1_000`, `nan` and other scripts' digits."""
    if not pattern.fullmatch(text):
        raise ValueError(text)
    return text


def _float(text: str) -> float:
    if not math.isfinite(number := float(_matching(_NUMBER, text))):
        raise ValueError(text)
    return number


# JSON has no form for these, so they are text there too.
_QUOTED: Mapping[str, Callable[[str], object]] = {
    "Decimal": lambda text: Decimal(_matching(_NUMBER, text)),
    "UUID": UUID,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda text: timedelta(seconds=_float(_SHOWN_SECONDS.sub(r"\1\2", text))),
    "bytes": lambda text: b64decode(text, validate=True),
}
_FROM_TEXT: Mapping[str, Callable[[str], object]] = {
    **_QUOTED,
    "int": lambda text: int(_matching(_WHOLE, text)),
    "float": _float,
    "bool": lambda text: _TRUTHS[text.lower()],
    "None": lambda text: _NOTHINGS[text.lower()],
}


def fitted(value: Any, shape: Shape) -> Any:
    """`value`, with what JSON can't spell, such as a date, read from its text."""
    match shape:
        case {"one_of": choices}:
            if (index := index_of(value, choices)) is None:
                raise _wrong(shape, value)
            return value if isinstance(value, Enum) else decode_plain(choices[index])
        case {"union": members}:
            as_it_is = hints.describe(type(value))
            return _first(fitted, value, shape, sorted(members, key=lambda m: m != as_it_is))
        case {"bounded": inner, "bounds": bounds}:
            return _within(fitted(value, inner), bounds, shape)
        case {"pydantic": str(name)} if is_checked_by_pydantic(name):
            return _validated(value, name)
        case "list" | {"each": _} | {"items": _}:
            return _items(value, shape)
        case "dict":
            return _entries(value, ANY, ANY, shape)
        case {"keys": keys, "values": values}:
            return _entries(value, keys, values, shape)
        case {"class": _}:
            return _object(value, shape)
        case "Path" if not (value and isinstance(value, str | PurePath)):
            raise _wrong(shape, value)
        case "Any":
            encode(value, path="answer")
        case str() if shape in SCALARS:
            return _scalar(value, shape)
    return value


def from_text(text: str, shape: Shape) -> Any:
    """The value of that shape which `text` spells. Where the shape takes any text, that is it."""
    match shape:
        case {"one_of": choices}:
            if (index := index_written(text, choices)) is None:
                raise _wrong(shape, text)
            return decode_plain(choices[index])
        case {"union": members} if "None" in members and not text.strip():
            return None
        case {"union": members}:
            return _first(from_text, text, shape, sorted(members, key=lambda m: m != "str"))
        case {"bounded": inner, "bounds": bounds}:
            return _within(from_text(text, inner), bounds, shape)
        case {"pydantic": _}:
            return fitted(text.strip(), shape)
        case "list" | "dict" | dict():
            return from_json(text, shape)
        case str() if shape in _FROM_TEXT:
            return _parsed(text, shape)
    return fitted(text, shape)


def retyped(entered: Any, old: Any) -> Any:
    """What was entered in place of `old`, with those of its types that JSON doesn't spell."""
    name = hints.describe(type(old))
    if name in _QUOTED and type(entered) in (str, int, float):
        entered = _scalar(entered, name)
    if type(entered) is type(old) is datetime and old.tzinfo and not entered.tzinfo:
        raise Fault(f"{entered.isoformat()} has no time zone. End it with one, such as +00:00")
    if isinstance(entered, dict) and isinstance(old, dict):
        keys = {str(readable(key)): key for key in old}
        return {
            (own := keys.get(key, key)): _at(segment(key), retyped, item, old.get(own))
            for key, item in entered.items()
        }
    if type(entered) is list and type(old) in (list, tuple, set, frozenset) and old:
        olds = chain(old, repeat(next(iter(old)) if len(set(map(type, old))) == 1 else None))
        pairs = enumerate(zip(entered, olds, strict=False))
        items = [_at(segment(index), retyped, *pair) for index, pair in pairs]
        return type(old)(items) if all(isinstance(i, Hashable) for i in items) else items
    return entered


def from_json(text: str, shape: Shape) -> Any:
    try:
        value = parse_json(text)
    except ValueError as error:
        raise Fault(f"{text!r:.60} is not valid JSON: {error}") from None
    return fitted(value, shape)


def _wrong(shape: Shape, value: object, advice: str = "") -> Fault:
    quotable = type(value) in (str, bool, float) or (type(value) is int and abs(value) < 2**64)
    got = f"{value!r:.60}" if quotable else f"a value of type {hints.describe(type(value))}"
    if value is None or (type(value) is str and not value):
        got = "nothing" if value is None else "no text"
    return Fault(f"expected {in_words(shape)}, got {got}{advice}")


def _parsed(text: str, name: str) -> Any:
    try:
        return _FROM_TEXT[name](text.strip())
    except (ValueError, KeyError, ArithmeticError):
        raise _wrong(name, text) from None


def _scalar(value: Any, name: str) -> Any:
    kind, cls = type(value), SCALARS[name]
    if kind is cls or (kind is Secret and cls is str):
        return value
    if kind is str and name in _QUOTED:
        return _parsed(value, name)
    with suppress(OverflowError, ValueError):
        if kind is int and cls in (float, Decimal):
            return cls(value)
        if kind in (int, float) and cls is timedelta:
            return timedelta(seconds=value)
    inexact = kind is float and cls is Decimal
    raise _wrong(name, value, ". Put it in quotes, to keep it exact" if inexact else "")


def _validated(value: Any, name: str) -> Any:
    try:
        pydantic = import_module("pydantic")
        valid = pydantic.TypeAdapter(getattr(pydantic, name)).validate_python(value)
    except (ImportError, AttributeError):
        raise Fault(f"only a process that has pydantic's {name} can check it") from None
    except ValueError:
        raise _wrong({"pydantic": name}, value) from None
    return valid if isinstance(valid, date) else value


def _first(
    read: Callable[[Any, Shape], Any], given: Any, union: Shape, members: Iterable[Shape]
) -> Any:
    inner = []
    for member in members:
        try:
            return read(given, member)
        except Fault as fault:
            inner += [fault] if fault.path() != "$" else []
    # A member that got past the outermost shape is the one that was meant.
    raise inner[0] if len(inner) == 1 else _wrong(union, given)


def _within(value: Any, bounds: Mapping[str, str], shape: Shape) -> Any:
    if not all(_holds(value, name, limit) for name, limit in bounds.items()):
        raise _wrong(shape, str(value) if type(value) is Decimal else value)
    return value


def _holds(value: Any, bound: str, limit: str) -> bool:
    """A bound on a union says nothing of the members that it can't apply to."""
    if bound == "pattern":
        return type(value) is not str or re.search(limit, value) is not None
    if bound.endswith("length"):
        return not isinstance(value, Sized) or _COMPARISONS[bound](len(value), Decimal(limit))
    if type(value) not in (int, float, Decimal):
        return True
    number = Decimal(str(value) if type(value) is float else value)
    if bound in ("multiple_of", "decimal_places") and not (
        number.is_finite() and abs(number.adjusted()) < 1000
    ):
        return False
    return not number.is_nan() and _COMPARISONS[bound](number, Decimal(limit))


def _at(step: str, read: Callable[[Any, Shape], Any], given: Any, shape: Shape) -> Any:
    try:
        return read(given, shape)
    except Fault as fault:
        raise fault.under(step) from None


def _items(value: Any, shape: Shape) -> Any:
    if type(value) not in (list, tuple, set, frozenset):
        raise _wrong(shape, value)
    parts = {"each": ANY} if shape == "list" else shape
    shapes = parts["items"] if "items" in parts else [parts["each"]] * len(value)
    if len(shapes) != len(value):
        raise Fault(f"expected {len(shapes)} items, got {len(value)}")
    return [_at(segment(i), fitted, item, shapes[i]) for i, item in enumerate(value)]


def _entries(value: Any, keys: Shape, values: Shape, shape: Shape) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise _wrong(shape, value)
    entries = {}
    for key, item in value.items():
        name = _at(KEY, from_text if type(key) is str else fitted, key, keys)
        name = key if isinstance(name, list | dict) else name
        if name in entries:
            raise Fault("two of its keys spell the same value")
        entries[name] = _at(segment(key), fitted, item, values)
    return entries


def _object(value: Any, shape: Shape) -> Any:
    cls = type(value)
    if hints.has_fields(cls) and shape["class"] in (base.__name__ for base in cls.__mro__):
        if problem := mismatch(value, cls):
            raise Fault(f"this {cls.__name__} doesn't fit its own annotations at {problem}")
        return value
    if not isinstance(value, dict) or shape["fields"] is None:
        raise _wrong(shape, value)
    known = {key: part for key, part, _ in shape["fields"]}
    # An approver is shown a value by its fields' names, and edits that.
    keys = {n: key for n, key in shape.get("aliases", {}).items() if n not in known}
    value = {n if keys.get(n, n) in value else keys[n]: item for n, item in value.items()}
    for key in () if shape["open"] else value:
        if key not in known:
            raise Fault(f"the only fields are {listed(known, most=20)}").under(segment(key))
    for key, part, required in shape["fields"]:
        if required and key not in value:
            raise Fault(f"expected {in_words(part)}, but it is missing").under(segment(key))
    return {
        key: _at(segment(key), fitted, item, known.get(key, ANY)) for key, item in value.items()
    }
