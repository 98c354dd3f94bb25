"""An annotation as JSON, so that a process without its classes can check and describe an answer.

A shape is a name in `PLAIN`, or `UNKNOWN`, or an object with one of these sets of keys:

    one_of                  stored values
    union                   shapes
    each                    the shape of every item
    items                   the shape of each item of a fixed tuple
    keys, values            two shapes
    class, fields, open     a name, [key, shape, required] for each field, and if more may be given.
                            For an edit, a model may have `aliases`: by a field's name, its key
    pydantic                a name that `is_checked_by_pydantic`
    bounded, bounds         a shape, and as text a `pattern` or numbers by the names in `_BOUNDS`
"""

import json
import re
from collections import Counter, abc, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated, Any, TypeAlias, get_args, get_origin
from uuid import UUID

from affidavit.contracts.phrases import exact, listed, shortened
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values import hints
from affidavit.contracts.values.codec import decode_plain, encode
from affidavit.contracts.values.hints import NoneType, describe
from affidavit.contracts.values.jsontext import Json, digest
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.values.stored.decoder import tag_of
from affidavit.contracts.values.strict_json import parse_json

Shape: TypeAlias = Json

ANY = "Any"
"""Any value that needs no class to be rebuilt."""
UNKNOWN = ""
"""Only the flow's own code can judge it."""
SCALARS: dict[str, type] = {
    describe(cls): cls
    for cls in (
        *(NoneType, str, int, float, bool, bytes, Decimal, UUID),
        *(date, datetime, time, timedelta),
    )
}
PLAIN = (ANY, "dict", "list", "Path", *SCALARS)
_BOUNDS = ("gt", "ge", "lt", "le", "min_length", "max_length", "multiple_of", "decimal_places")
_PYDANTIC = re.compile(r"\w+(Url|Dsn|Date|Datetime)|EmailStr|IPvAny\w+")

_UNCHECKED_COLLECTIONS = (deque, abc.Container, abc.Reversible)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_DEEPEST = 16
_MOST_PARTS = 2_000


def is_checked_by_pydantic(name: str) -> bool:
    """A shape is read from a store, so it can't name just any type, such as `ImportString`."""
    return bool(_PYDANTIC.fullmatch(name))


def shape_of(annotation: Any, *, with_aliases: bool = False) -> Shape:
    return _Builder(with_aliases).shape(annotation, ())


class _Builder:
    """Where a type contains itself or is vast, the rest is `UNKNOWN`."""

    def __init__(self, with_aliases: bool) -> None:
        self._with_aliases = with_aliases
        self._parts_left = _MOST_PARTS

    def shape(self, annotation: Any, around: tuple[Any, ...], notes: Iterable[Any] = ()) -> Shape:
        self._parts_left -= 1
        form = hints.form_of(annotation)
        if self._parts_left < 0 or len(around) > _DEEPEST or form.annotation in around:
            return UNKNOWN
        if get_origin(annotation) is Annotated:
            notes = (*notes, *get_args(annotation)[1:])
        try:
            shape, bounds = self._unbounded(form, (*around, form.annotation)), _bounds(notes)
        except Exception:  # An annotation can be any object, and must not stop a write.
            return UNKNOWN
        return {"bounded": shape, "bounds": bounds} if bounds and shape else shape

    def _unbounded(self, form: hints.TypeForm, around: tuple[Any, ...]) -> Shape:
        cls = form.cls
        match form:
            case _ if cls is Any or cls is object:
                return ANY
            case hints.Union():
                return {"union": [self.shape(member, around) for member in form.arguments]}
            case hints.Choices():
                return _one_of(form.arguments, form.annotation)
            case hints.FixedTuple():
                return {"items": [self.shape(item, around) for item in form.arguments]}
            case hints.Items() if cls not in _UNCHECKED_COLLECTIONS:
                each = self.shape(form.item, around)
                return "list" if each == ANY else {"each": each}
            case hints.Entries() if cls in _MAPPINGS:
                keys, values = (self.shape(part, around) for part in form.key_and_value)
                return "dict" if keys == values == ANY else {"keys": keys, "values": values}
            case hints.Fields() if hints.is_model(cls):
                return self._model(cls, around)
            case hints.Fields(hints=types, required=required):
                fields = [[n, self.shape(types[n], around), n in required] for n in form.accepted]
                return {"class": cls.__name__, "fields": fields, "open": False}
            case hints.Scalar():
                return _scalar_shape(cls)
        return UNKNOWN

    def _model(self, cls: Any, around: tuple[Any, ...]) -> Shape:
        if cls.__pydantic_root_model__:
            root = self.shape(hints.field_hints(cls)["root"], around)
            return {"union": [root, {"class": cls.__name__, "fields": None, "open": False}]}
        types, config, fields = hints.field_hints(cls), cls.model_config, []
        for name, field in cls.model_fields.items():
            alias = field.validation_alias if config.get("validate_by_alias", True) else None
            key = getattr(alias, "choices", [alias])[0] or name
            if not isinstance(key, str):
                return UNKNOWN
            shape = self.shape(types[name], around, field.metadata)
            fields.append([key, shape, field.is_required()])
        model = {"class": cls.__name__, "fields": fields, "open": config.get("extra") == "allow"}
        keys = zip(cls.model_fields, (key for key, *_ in fields), strict=True)
        aliases = {name: key for name, key in keys if name != key}
        return {**model, "aliases": aliases} if aliases and self._with_aliases else model


def _scalar_shape(cls: type) -> Shape:
    if cls.__module__.startswith("pydantic.") and is_checked_by_pydantic(cls.__name__):
        return {"pydantic": cls.__name__}
    if issubclass(cls, Enum):
        return UNKNOWN if issubclass(cls, Flag) else _one_of(cls, cls)
    if cls in (Path, PurePath, PurePosixPath):
        return "Path"
    return describe(cls) if cls in SCALARS.values() else UNKNOWN


