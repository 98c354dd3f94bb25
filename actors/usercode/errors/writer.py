"""Taking an exception apart into a record, which `reader.py` puts together again.

Each part is an object whose one key says what it is: a `value` of the codec's, another `error`, an
`http` object, or a `list`, `tuple` or `dict` that holds some of those. `null` is a part not kept.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import MemberDescriptorType
from typing import Any, get_args

from affidavit.actors.usercode.errors.classes import lineage_of, lost_attributes
from affidavit.actors.usercode.errors.libraries import (
    HttpWriter,
    is_credential,
    validation_parts,
    without_credentials,
)
from affidavit.contracts.class_names import stored_name
from affidavit.contracts.payloads import storable
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.values.stored.instances import layout_of

_DEEPEST = 16
"""Levels of errors and containers. With a value's own levels, they fit in what JSON may have."""
_MOST_PARTS = 10_000
"""Errors that refer to each other can be reached in very many ways. Members don't count."""


def safe_text(error: object) -> str:
    try:
        return storable(str(error))
    except Exception:
        return "<its str() failed>"


def message_of(error: BaseException) -> str:
    name, text = type(error).__name__, safe_text(error)
    if isinstance(error, Refusal):
        return text
    return f"{name}: {text}" if text else name


def slots_of(cls: type) -> Iterator[tuple[str, Any]]:
    """Those of `__slots__`, and built-in ones such as `errno`. A subclass's come last."""
    for base in reversed(cls.__mro__):
        # A group is made from its members, and an AttributeError's `obj` can be anything at all.
        if base not in (BaseException, BaseExceptionGroup, AttributeError):
            members = vars(base).items()
            yield from ((k, v) for k, v in members if type(v) is MemberDescriptorType)
    if issubclass(cls, AttributeError):
        yield "name", vars(AttributeError)["name"]


class ErrorWriter:
    """Writes one record."""

    def __init__(self) -> None:
        self._http = HttpWriter()
        self._parts_left = _MOST_PARTS

    def record(self, error: BaseException, traceback: str) -> bytes:
        data = dumps({**self._fields(error, ()), "traceback": traceback})
        for userinfo in self._http.userinfo:
            data = data.replace(b"://" + dumps(storable(userinfo))[1:-1], b"://")
        return data

    def _fields(self, error: BaseException, around: tuple[int, ...]) -> dict[str, Json]:
        """`around` has the id of each error and container that this one is inside."""
        around = (*around, id(error))
        cls = type(error)
        module, name = stored_name(cls)
        fields = {
            "message": message_of(error),
            "module": module,
            "type": name,
            "text": safe_text(error),
            "lineage": lineage_of(cls),
            "attributes": dict.fromkeys(lost_attributes(error))
            | {name: self._part(value, around, name) for name, value in _attributes(error)},
        }
        if error.__cause__ is not None:
            fields["cause"] = self._part(error.__cause__, around)
        if isinstance(error, Refusal):
            fields["code"] = error.code
        if isinstance(error, BaseExceptionGroup):
            fields["title"] = storable(error.message)
            fields["members"] = [self._member(member, around) for member in error.exceptions]
        elif validation := validation_parts(error):
            options, lines = validation
            fields["options"] = options
            fields["lines"] = [self._line(line, around) for line in lines]
        else:
            fields["args"] = self._part(error.args, around)
        return fields

    def _member(self, error: BaseException, around: tuple[int, ...]) -> Json:
        if len(around) < _DEEPEST:
            with suppress(Exception):
                return self._fields(error, around)
        return {"message": message_of(error), "lineage": None}

    def _line(self, line: dict[str, Any], around: tuple[int, ...]) -> Json:
        parts = {key: self._part(value, around) for key, value in line.items() if key != "ctx"}
        if "ctx" in line:
            parts["ctx"] = {key: self._part(value, around) for key, value in line["ctx"].items()}
        return parts

    def _part(self, value: Any, around: tuple[int, ...], name: str = "") -> Json:
        with suppress(Exception):  # Reading a value can run any code.
            return self._whole(value, around, name)
        return None

    def _whole(self, value: Any, around: tuple[int, ...], name: str) -> Json:
        """Raises unless all of `value` can be kept."""
        if name.lower().endswith("headers") and "request" in name.lower() and value:
            raise ValueError("A request's headers are never stored.")
        kind = type(value)
        if isinstance(value, BaseException):
            self._enter(value, around)
            return {"error": self._fields(value, around)}
        if http := self._http.parts(value):
            library, what, parts = http
            return {"http": [library, what, encode(parts)]}
        with suppress(Refusal, RecursionError):
            return _value(value, name)
        if kind not in (list, tuple, dict):
            raise TypeError(f"A {kind.__name__} has no stored form.")
        self._enter(value, around)
        inside = (*around, id(value))
        if kind is not dict:
            return {kind.__name__: [self._whole(item, inside, "") for item in value]}
        items = [(k, v) for k, v in value.items() if not is_credential(k, under=name)]
        return {"dict": [[_value(k, ""), self._whole(v, inside, str(k))] for k, v in items]}

    def _enter(self, value: object, around: tuple[int, ...]) -> None:
        self._parts_left -= 1
        if id(value) in around or len(around) >= _DEEPEST or self._parts_left < 0:
            raise ValueError("It is inside itself, too deep, or one part too many.")


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    held = dict(vars(error))
    for name, slot in slots_of(type(error)):
        with suppress(AttributeError):
            # A built-in slot reads `None` when it is empty, and `str` tells the two apart.
            if (value := slot.__get__(error)) is not None or "__slots__" in vars(slot.__objclass__):
                held[name] = value
    return ((name, value) for name, value in held.items() if not name.startswith("__aff"))


def _value(value: object, name: str) -> Json:
    annotation = own_type(value)
    typed = [cls for cls in get_args(annotation) if issubclass(cls, Enum) or layout_of(cls)]
    tree = without_credentials(encode(value, annotation), name)
    return {"value": [tree, *map(stored_name, typed)]}
