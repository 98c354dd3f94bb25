"""Whether values and annotations fit annotations. What can't be judged passes."""

from collections import OrderedDict, abc, deque
from collections.abc import Iterable
from datetime import date, datetime
from enum import Enum
from types import GenericAlias
from typing import Any, Literal, get_args, get_origin

from affidavit.contracts.values import hints
from affidavit.contracts.values.hints import NoneType, bare, describe
from affidavit.contracts.values.locations import KEY, MEMBER, Fault, segment
from affidavit.contracts.values.placeholders import Secret
from affidavit.contracts.values.samples import required_fields
from affidavit.contracts.values.stored import instances, library, scalars
from affidavit.contracts.values.stored.library import number_type

_SIMPLE = frozenset({str, int, float, bool, bytes, dict, list, NoneType})
_OF_ITEMS = frozenset(
    {list, tuple, set, frozenset, deque, abc.Sequence, abc.MutableSequence, abc.Set}
    | {abc.MutableSet, abc.Collection, abc.Iterable, abc.Container, abc.Reversible}
)
_STOOD_FOR: dict[str, type] = {
    **{f"{kind}Datetime": datetime for kind in ("Aware", "Naive", "Past", "Future")},
    "PastDate": date,
    "FutureDate": date,
    "EmailStr": str,
}
"""These classes of pydantic's have no instances of their own."""


def mismatch(value: object, annotation: Any) -> str | None:
    """The first place where `value` doesn't conform. It names types, never the value."""
    if annotation is Any or (type(value) is annotation and annotation in _SIMPLE):
        return None
    try:
        _check(value, annotation, set())
    except Fault as fault:
        return f"{fault.path()}: {fault.reason}"
    except RecursionError:
        pass  # Too deep to judge, and too deep to store: `encode` says so.
    return None


def _class_of(annotation: Any) -> type | None:
    """The class that instances must have, if the annotation names one that can be tested."""
    cls = get_origin(annotation) or annotation
    if cls is Any or not isinstance(cls, type) or getattr(cls, "_is_protocol", False):
        return None
    if hints.is_model(cls):
        return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
    if cls.__module__.startswith("pydantic."):
        return _STOOD_FOR.get(cls.__name__, cls)
    return dict if hints.is_typed_dict(cls) else cls


def _is_kind_of(given: type, wanted: type) -> bool:
    if wanted in (bool, int, float, complex):
        given = number_type(given)
    if given is bool and wanted in (int, float, complex):
        return False
    if given is Secret and wanted is str:
        return True
    if wanted is float or wanted is complex:
        return issubclass(given, (int, float, wanted))
    return issubclass(given, wanted)


def _wrong(value: object, annotation: Any) -> Fault:
    return Fault(f"expected {describe(annotation)}, got {describe(type(value))}")


def _check(value: Any, annotation: Any, enclosing: set[int]) -> None:
    if annotation is Any or (type(value) is annotation and annotation in _SIMPLE):
        return
    annotation = bare(annotation)
    if hints.is_union(annotation):
        _check_union(value, annotation, enclosing)
    elif get_origin(annotation) is Literal:
        if not any(type(value) is type(one) and value == one for one in get_args(annotation)):
            raise _wrong(value, annotation)
    elif (cls := _class_of(annotation)) is not None:
        if not _is_kind_of(type(value), cls):
            raise _wrong(value, annotation)
        if id(value) not in enclosing:
            enclosing.add(id(value))
            try:
                _check_parts(value, annotation, enclosing)
            finally:
                enclosing.remove(id(value))


def _check_union(value: Any, annotation: Any, enclosing: set[int]) -> None:
    members, inside = get_args(annotation), []
    if type(value) in _SIMPLE and type(value) in members:
        return None
    for member in members:
        cls = None if hints.is_union(inner := bare(member)) else _class_of(inner)
        if cls is not None and not _is_kind_of(type(value), cls):
            continue
        try:
            return _check(value, inner, enclosing)
        except Fault as fault:
            if cls is not None:
                inside.append(fault)
    raise inside[0] if len(inside) == 1 else _wrong(value, annotation)


def _check_parts(value: Any, annotation: Any, enclosing: set[int]) -> None:
    for key, part, hint in _parts(value, annotation):
        try:
            _check(part, hint, enclosing)
        except Fault as fault:
            fault.under(key if key is KEY or key is MEMBER else segment(key))
            raise


