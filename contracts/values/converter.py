"""The one strict converter between plain JSON or TOML data and typed values.

cattrs builds classes and caches a hook for each annotation. Its hooks for scalars and collections
coerce, so that `"false"` would be true and `"ab"` a list of two. Those are replaced here.
"""

from collections import Counter, abc, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from functools import cache, partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, TypeAlias, get_args
from uuid import UUID

import cattrs
from cattrs.errors import AttributeValidationNote, ClassValidationError
from cattrs.gen import make_dict_structure_fn

from affidavit.contracts.refusals import Problem, Refusal, suggestion
from affidavit.contracts.values import hints
from affidavit.contracts.values.hints import NoneType, describe
from affidavit.contracts.values.jsontext import MAX_SAFE_INTEGER, Json
from affidavit.contracts.values.locations import Fault, segment
from affidavit.contracts.values.stored import library

_Hook: TypeAlias = Callable[[Any, Any], Any]


def _finite(text: str) -> Decimal:
    """NaN would pass or break the comparisons in a flow's checks and guards."""
    if not (number := Decimal(text)).is_finite():
        raise ValueError(text)
    return number


_FROM_TEXT: dict[type, Callable[[str], object]] = {
    Decimal: _finite,
    UUID: UUID,
    Path: Path,
    PurePath: PurePath,
    PurePosixPath: PurePosixPath,
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    time: time.fromisoformat,
}
_COLLECTIONS: dict[Any, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    tuple: tuple,
    deque: deque,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, Counter)
_MISSING = "this is required, but missing."

# cattrs gives a hook nothing but the data and its annotation.
_whole_floats_are_ints = ContextVar("whole_floats_are_ints", default=False)


def structure(data: Json, annotation: Any) -> Any:
    """`data` as a value of `annotation`, with no coercion. A refusal lists every fault."""
    try:
        return _structured(data, annotation)
    except Exception as error:  # Validators are users' code, and raise what they like.
        faults = _faults(error, "$")
        raise Refusal.of([Problem("value.malformed", fault) for fault in faults]) from None


def structure_input(data: Json, annotation: Any) -> Any:
    """As `structure`, for data from other programs, many of which write 1200 as 1200.0."""
    token = _whole_floats_are_ints.set(True)
    try:
        return structure(data, annotation)
    finally:
        _whole_floats_are_ints.reset(token)


def unstructure(instance: object) -> Json:
    """One of our own contract values as JSON, without the fields that are at their defaults."""
    return _converter.unstructure(instance)


@cache
def unstructurer(cls: type) -> Callable[[Any], Json]:
    """`unstructure` for one of our own classes, with no search for the way to do it."""
    return _converter.get_unstructure_hook(cls)


def _structured(data: Any, annotation: Any) -> Any:
    try:
        hook = _converter.get_structure_hook(annotation)
    except TypeError:  # cattrs caches hooks by annotation, and `Annotated` need not be hashable.
        hook = _hook_for(annotation)
    return hook(data, annotation)


class _Faults(Exception):
    """What is wrong inside one container, each with the step that leads to it."""

    def __init__(self, parts: list[tuple[str, Exception]]) -> None:
        self.parts = parts


def _faults(error: Exception, path: str) -> Iterator[str]:
    match error:
        case _Faults():
            for step, inner in error.parts:
                yield from _faults(inner, path + step)
        case Refusal():
            yield from (f"{path}: {problem.message}" for problem in error.problems)
        case Fault():
            yield f"{path}: {error.reason}"
        case RecursionError():
            yield "$: the data is nested too deeply."
        case _:
            yield f"{path}: {type(error).__name__}: {error}"


def _expected(wanted: str, data: object, advice: str = "") -> Fault:
    got = "None" if data is None else type(data).__name__
    if type(data) in (str, bool, float) or (type(data) is int and data.bit_length() <= 64):
        got += f" {data!r:.60}"
    return Fault(f"expected {wanted}, got {got}.{advice}")


def _each(parts: Iterable[tuple[object, Any, Any]]) -> list[Any]:
    """Structures each (key, data, annotation), going on after a fault so as to report them all."""
    values, faults = [], []
    for key, data, annotation in parts:
        try:
            values.append(_structured(data, annotation))
        except Exception as error:
            faults.append((segment(key), error))
    if faults:
        raise _Faults(faults)
    return values


