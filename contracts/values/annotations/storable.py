"""Whether an annotation rules out storing its values. What can't be judged passes."""

from collections import OrderedDict, abc
from collections.abc import Iterable
from enum import Enum
from typing import Any, get_args, get_origin

from affidavit.contracts.values.annotations import hints
from affidavit.contracts.values.annotations.hints import NoneType
from affidavit.contracts.values.annotations.samples import required_fields
from affidavit.contracts.values.placeholders import Secret
from affidavit.contracts.values.stored import instances, library, scalars

_DEEPEST = 12
_CONTAINERS = (dict, list, tuple, set, frozenset, OrderedDict)
_PLAIN = (*_CONTAINERS, *scalars.BY_TYPE, bool, NoneType, Secret)


def unstorable(annotation: Any) -> str | None:
    """The class at fault, if no value of `annotation` can be stored but `None` or an empty one."""
    annotation = hints.bare(annotation)
    if hints.is_union(annotation):
        return _in_all([each for each in get_args(annotation) if each is not NoneType], ())
    return _unstorable(annotation, ())


def _unstorable(annotation: Any, around: tuple[Any, ...]) -> str | None:
    annotation = hints.bare(annotation)
    cls = get_origin(annotation) or annotation
    if annotation in around or len(around) > _DEEPEST:
        return None
    around = (*around, annotation)
    if hints.is_union(annotation):
        return _in_all(get_args(annotation), around)
    if not isinstance(cls, type) or _is_open(cls):
        return None
    if hints.is_typed_dict(cls) or instances.layout_of(cls):
        fields = hints.field_hints(annotation)
        return _in_any((fields[name] for name in required_fields(cls).values()), around)
    if any(issubclass(known, cls) for known in (*_PLAIN, *library.loaded_classes())):
        holds_values = issubclass(cls, abc.Iterable) and not cls.__module__.startswith("numpy")
        return _in_any(get_args(annotation), around) if holds_values else None
    return None if _has_storable_kind(cls) else hints.describe(cls)


def _is_open(cls: type) -> bool:
    """Whether its values may be of any class. pydantic's `EmailStr`, for one, stands for `str`."""
    if cls in (Any, abc.Awaitable, abc.Coroutine) or getattr(cls, "_is_protocol", False):
        return True
    return hasattr(cls, "__get_pydantic_core_schema__") and not hints.has_fields(cls)


def _has_storable_kind(cls: Any) -> bool:
    if issubclass(cls, Enum) or instances.layout_of(cls) or library.conversion_of(cls):
        return True
    return hints.names_subclasses(cls) and any(map(_has_storable_kind, type.__subclasses__(cls)))


def _in_any(annotations: Iterable[Any], around: tuple[Any, ...]) -> str | None:
    return next(filter(None, (_unstorable(each, around) for each in annotations)), None)


def _in_all(annotations: Iterable[Any], around: tuple[Any, ...]) -> str | None:
    faults = [_unstorable(each, around) for each in annotations]
    return faults[0] if all(faults) else None
