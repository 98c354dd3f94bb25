"""The name and version under which a value is recorded, and the check made when it is written."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from affidavit.contracts.names import as_printed, checked_name
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values import hints
from affidavit.contracts.values.jsontext import MAX_SAFE_INTEGER
from affidavit.contracts.values.locations import segment
from affidavit.contracts.values.typecheck import mismatch

_Class = TypeVar("_Class", bound=type)
_MARK = "__affidavit_schema__"
_FLAT = frozenset({str, int, float, bool, type(None)})
_UNTYPED = frozenset({str, int, float, bool, dict})


def schema(name: str, *, version: int = 1) -> Callable[[_Class], _Class]:
    """Name and version an attrs class, a dataclass or a pydantic model, but not its subclasses."""
    if isinstance(name, type):
        raise Refusal("option.invalid", 'A schema needs a name. Write @af.schema("its_name").')
    name = checked_name("a schema's name", as_printed(name))
    if type(version) is not int or not 1 <= version <= MAX_SAFE_INTEGER:
        raise Refusal(
            "option.invalid",
            f"{version!r:.40} can't be the version of the schema {name!r}. "
            "Use a whole number, from 1.",
        )

    def mark(cls: _Class) -> _Class:
        if not hints.has_fields(cls):
            raise Refusal(
                "option.invalid",
                f"{hints.describe(cls)} can't be the schema {name!r}: it is not an attrs class, a "
                "dataclass or a pydantic model. Put @af.schema above its other decorators.",
            )
        setattr(cls, _MARK, (name, version))
        return cls

    return mark


def schema_of(value: object) -> tuple[str, int]:
    cls = type(value)
    if cls in _UNTYPED:
        return cls.__name__, 1
    if (item := _item_class(value)) is not None:
        name, version = _declared(item) or (item.__name__, 1)
        return f"{cls.__name__}[{name}]", version
    return _declared(cls) or ("None" if value is None else cls.__name__, 1)


def schema_problem(value: object) -> str | None:
    """Where a typed value, however deep in lists and dicts, breaks its annotations.

    It quotes no value.
    """
    try:
        return _first_problem(value, set())
    except RecursionError:
        return None  # Too deep to judge, and too deep to store: `encode` says so.


def _first_problem(value: Any, seen: set[int]) -> str | None:
    if type(value) not in (dict, list, tuple):
        return _problem(value) if _is_typed(type(value)) else None
    if id(value) in seen:
        return None
    seen.add(id(value))
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) not in _FLAT and (problem := _first_problem(item, seen)):
            return f"${segment(key)}{problem.removeprefix('$')}"
    return None


def _problem(value: Any) -> str | None:
    cls = type(value)
    for name in hints.field_names(cls) if _declared(cls) else ():
        if not hasattr(value, name):
            return f"$.{name}: it is missing"
        if hints.is_model(cls) and not _serializes(value, name):
            expected = hints.describe(hints.field_hints(cls)[name])
            return f"$.{name}: expected {expected}, got {type(getattr(value, name)).__name__}"
    return mismatch(value, cls)


def _serializes(model: Any, name: str) -> bool:
    """Assignment and `model_construct` skip validation, and validators may not run twice."""
    try:
        model.model_dump(include={name}, warnings="error")
    except (TypeError, ValueError):
        return False
    return True


def _declared(cls: type) -> tuple[str, int] | None:
    own = cls.__dict__
    origin = own.get("__pydantic_generic_metadata__", {}).get("origin")
    declared: tuple[str, int] | None = (origin.__dict__ if origin else own).get(_MARK)
    return declared


def _item_class(value: Any) -> type | None:
    """The one typed class of everything in a list or a tuple."""
    if type(value) not in (list, tuple) or not value or not _is_typed(cls := type(value[0])):
        return None
    return cls if all(type(item) is cls for item in value) else None


_is_typed: Callable[[Any], bool] = lru_cache(maxsize=1024)(hints.has_fields)
