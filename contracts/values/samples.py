"""A plain value of a type, for a dry run whose tool has no simulator."""

import dataclasses
import enum
import types
import typing
from collections import abc
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID

import attrs

_EMPTY = (str, bytes, int, float, bool, dict, list, set, frozenset, tuple, Decimal, time, timedelta)
_FIXED = {datetime: datetime(2000, 1, 1, tzinfo=UTC), date: date(2000, 1, 1), UUID: UUID(int=0)}
_CONTAINERS = (list, dict, set)
_DEEPEST = 12


def sample_of(annotation: Any, depth: int = 0) -> Any:
    """Zero, empty or first, with every required field. Raises `TypeError` if it has none."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (Any, None, type(None), object) or isinstance(annotation, typing.TypeVar):
        return None
    if depth > _DEEPEST:
        raise TypeError(f"{annotation!r} contains itself")
    if origin is typing.Literal:
        return arguments[0]
    if origin in (typing.Annotated, typing.Required):
        return sample_of(arguments[0], depth)
    if origin in (typing.Union, types.UnionType):
        others = [member for member in arguments if member is not type(None)]
        return None if len(others) < len(arguments) and depth else sample_of(others[0], depth + 1)
    if origin is tuple and arguments and arguments[-1] is not ...:
        return tuple(sample_of(member, depth + 1) for member in arguments)
    if inner := getattr(annotation, "__supertype__", None) or getattr(
        annotation, "__value__", None
    ):
        return sample_of(inner, depth + 1)
    return _instance(origin or annotation, depth + 1)


def _instance(cls: Any, depth: int) -> Any:
    if cls in _EMPTY:
        return cls()
    if cls in _FIXED:
        return _FIXED[cls]
    if isinstance(cls, enum.EnumMeta):
        return next(iter(cls))
    if cls.__module__ == abc.__name__:
        return next(empty() for empty in _CONTAINERS if issubclass(empty, cls))
    hints = {} if hasattr(cls, "model_fields") else get_type_hints(cls)
    if hasattr(cls, "__required_keys__"):
        return {
            name: sample_of(hints[name], depth) for name in hints if name in cls.__required_keys__
        }
    if hasattr(cls, "model_fields"):
        fields = {name: f.annotation for name, f in cls.model_fields.items() if f.is_required()}
        return cls.model_construct(**{name: sample_of(f, depth) for name, f in fields.items()})
    if attrs.has(cls):
        required = {
            f.alias: f.name for f in attrs.fields(cls) if f.init and f.default is attrs.NOTHING
        }
    elif dataclasses.is_dataclass(cls):
        unset = dataclasses.MISSING
        required = {
            f.name: f.name
            for f in dataclasses.fields(cls)
            if f.init and f.default is unset and f.default_factory is unset
        }
    else:
        optional = getattr(cls, "_field_defaults", ())
        required = {name: name for name in getattr(cls, "_fields", ()) if name not in optional}
    make: Any = cls
    return make(**{key: sample_of(hints.get(name, Any), depth) for key, name in required.items()})
