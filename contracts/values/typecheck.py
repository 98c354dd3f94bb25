"""Whether a value fits an annotation, one annotation fits another, or an annotation can be stored.

What can't be judged passes.
"""

from collections import OrderedDict, abc
from collections.abc import Iterable
from datetime import date, datetime
from enum import Enum
from typing import Any

from affidavit.contracts.values import hints
from affidavit.contracts.values.hints import NoneType, TypeForm, describe, form_of
from affidavit.contracts.values.locations import KEY, MEMBER, Fault, segment
from affidavit.contracts.values.placeholders import Secret
from affidavit.contracts.values.stored import instances, library, scalars
from affidavit.contracts.values.stored.library import number_type

_SIMPLE = frozenset({str, int, float, bool, bytes, dict, list, NoneType})
_CLASSLESS = (hints.Opaque, hints.Union, hints.Choices)
_STOOD_FOR: dict[str, type] = {
    **{f"{kind}Datetime": datetime for kind in ("Aware", "Naive", "Past", "Future")},
    "PastDate": date,
    "FutureDate": date,
    "EmailStr": str,
}
"""These classes of pydantic's have no instances of their own."""
_DEEPEST = 12
_CONTAINERS = (dict, list, tuple, set, frozenset, OrderedDict)
_PLAIN = (*_CONTAINERS, *scalars.BY_TYPE, bool, NoneType, Secret)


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


def _class_of(form: TypeForm) -> type | None:
    """The class that instances must have, if the annotation names one that can be tested."""
    cls: type = form.cls
    if isinstance(form, _CLASSLESS) or getattr(cls, "_is_protocol", False):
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


def _wrong(value: object, form: TypeForm) -> Fault:
    return Fault(f"expected {describe(form.annotation)}, got {describe(type(value))}")


def _check(value: Any, annotation: Any, enclosing: set[int]) -> None:
    if not (annotation is Any or (type(value) is annotation and annotation in _SIMPLE)):
        _check_form(value, form_of(annotation), enclosing)


def _check_form(value: Any, form: TypeForm, enclosing: set[int]) -> None:
    match form:
        case hints.Union():
            _check_union(value, form, enclosing)
        case hints.Choices():
            if not any(type(value) is type(one) and value == one for one in form.arguments):
                raise _wrong(value, form)
        case _ if (cls := _class_of(form)) is not None:
            if not _is_kind_of(type(value), cls):
                raise _wrong(value, form)
            if id(value) not in enclosing:
                enclosing.add(id(value))
                try:
                    _check_parts(value, form, enclosing)
                finally:
                    enclosing.remove(id(value))


def _check_union(value: Any, union: TypeForm, enclosing: set[int]) -> None:
    if type(value) in _SIMPLE and type(value) in union.arguments:
        return None
    inside = []
    for member in map(form_of, union.arguments):
        cls = _class_of(member)
        if cls is not None and not _is_kind_of(type(value), cls):
            continue
        try:
            return _check_form(value, member, enclosing)
        except Fault as fault:
            if cls is not None:
                inside.append(fault)
    raise inside[0] if len(inside) == 1 else _wrong(value, union)


def _check_parts(value: Any, form: TypeForm, enclosing: set[int]) -> None:
    if _has_simple_parts(value, form):
        return
    for key, part, hint in _parts(value, form):
        try:
            _check(part, hint, enclosing)
        except Fault as fault:
            fault.under(key if key is KEY or key is MEMBER else segment(key))
            raise


def _has_simple_parts(value: Any, form: TypeForm) -> bool:
    """Whether the classes of its parts are enough to show that it conforms, as for `list[str]`."""
    match form.arguments:
        case (each,) if type(value) is form.cls is list:
            return _are_all(value, each)
        case (keys, values) if type(value) is form.cls is dict:
            return _are_all(value, keys) and _are_all(value.values(), values)
    return False


def _are_all(values: Iterable[Any], annotation: Any) -> bool:
    if type(annotation) is type and annotation in _SIMPLE:
        return {annotation}.issuperset(map(type, values))
    return annotation is Any


def _parts(value: Any, form: TypeForm) -> abc.Iterator[tuple[Any, Any, Any]]:
    """Each part of `value` that the annotation speaks of: its key, itself and its annotation."""
    kind: Any = type(value)
    match form:
        case hints.FixedTuple(arguments=items):
            if len(value) != len(items):
                wanted = describe(form.annotation)
                raise Fault(f"expected {wanted}, got a tuple of length {len(value)}")
            yield from zip(range(len(items)), value, items, strict=True)
        case hints.Items(item=each):
            if form.arguments and isinstance(value, abc.Collection):
                ordered = isinstance(value, abc.Sequence)
                yield from ((i if ordered else MEMBER, item, each) for i, item in enumerate(value))
        case hints.Fields() if hints.is_typed_dict(form.cls):
            for name, hint in form.hints.items():
                if name in value:
                    yield name, value[name], hint
                elif name in form.required:
                    missing = Fault(f"expected {describe(hint)}, but it is missing")
                    raise missing.under(segment(name))
        case _ if hints.has_fields(kind) and form.cls is not object:
            # A pydantic model has judged its own fields, by rules that its annotations don't show.
            if not hints.is_model(kind):
                fields = hints.field_hints(form.annotation if kind is form.cls else kind).items()
                yield from ((n, getattr(value, n), hint) for n, hint in fields if hasattr(value, n))
        case hints.Entries(arguments=(keys, values)):
            for key, item in value.items():
                yield KEY, key, keys
                yield key, item, values


