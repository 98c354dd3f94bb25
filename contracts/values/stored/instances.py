"""Taking typed instances apart and putting them together, without running their constructors."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any

import attrs
from attrs import frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.lazy_fields import LazyFields
from affidavit.contracts.values import hints
from affidavit.contracts.values.locations import Fault, Unfit

VALUE_SECTIONS = ("fields", "extra", "private", "state")
"""Names with their values: fields, pydantic's extras and private attributes, and all else."""
NAME_SECTIONS = ("given", "unset")
"""Names alone: pydantic's `model_fields_set`, and fields that hold nothing."""

_HASH_CACHE = "_attrs_cached_hash"
_MODEL_PARTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_NO_DEFAULT = object()
_FACTORY: Any = attrs.Factory  # Its stubs declare this class as a function.


@frozen
class Layout:
    """Where the instances of one class keep their state."""

    cls: Any
    name: str
    fields: tuple[str, ...]
    added: tuple[str, ...]
    """Those of `fields` that are marked `ADDED`."""
    slots: Mapping[str, Any]
    derived: frozenset[str]
    """Caches and bookkeeping, which are not state."""
    is_model: bool
    is_tuple: bool
    caches_hash: bool

    @property
    def tag(self) -> str:
        return "$namedtuple" if self.is_tuple else "$object"


@lru_cache(maxsize=1024)
def layout_of(cls: Any) -> Layout | None:
    """`None` if it has no fields, or a built-in base holds state that fields don't show."""
    if not hints.has_fields(cls):
        return None
    is_tuple = hints.is_named_tuple(cls)
    try:
        tuple.__new__(cls) if is_tuple else object.__new__(cls)
    except TypeError:
        return None
    members = {name: part for base in cls.__mro__[::-1] for name, part in vars(base).items()}
    fields = hints.field_names(cls)
    derived = {name for name, part in members.items() if isinstance(part, cached_property)}
    derived |= {*_slotted_caches(cls), *_MODEL_PARTS, _HASH_CACHE, "__orig_class__"}
    slots = {name: part for name, part in members.items() if type(part) is MemberDescriptorType}
    declared = attrs.fields(cls) if attrs.has(cls) else ()
    hashing = getattr(cls.__hash__, "__code__", None)
    return Layout(
        cls=cls,
        name=hints.describe(cls),
        fields=fields,
        added=tuple(f.name for f in declared if ADDED.items() <= f.metadata.items()),
        slots=slots,
        derived=frozenset(derived.difference(fields)),
        is_model=hints.is_model(cls),
        is_tuple=is_tuple,
        caches_hash=hashing is not None and _HASH_CACHE in hashing.co_names,
    )


def _slotted_caches(cls: type) -> set[str]:
    """attrs turns a `cached_property` into a slot, and lists it only in `__getattr__`."""
    names: set[str] = set()
    for base in filter(attrs.has, cls.__mro__):
        for default in getattr(vars(base).get("__getattr__"), "__defaults__", None) or ():
            if isinstance(default, dict):
                names.update(default)
    return names


def take_apart(instance: Any, layout: Layout) -> dict[str, Any]:
    """The sections that describe `instance`. Those with nothing to say are left out."""
    held = _held(instance, layout)
    if layout.is_tuple:
        fields = dict(zip(layout.fields, instance, strict=True))
    else:
        fields = {name: held.pop(name) for name in layout.fields if name in held}
    sections: dict[str, Any] = {"fields": fields}
    if held:
        sections["state"] = held
    if len(fields) < len(layout.fields):
        sections["unset"] = [name for name in layout.fields if name not in fields]
    for name in layout.added:
        if name in fields and fields[name] == _default(layout, name, instance):
            del fields[name]
    if layout.is_model:
        if instance.__pydantic_extra__ is not None:
            sections["extra"] = instance.__pydantic_extra__
        if private := getattr(instance, "__pydantic_private__", None):
            sections["private"] = private
        if instance.__pydantic_fields_set__ != fields.keys():
            sections["given"] = sorted(instance.__pydantic_fields_set__)
    return sections


def _held(instance: Any, layout: Layout) -> dict[str, Any]:
    if isinstance(instance, LazyFields):  # Its empty slots are fields that are yet to be read.
        return {name: getattr(instance, name) for name in layout.fields}
    held = dict(vars(instance)) if layout.cls.__dictoffset__ else {}
    for name, slot in layout.slots.items():
        try:
            held[name] = slot.__get__(instance)
        except AttributeError:
            continue
    for name in layout.derived:
        held.pop(name, None)
    return held


