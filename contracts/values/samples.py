"""A plain value of a type, for a dry run whose tool has no simulator."""

import dataclasses
from collections import abc
from datetime import UTC, date, datetime
from enum import Enum
from typing import Any, Literal, TypeVar, get_args, get_origin
from uuid import UUID

import attrs

from affidavit.contracts.values import hints
from affidavit.contracts.values.hints import NoneType
from affidavit.contracts.values.stored import library

_FIXED = {datetime: datetime(2000, 1, 1, tzinfo=UTC), date: date(2000, 1, 1), UUID: UUID(int=0)}
_CONTAINERS = (list, dict, set)
_DEEPEST = 12


def sample_of(annotation: Any, depth: int = 0) -> Any:
    """Zero, empty or first, with every required field. Raises `TypeError` if it has none."""
    annotation = hints.bare(annotation)
    if annotation in (Any, NoneType, object) or isinstance(annotation, TypeVar):
        return None
    if depth > _DEEPEST:
        raise TypeError(f"{hints.describe(annotation)} contains itself")
    if get_origin(annotation) is Literal:
        return get_args(annotation)[0]
    if hints.is_union(annotation):
        members = get_args(annotation)
        others = [member for member in members if member is not NoneType]
        return None if depth and NoneType in members else sample_of(others[0], depth + 1)
    if items := hints.tuple_items(annotation):
        return tuple(sample_of(item, depth + 1) for item in items)
    cls = get_origin(annotation) or annotation
    if hints.is_typed_dict(cls) or (hints.has_fields(cls) and not issubclass(cls, Enum)):
        types = hints.field_hints(annotation)
        given = {
            key: sample_of(types[name], depth + 1) for key, name in required_fields(cls).items()
        }
        return cls.model_construct(**given) if hints.is_model(cls) else cls(**given)
    return _without_fields(cls)


def _without_fields(cls: Any) -> Any:
    if cls in _FIXED:
        return _FIXED[cls]
    if (conversion := library.conversion_of(cls)) and conversion.sample is not None:
        return conversion.rebuilt(conversion.sample)
    if issubclass(cls, Enum):
        return next(iter(cls))
    if cls.__module__ == abc.__name__:
        return next(empty() for empty in _CONTAINERS if issubclass(empty, cls))
    return cls()


def required_fields(cls: Any) -> dict[str, str]:
    """The fields that have no default, by the keyword that the constructor takes for each."""
    if attrs.has(cls):
        return {f.alias: f.name for f in attrs.fields(cls) if f.init and f.default is attrs.NOTHING}
    if hints.is_typed_dict(cls):
        names = [name for name in hints.field_names(cls) if name in hints.required_keys(cls)]
    elif hints.is_model(cls):
        names = [name for name, field in cls.model_fields.items() if field.is_required()]
    elif hints.is_named_tuple(cls):
        names = [name for name in cls._fields if name not in cls._field_defaults]
    else:
        unset = dataclasses.MISSING
        fields = dataclasses.fields(cls)
        names = [f.name for f in fields if f.init and f.default is f.default_factory is unset]
    return {name: name for name in names}
