"""A plain value of a type, for a dry run whose tool has no simulator."""

from collections import abc
from datetime import UTC, date, datetime
from enum import Enum
from typing import Any, TypeVar
from uuid import UUID

from affidavit.contracts.values import hints
from affidavit.contracts.values.hints import NoneType
from affidavit.contracts.values.stored import library

_FIXED = {datetime: datetime(2000, 1, 1, tzinfo=UTC), date: date(2000, 1, 1), UUID: UUID(int=0)}
_CONTAINERS = (list, dict, set)
_DEEPEST = 12


def sample_of(annotation: Any, depth: int = 0) -> Any:
    """Zero, empty or first, with every required field. Raises `TypeError` if it has none."""
    form = hints.form_of(annotation)
    if form.cls in (Any, NoneType, object) or isinstance(form.cls, TypeVar):
        return None
    if depth > _DEEPEST:
        raise TypeError(f"{hints.describe(form.annotation)} contains itself")
    match form:
        case hints.Choices():
            return form.arguments[0]
        case hints.Union(arguments=members):
            others = [member for member in members if member is not NoneType]
            return None if depth and NoneType in members else sample_of(others[0], depth + 1)
        case hints.FixedTuple():
            return tuple(sample_of(item, depth + 1) for item in form.arguments)
        case hints.Fields(cls=cls, hints=types, required=required):
            given = {key: sample_of(types[name], depth + 1) for name, key in required.items()}
            return cls.model_construct(**given) if hints.is_model(cls) else cls(**given)
    return _without_fields(form.cls)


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