def put_together(layout: Layout, sections: Mapping[str, Any]) -> Any:
    fields = sections["fields"]
    for name in fields:
        if name not in layout.fields:
            raise Unfit(f"{layout.name} no longer has the field {name!r:.60}")
    try:
        return _built(layout, sections)
    except Fault:
        raise
    except Exception as error:  # Default factories are users' code.
        raise Unfit(f"building a {layout.name} raised {type(error).__name__}") from None


def _built(layout: Layout, sections: Mapping[str, Any]) -> Any:
    fields, state = sections["fields"], sections.get("state", {})
    if layout.is_tuple:
        values = [fields[n] if n in fields else _default(layout, n, None) for n in layout.fields]
        instance = tuple.__new__(layout.cls, values)
    else:
        instance = object.__new__(layout.cls)
        for name in layout.fields:
            if name in fields:
                _set(instance, layout, name, fields[name])
    for name, value in state.items():
        _set(instance, layout, name, value)
    if layout.caches_hash:
        _set(instance, layout, _HASH_CACHE, None)
    if not layout.is_tuple and len(fields) < len(layout.fields):
        _fill_new_fields(instance, layout, sections)
    if layout.is_model:
        _finish_model(instance, layout, sections)
    elif sections.get("extra") or sections.get("private"):
        raise Unfit(f"{layout.name} is no longer a pydantic model")
    return instance


def _fill_new_fields(instance: Any, layout: Layout, sections: Mapping[str, Any]) -> None:
    for name in layout.fields:
        if name in sections.get("extra", ()):
            raise Unfit(f"{name!r} was an extra, and is now a field of {layout.name}")
        if not any(name in sections.get(part, ()) for part in ("fields", "state", "unset")):
            _set(instance, layout, name, _default(layout, name, instance))


def _set(instance: Any, layout: Layout, name: str, value: object) -> None:
    if name in layout.slots:
        layout.slots[name].__set__(instance, value)
    elif layout.cls.__dictoffset__:
        vars(instance)[name] = value
    else:
        raise Unfit(f"{layout.name} no longer has room for the attribute {name!r:.60}")


def _finish_model(instance: Any, layout: Layout, sections: Mapping[str, Any]) -> None:
    cls, extra, private = layout.cls, sections.get("extra"), sections.get("private", {})
    if extra is None and cls.model_config.get("extra") == "allow":
        extra = {}
    for name, attribute in cls.__private_attributes__.items():
        if name not in private:
            if getattr(attribute, "default_factory_takes_validated_data", False):
                private[name] = attribute.default_factory({**vars(instance), **private})
            elif attribute.default_factory is not None:
                private[name] = attribute.default_factory()
            elif type(attribute.default).__name__ != "PydanticUndefinedType":
                private[name] = copy.deepcopy(attribute.default)
    given = set(sections.get("given", sections["fields"]))
    parts = (given, extra, private if private or cls.__private_attributes__ else None)
    for name, part in zip(_MODEL_PARTS, parts, strict=True):
        # A RootModel hides two of these slots behind a class attribute of None.
        if name in layout.slots or part is not None:
            _set(instance, layout, name, part)


def _default(layout: Layout, name: str, instance: Any) -> Any:
    """The value of a field that was added after the instance was stored."""
    cls = layout.cls
    if layout.is_tuple:
        value = cls._field_defaults.get(name, _NO_DEFAULT)
    elif layout.is_model:
        value = _pydantic_default(cls.model_fields[name], instance)
    elif name in getattr(cls, "__pydantic_fields__", ()):
        value = _pydantic_default(cls.__pydantic_fields__[name], instance)
    elif attrs.has(cls):
        value = _attrs_default(attrs.fields_dict(cls)[name], instance)
    else:
        value = _dataclass_default(cls.__dataclass_fields__[name])
    if value is _NO_DEFAULT:
        raise Unfit(f"{layout.name} has a new field {name!r} with no default. Give it one")
    return value


def _pydantic_default(field: Any, instance: Any) -> Any:
    if field.is_required():
        return _NO_DEFAULT
    known = getattr(instance, "__dict__", {})
    return field.get_default(call_default_factory=True, validated_data=known)


def _dataclass_default(field: Any) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return _NO_DEFAULT if field.default is dataclasses.MISSING else field.default


def _attrs_default(field: Any, instance: Any) -> Any:
    value, convert = field.default, field.converter
    if value is attrs.NOTHING:
        return _NO_DEFAULT
    if isinstance(value, _FACTORY):
        value = value.factory(instance) if value.takes_self else value.factory()
    # Unlike a stored value, a default has not been through its converter yet.
    if type(convert) is attrs.Converter:
        wrapper: Any = convert
        context = [instance] * wrapper.takes_self + [field] * wrapper.takes_field
        return wrapper.converter(value, *context)
    return value if convert is None else convert(value)