def _scalar(data: Any, cls: Any) -> Any:
    if type(data) is cls:
        return data
    if issubclass(cls, Enum):
        return _choice(data, cls)
    try:
        if type(data) is int and cls in (float, Decimal):
            return cls(data)
        if type(data) is str and cls in _FROM_TEXT:
            return _FROM_TEXT[cls](data)
        if cls is int and _is_whole(data):
            return int(data)
        if (conversion := library.conversion_of(cls)) and _spells(data, conversion):
            return conversion.rebuilt(data)
    except (ValueError, ArithmeticError, Fault):
        advice = " Give a finite number." if cls is Decimal else ""
        raise _expected(f"a valid {describe(cls)}", data, advice) from None
    if cls not in (int, date) and isinstance(data, cls):  # A bool is an int, a datetime a date.
        return data
    inexact = cls is Decimal and type(data) is float
    raise _expected(describe(cls), data, " Put it in quotes, to keep it exact." if inexact else "")


def _is_whole(data: Any) -> bool:
    """A larger float may have been rounded from another whole number."""
    is_exact = type(data) is float and data.is_integer() and abs(data) <= MAX_SAFE_INTEGER
    return is_exact and _whole_floats_are_ints.get()


def _spells(data: Any, conversion: library.Conversion) -> bool:
    return conversion.sample is not None and type(data) is type(conversion.sample)


def _choice(data: Any, annotation: Any) -> Any:
    """The member of an enum or a `Literal` that `data` spells."""
    choices = get_args(annotation) or annotation.__members__.values()
    values = []
    for choice in choices:
        value = choice._value_ if isinstance(choice, Enum) else choice
        if data is choice or (type(data) is type(value) and data == value):
            return choice
        values.append(value)
    if _is_whole(data) and data in values:
        return _choice(int(data), annotation)
    words = [value for value in values if isinstance(value, str)]
    advice = suggestion(data, words) if isinstance(data, str) else ""
    raise _expected(f"one of {', '.join(map(repr, values))}", data, advice)


def _union(form: hints.Union) -> _Hook:
    members = [hints.form_of(member).annotation for member in form.arguments]
    others = [member for member in members if member is not NoneType]
    as_given = {NoneType, str, int, float, bool}.intersection(
        member for member in members if isinstance(member, type)
    )

    def hook(data: Any, _: Any) -> Any:
        if type(data) in as_given:
            return data
        errors = []
        for member in others:
            try:
                return _structured(data, member)
            except Exception as error:
                errors.append(error)
        # A member that got past the outermost shape is the one that was meant.
        close = [error for error in errors if not isinstance(error, Fault)]
        if len(errors) == 1 or close:
            raise min(close or errors, key=lambda error: len(list(_faults(error, ""))))
        raise _expected(describe(form.annotation), data)

    return hook


def _collection(build: type, fixed: tuple[Any, ...] | None = None, each: Any = Any) -> _Hook:

    def hook(data: Any, _: Any) -> Any:
        if type(data) not in (list, tuple, build):
            raise _expected("a list", data)
        if fixed is not None and len(data) != len(fixed):
            raise Fault(f"expected {len(fixed)} items, got {len(data)}.")
        return build(_each((i, item, fixed[i] if fixed else each) for i, item in enumerate(data)))

    return hook


def _mapping(form: hints.Entries) -> _Hook:
    key_hint, value_hint = form.key_and_value

    def hook(data: Any, _: Any) -> Any:
        if not isinstance(data, dict):
            raise _expected("an object", data)
        flat = _each(
            part
            for key, value in data.items()
            for part in ((key, key, key_hint), (key, value, value_hint))
        )
        result = dict(zip(flat[::2], flat[1::2], strict=True))
        if len(result) != len(data):
            raise Fault(f"two keys spell the same {describe(key_hint)}. Remove one.")
        return Counter(result) if form.cls is Counter else result

    return hook


def _unknown_keys(data: dict[Any, Any], known: Iterable[str]) -> list[tuple[str, Exception]]:
    names = list(known)
    listing = f" The keys are: {', '.join(names)}." if names else " No keys are expected here."
    return [
        (segment(key), Fault(f"unknown key {key!r:.60}.{suggestion(str(key), names) or listing}"))
        for key in data
        if key not in names
    ]