def _one_of(values: Iterable[Any], annotation: Any) -> Shape:
    return {"one_of": [encode(value, annotation) for value in values]}


def _bounds(notes: Iterable[Any]) -> dict[str, str]:
    """As `annotated_types` and pydantic's `Field` state them."""
    bounds: dict[str, str] = {}
    for note in notes:
        if isinstance(inner := getattr(note, "metadata", None), list):
            bounds |= _bounds(inner)
        for name in _BOUNDS:
            if type(limit := getattr(note, name, None)) in (int, float, Decimal):
                bounds[name] = str(limit)
        if _is_portable(pattern := getattr(note, "pattern", None)):
            bounds["pattern"] = str(pattern)
    return bounds


def _is_portable(pattern: object) -> bool:
    """pydantic's patterns are Rust's, which has operators on sets that `re` reads as text."""
    if not isinstance(pattern, str) or any(s in pattern for s in ("[[", "[:", "&&", "--", "~~")):
        return False
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True


# Choosing among the values of a `one_of`


def labels(choices: Sequence[Json]) -> list[str]:
    """What a person sees and types for each. No two are alike, so `1` and `"1"` differ."""
    for label in (_short, _full):
        if len(set(found := [label(choice) for choice in choices])) == len(choices):
            return found
    counts = Counter(found)
    return [text if counts[text] == 1 else f"{text} #{n}" for n, text in enumerate(found, 1)]


def index_of(value: object, choices: Sequence[Json]) -> int | None:
    """The choice that equals `value`, or else the only one that does as plain data."""
    wanted = digest(encode(value, own_type(value), path="answer"))
    digests = [digest(choice) for choice in choices]
    if wanted in digests:
        return digests.index(wanted)
    return _only(choices, lambda choice: digest(encode(decode_plain(choice))) == wanted)


def index_written(text: str, choices: Sequence[Json]) -> int | None:
    """The choice with that label, or else the only one that `text` names or spells in JSON."""
    if text in (shown := labels(choices)):
        return shown.index(text)
    if (named := _only(choices, lambda choice: _member_name(choice) == text)) is not None:
        return named
    with suppress(ValueError, Refusal):
        return index_of(parse_json(text), choices)
    return None


def _only(choices: Sequence[Json], is_meant: Callable[[Json], bool]) -> int | None:
    meant = [index for index, choice in enumerate(choices) if is_meant(choice)]
    return meant[0] if len(meant) == 1 else None


def _member_name(choice: Json) -> Any:
    return choice["$enum"]["name"] if tag_of(choice) == "$enum" else None


def _short(choice: Json) -> str:
    plain = decode_plain(choice)
    if isinstance(plain, str):
        return plain if plain.strip() else exact(plain)
    return _member_name(choice) or exact(plain).strip('"')


def _full(choice: Json) -> str:
    name = _member_name(choice)
    return f"{choice['$enum']['class']}.{name}" if name else exact(decode_plain(choice))


# A shape in words, for the person who is to answer

_WORDS = {
    "None": "nothing",
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "Decimal": "a number",
    "bool": "yes or no",
    "bytes": "bytes in base64",
    "UUID": "a UUID",
    "Path": "a path",
    "date": "a date such as 2025-01-31",
    "datetime": "a time such as 2025-01-31T09:00Z",
    "time": "a time of day such as 09:00",
    "timedelta": "a number of seconds",
    "dict": "a JSON object",
    "list": "a JSON list",
}
_BOUND_WORDS = {
    "gt": "above {}",
    "ge": "at least {}",
    "lt": "below {}",
    "le": "at most {}",
    "min_length": "at least {} long",
    "max_length": "at most {} long",
    "multiple_of": "a multiple of {}",
    "decimal_places": "with at most {} decimal places",
    "pattern": "matching {}",
}
_LONGEST = 600


def in_words(shape: Shape) -> str:
    match shape:
        case {"one_of": choices}:
            return f"one of {listed(labels(choices), most=20)}"
        case {"union": members}:
            return " or ".join(dict.fromkeys(map(in_words, filter(_can_be_entered, members))))
        case {"bounded": inner, "bounds": bounds}:
            limits = (_BOUND_WORDS[name].format(limit) for name, limit in bounds.items())
            return f"{in_words(inner)}, {' and '.join(limits)}"
        case {"pydantic": name}:
            return f"a valid {name}"
        case dict():
            return f"JSON like {shortened(_outline(shape), _LONGEST)}"
    return _WORDS.get(shape, "any value")


def _can_be_entered(shape: Shape) -> bool:
    return not (isinstance(shape, dict) and shape.get("fields", ()) is None)


def _outline(shape: Shape) -> str:
    match shape:
        case {"one_of": choices}:
            return " | ".join(exact(decode_plain(choice)) for choice in choices)
        case {"union": members}:
            return " | ".join(map(_outline, filter(_can_be_entered, members)))
        case {"bounded": inner}:
            return _outline(inner)
        case {"pydantic": name}:
            return str(name)
        case {"each": each}:
            return f"[{_outline(each)}, ...]"
        case {"items": items}:
            return f"[{', '.join(map(_outline, items))}]"
        case {"keys": keys, "values": values}:
            return f"{{{_outline(keys)}: {_outline(values)}, ...}}"
        case {"fields": list(fields)}:
            parts = (
                f"{json.dumps(key, ensure_ascii=False)}{'' if required else '?'}: {_outline(part)}"
                for key, part, required in fields
            )
            return f"{{{', '.join(parts)}}}"
    return "null" if shape == "None" else str(shape or "...")