def assignable(given: Any, wanted: Any) -> bool:
    """False only if a value of the annotation `given` could clearly fail `wanted`."""
    return _assignable(given, wanted, ())


def _assignable(one: Any, other: Any, assumed: tuple[Any, ...]) -> bool:
    given, wanted = form_of(one), form_of(other)
    question = given.annotation, wanted.annotation
    if given.annotation == wanted.annotation or question in assumed:
        return True
    assumed = (*assumed, question)  # Recursive types come back to the same question.
    if isinstance(given, hints.Union):
        return all(_assignable(member, other, assumed) for member in given.arguments)
    if (values := _values_of(given)) is not None:
        return all(mismatch(value, other) is None for value in values)
    if isinstance(wanted, hints.Union):
        return any(_assignable(one, member, assumed) for member in wanted.arguments)
    source, target = _class_of(given), _class_of(wanted)
    if source is None or source is object:
        return True
    if target is None:
        return not isinstance(wanted, hints.Choices)
    if not _is_kind_of(source, target):
        return False
    pairs = _paired_parts(given, wanted, is_same_class=source is target)
    return pairs is not None and all(_assignable(*pair, assumed) for pair in pairs)


def _values_of(form: TypeForm) -> tuple[Any, ...] | None:
    """All the values of an annotation that has only a few."""
    if isinstance(form, hints.Choices):
        return form.arguments
    if form.cls is bool:
        return True, False
    if form.cls is NoneType:
        return (None,)
    if isinstance(form, hints.Scalar) and issubclass(form.cls, Enum):
        return tuple(form.cls.__members__.values()) or None
    return None


def _paired_parts(
    given: TypeForm, wanted: TypeForm, *, is_same_class: bool
) -> list[tuple[Any, Any]] | None:
    """The inner annotations that must fit in turn, or `None` if the shapes already clash."""
    have, want = _arguments(given), _arguments(wanted)
    keys = hints.field_hints(given.annotation) if hints.is_typed_dict(given.cls) else None
    fixed = given.arguments if isinstance(given, hints.FixedTuple) else None
    if hints.is_named_tuple(given.cls):
        fixed = tuple(hints.field_hints(given.annotation).values())
    match wanted:
        case hints.Fields() if hints.is_typed_dict(wanted.cls):
            if keys is None:
                return []
            if not wanted.required.keys() <= keys.keys():
                return None
            return [(keys[name], hint) for name, hint in wanted.hints.items() if name in keys]
        case _ if keys is not None and len(want) == 2:
            return [(str, want[0]), *((hint, want[1]) for hint in keys.values())]
        case hints.FixedTuple() if fixed is None:
            return [(item, place) for item in _iterated(given) for place in want]
        case hints.FixedTuple() if fixed is not None:
            return list(zip(fixed, want, strict=True)) if len(fixed) == len(want) else None
        case hints.Items():
            return [(item, wanted.item) for item in (_iterated(given) if fixed is None else fixed)]
    if len(have) == len(want) and (is_same_class or isinstance(given, hints.Entries)):
        return list(zip(have, want, strict=True))
    return []


def _arguments(form: TypeForm) -> tuple[Any, ...]:
    generic = getattr(form.annotation, "__pydantic_generic_metadata__", {})
    return form.arguments or generic.get("args", ())


def _iterated(form: TypeForm) -> tuple[Any, ...]:
    """The annotation of what a loop over such a value gives, if that is known."""
    match form:
        case hints.Items():
            return (form.item,)
        case hints.Entries():
            return form.arguments[:1]
    return (str,) if _class_of(form) is str or hints.is_typed_dict(form.cls) else ()


def unstorable(annotation: Any) -> str | None:
    """The class at fault, if no value of `annotation` can be stored but `None` or an empty one."""
    if isinstance(form := form_of(annotation), hints.Union):
        return _in_all([each for each in form.arguments if each is not NoneType], ())
    return _unstorable(annotation, ())


def _unstorable(annotation: Any, around: tuple[Any, ...]) -> str | None:
    form = form_of(annotation)
    cls = form.cls
    if form.annotation in around or len(around) > _DEEPEST:
        return None
    around = (*around, form.annotation)
    if isinstance(form, hints.Union):
        return _in_all(form.arguments, around)
    if isinstance(form, _CLASSLESS) or _is_open(cls):
        return None
    if isinstance(form, hints.Fields) and (hints.is_typed_dict(cls) or instances.layout_of(cls)):
        return _in_any((form.hints[name] for name in form.required), around)
    if any(issubclass(known, cls) for known in (*_PLAIN, *library.loaded_classes())):
        holds_values = issubclass(cls, abc.Iterable) and not cls.__module__.startswith("numpy")
        return _in_any(form.arguments, around) if holds_values else None
    return None if _has_storable_kind(cls) else describe(cls)


def _is_open(cls: type) -> bool:
    """Whether its values may be of any class. pydantic's `EmailStr`, for one, stands for `str`."""
    if cls in (abc.Awaitable, abc.Coroutine) or getattr(cls, "_is_protocol", False):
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