def _parts(value: Any, annotation: Any) -> abc.Iterator[tuple[Any, Any, Any]]:
    """Each part of `value` that the annotation speaks of: its key, itself and its annotation."""
    cls, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if hints.is_typed_dict(cls):
        for name, hint in hints.field_hints(annotation).items():
            if name in value:
                yield name, value[name], hint
            elif name in hints.required_keys(cls):
                raise Fault(f"expected {describe(hint)}, but it is missing").under(segment(name))
    elif hints.has_fields(type(value)) and cls not in _OF_ITEMS and cls is not object:
        # A pydantic model has judged its own fields, by rules that its annotations don't show.
        if not hints.is_model(type(value)):
            fields = hints.field_hints(annotation if type(value) is cls else type(value))
            yield from ((n, getattr(value, n), h) for n, h in fields.items() if hasattr(value, n))
    elif (fixed := hints.tuple_items(annotation)) is not None:
        if len(value) != len(fixed):
            raise Fault(f"expected {describe(annotation)}, got a tuple of length {len(value)}")
        yield from zip(range(len(fixed)), value, fixed, strict=True)
    elif _is_mapping(cls) and len(arguments) == 2:
        for key, item in value.items():
            yield KEY, key, arguments[0]
            yield key, item, arguments[1]
    elif cls in _OF_ITEMS and arguments and isinstance(value, abc.Collection):
        each, ordered = hints.item_hint(annotation), isinstance(value, abc.Sequence)
        yield from ((i if ordered else MEMBER, item, each) for i, item in enumerate(value))


def _is_mapping(cls: type) -> bool:
    return issubclass(cls, abc.Mapping) and cls.__module__.startswith(("builtins", "collections"))


def assignable(given: Any, wanted: Any) -> bool:
    """False only if a value of the annotation `given` could clearly fail `wanted`."""
    return _assignable(given, wanted, ())


def _assignable(given: Any, wanted: Any, assumed: tuple[Any, ...]) -> bool:
    given, wanted = bare(given), bare(wanted)
    if given == wanted or (given, wanted) in assumed:
        return True
    assumed = (*assumed, (given, wanted))  # Recursive types come back to the same question.
    if hints.is_union(given):
        return all(_assignable(member, wanted, assumed) for member in get_args(given))
    if (values := _values_of(given)) is not None:
        return all(mismatch(value, wanted) is None for value in values)
    if hints.is_union(wanted):
        return any(_assignable(given, member, assumed) for member in get_args(wanted))
    source, target = _class_of(given), _class_of(wanted)
    if source is None or source is object:
        return True
    if target is None:
        return get_origin(wanted) is not Literal
    if not _is_kind_of(source, target):
        return False
    pairs = _paired_parts(given, wanted, source, target)
    return pairs is not None and all(_assignable(one, other, assumed) for one, other in pairs)


def _values_of(annotation: Any) -> tuple[Any, ...] | None:
    """All the values of an annotation that has only a few."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    if annotation is bool:
        return True, False
    if annotation is NoneType:
        return (None,)
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return tuple(annotation.__members__.values()) or None
    return None


def _paired_parts(
    given: Any, wanted: Any, source: type, target: type
) -> list[tuple[Any, Any]] | None:
    """The inner annotations that must fit in turn, or `None` if the shapes already clash."""
    have, want = _arguments(given), _arguments(wanted)
    keyed = hints.is_typed_dict(get_origin(given) or given)
    if hints.is_typed_dict(cls := get_origin(wanted) or wanted):
        if not keyed:
            return []
        ours, theirs = hints.field_hints(given), hints.field_hints(wanted)
        if not hints.required_keys(cls) <= ours.keys():
            return None
        return [(ours[name], hint) for name, hint in theirs.items() if name in ours]
    if keyed and len(want) == 2:
        return [(str, want[0]), *((hint, want[1]) for hint in hints.field_hints(given).values())]
    fixed = hints.tuple_items(given)
    if hints.is_named_tuple(source):
        fixed = tuple(hints.field_hints(given).values())
    if (places := hints.tuple_items(wanted)) is not None:
        if fixed is None:
            return [(hints.item_hint(given), place) for place in places]
        return list(zip(fixed, places, strict=True)) if len(fixed) == len(places) else None
    if target in _OF_ITEMS:
        items = fixed if fixed is not None else _iterated(given, source, keyed)
        return [(item, hints.item_hint(wanted)) for item in items]
    if len(have) == len(want) and (source is target or _is_mapping(source)):
        return list(zip(have, want, strict=True))
    return []


def _arguments(annotation: Any) -> tuple[Any, ...]:
    generic = getattr(annotation, "__pydantic_generic_metadata__", {})
    return get_args(annotation) or generic.get("args", ())


def _iterated(given: Any, source: type, keyed: bool) -> tuple[Any, ...]:
    if keyed or source is str:
        return (str,)
    if _is_mapping(source):
        return get_args(given)[:1]
    return (hints.item_hint(given),) if source in _OF_ITEMS else ()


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


_LEAVES = (str, int, float, bool, bytes, type(None))


def own_type(value: object) -> Any:
    """An annotation that reaches the class of everything inside `value`."""
    classes: dict[type, None] = {}
    seen, waiting = set(), [value]
    while waiting:
        part = waiting.pop()
        if type(part) not in _LEAVES and id(part) not in seen:
            seen.add(id(part))
            classes[type(part)] = None
            waiting += _member_types(part)
    return GenericAlias(tuple, tuple(classes)) if classes else Any


def _member_types(value: Any) -> list[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    cls: Any = type(value)
    if cls.__name__ == "ndarray" and library.conversion_of(cls):
        return list(value.flat) if value.dtype.hasobject else []
    if (layout := instances.layout_of(cls)) is None:
        return []
    sections = instances.take_apart(value, layout)
    return [part for name in instances.VALUE_SECTIONS for part in sections.get(name, {}).values()]