def _keyed(data: Any, form: hints.Fields) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise _expected(f"an object for {describe(form.annotation)}", data)
    fields = form.hints
    faults = _unknown_keys(data, fields)
    faults += [(segment(name), Fault(_MISSING)) for name in form.required if name not in data]
    try:
        values = _each((key, data[key], fields[key]) for key in data if key in fields)
    except _Faults as inner:
        faults += inner.parts
    if faults:
        raise _Faults(faults)
    return dict(zip(data, values, strict=True))


def _named_tuple(data: Any, form: hints.Fields) -> Any:
    cls = form.cls
    if isinstance(data, list | tuple):
        if len(data) > len(cls._fields):
            raise Fault(f"expected {len(cls._fields)} items, got {len(data)}.")
        data = dict(zip(cls._fields, data, strict=False))
    return cls(**_keyed(data, form))


def _model(data: Any, cls: Any) -> Any:
    try:
        return cls.model_validate(data)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        found = [("".join(map(segment, e["loc"])), e["msg"]) for e in error.errors()]
        raise _Faults([(step, Fault(f"{text}.")) for step, text in found]) from None


def _instance(form: hints.Fields) -> _Hook:
    """cattrs' own hook for an attrs class or a dataclass, with our wording for its faults."""
    annotation, cls = form.annotation, form.cls
    # cattrs doesn't resolve a name inside a type, as in `list["Tree"]`.
    resolved: dict[str, Any] = {
        name: cattrs.override(struct_hook=partial(_as_hinted, hint))
        for name, hint in form.hints.items()
        if get_args(hint) and hint != getattr(cls, "__annotations__", {}).get(name)
    }
    build = make_dict_structure_fn(annotation, _converter, **resolved)
    names = form.accepted
    known = frozenset(names)

    def hook(data: Any, _: Any) -> Any:
        if not isinstance(data, dict):
            if isinstance(data, cls):
                return data
            raise _expected(f"an object for {describe(annotation)}", data)
        faults = [] if known.issuperset(data) else _unknown_keys(data, names)
        try:
            value = build(data, annotation)
        except ClassValidationError as group:
            faults += [_field_fault(error, data) for error in group.exceptions]
        if faults:
            raise _Faults(faults)
        return value

    return hook


def _as_hinted(hint: Any, data: Any, _: Any) -> Any:
    return _structured(data, hint)


def _field_fault(error: Exception, data: dict[str, Any]) -> tuple[str, Exception]:
    for note in getattr(error, "__notes__", ()):
        if isinstance(note, AttributeValidationNote):
            return segment(note.name), error if note.name in data else Fault(_MISSING)
    return "", error


def _hook_for(annotation: Any) -> _Hook:
    form = hints.form_of(annotation)
    cls = form.cls
    match form:
        case _ if form.annotation is not annotation:
            return partial(_as_hinted, form.annotation)
        case hints.Opaque():
            return lambda data, _: data
        case hints.Union():
            return _union(form)
        case hints.Choices():
            return _choice
        case hints.FixedTuple():
            return _collection(tuple, fixed=form.arguments)
        case hints.Items() if cls in _COLLECTIONS:
            return _collection(_COLLECTIONS[cls], each=form.item)
        case hints.Entries() if cls in _MAPPINGS:
            return _mapping(form)
        case hints.Fields() as keyed if hints.is_typed_dict(cls):
            return lambda data, _: _keyed(data, keyed)
        case hints.Fields() as named if hints.is_named_tuple(cls):
            return lambda data, _: _named_tuple(data, named)
        case hints.Fields():
            return _model if hints.is_model(cls) else _instance(form)
    return lambda data, _: _scalar(data, cls)


def _strict_converter() -> cattrs.Converter:
    converter = cattrs.Converter(omit_if_default=True, unstruct_collection_overrides={tuple: list})
    converter.register_structure_hook_factory(lambda _: True, _hook_for)
    # cattrs looks hooks up by class before it asks a factory, and its own for these coerce.
    for cls in (str, bytes, int, float, Enum, *_FROM_TEXT):
        converter.register_structure_hook(cls, _scalar)
    converter.register_unstructure_hook(Decimal, lambda amount: format(amount, "f"))
    for cls in (Enum, StrEnum, IntEnum):
        converter.register_unstructure_hook(cls, lambda member: member._value_)
    return converter


_converter = _strict_converter()
