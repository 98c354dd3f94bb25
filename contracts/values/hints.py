"""Reading type annotations, however they were spelled.

`form_of` is the one place that takes an annotation apart. Checking, converting, sampling and
describing an answer each `match` on the form that it gives, and say only what they do with it.
"""

import dataclasses
import sys
import types
import typing
from collections import abc, deque
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, ForwardRef, Literal, TypeVar, get_args, get_origin

import attrs
from attrs import frozen

NoneType = type(None)
_QUALIFIERS = frozenset({"Annotated", "Required", "NotRequired", "ReadOnly", "Final"})
_TOO_GENERAL = frozenset({"builtins", "abc", "collections", "collections.abc", "typing"})
_COLLECTIONS = frozenset(
    {list, tuple, set, frozenset, deque, abc.Sequence, abc.MutableSequence, abc.Set}
    | {abc.MutableSet, abc.Collection, abc.Iterable, abc.Container, abc.Reversible}
)


@frozen
class TypeForm:
    """The outermost level of an annotation."""

    annotation: Any
    """Without aliases and wrappers."""
    cls: Any
    """The annotation without its arguments: `list`, for `list[int]`."""
    arguments: tuple[Any, ...]


class Opaque(TypeForm):
    """`Any`, a type variable, or anything else that names no class."""


class Union(TypeForm):
    """Its arguments are its members."""


class Choices(TypeForm):
    """A `Literal`, whose arguments are its values."""


class FixedTuple(TypeForm):
    """Its arguments are the annotations of its items, one for each."""


class Items(TypeForm):
    """A built-in or abstract collection of any length."""

    @property
    def item(self) -> Any:
        items = self.arguments
        return items[0] if len(items) == 1 or items[1:] == (...,) else Any


class Entries(TypeForm):
    """A built-in or abstract mapping."""

    @property
    def key_and_value(self) -> tuple[Any, Any]:
        key, value, *_ = (*self.arguments, Any, Any)
        return key, value


class Fields(TypeForm):
    """An attrs class, a dataclass, a named tuple, a pydantic model or a `TypedDict`."""

    @property
    def hints(self) -> Mapping[str, Any]:
        return field_hints(self.annotation)

    @property
    def accepted(self) -> tuple[str, ...]:
        """The fields that its constructor takes."""
        cls = self.cls
        if is_typed_dict(cls) or is_named_tuple(cls) or is_model(cls):
            return field_names(cls)
        fields: Any = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
        return tuple(field.name for field in fields if field.init)

    @property
    def required(self) -> Mapping[str, str]:
        """The fields that have no default, each with the keyword that the constructor takes."""
        return _required_fields(self.cls)


class Scalar(TypeForm):
    """Any other class, an enum too."""


def form_of(annotation: Any) -> TypeForm:
    if type(annotation) is type:
        return _form_of_class(annotation)
    if type(annotation) is types.GenericAlias and (cls := annotation.__origin__) in (list, dict):
        return (Items if cls is list else Entries)(annotation, cls, annotation.__args__)
    annotation = _bare(annotation)
    origin = get_origin(annotation)
    if origin is None:
        is_class = isinstance(annotation, type)
        return _form_of_class(annotation) if is_class else Opaque(annotation, annotation, ())
    arguments = get_args(annotation)
    if origin is typing.Union or origin is types.UnionType:
        return Union(annotation, origin, arguments)
    if origin is Literal:
        return Choices(annotation, origin, arguments)
    if origin is tuple and _has_fixed_length(annotation):
        return FixedTuple(annotation, origin, arguments)
    return type(form_of(origin))(annotation, origin, arguments)


@lru_cache(maxsize=1024)
def _form_of_class(cls: Any) -> TypeForm:
    kind: type[TypeForm] = Scalar
    if cls is Any:
        kind = Opaque
    elif is_typed_dict(cls) or (has_fields(cls) and not issubclass(cls, Enum)):
        kind = Fields
    elif cls in _COLLECTIONS:
        kind = Items
    elif issubclass(cls, Mapping) and cls.__module__.startswith(("builtins", "collections")):
        kind = Entries
    return kind(cls, cls, ())


def _bare(annotation: Any) -> Any:
    """The annotation without aliases, `NewType`, `Annotated` and other such wrappers."""
    for _ in range(64):  # An alias can be defined as itself.
        if type(annotation) is type:
            return annotation
        origin = get_origin(annotation)
        if annotation is None:
            return NoneType
        if _is_qualifier(origin):
            annotation = get_args(annotation)[0]
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif is_alias(origin or annotation):
            annotation = _aliased(origin or annotation, get_args(annotation))
        else:
            return annotation
    return Any


def _is_qualifier(origin: Any) -> bool:
    return getattr(origin, "__name__", None) in _QUALIFIERS and origin.__module__ in (
        "typing",
        "typing_extensions",
    )


def is_alias(annotation: Any) -> bool:
    return type(annotation).__name__ == "TypeAliasType"


def _aliased(alias: Any, arguments: tuple[Any, ...]) -> Any:
    try:
        value = _resolved(alias.__value__, alias.__module__, {alias.__name__: alias})
    except NameError:
        return Any
    return _substituted(value, dict(zip(alias.__type_params__, arguments, strict=False)))


def _substituted(annotation: Any, bound: Mapping[Any, Any]) -> Any:
    """`annotation` with its type variables replaced by what they are `bound` to."""
    if isinstance(annotation, TypeVar):
        return bound.get(annotation, annotation)
    variables = getattr(annotation, "__parameters__", ())
    if bound and variables and get_origin(annotation) is not None:
        return annotation[tuple(bound.get(variable, variable) for variable in variables)]
    return annotation


def names_subclasses(cls: type) -> bool:
    """Everything descends from the most general classes, so naming one says nothing of those."""
    return cls.__module__ not in _TOO_GENERAL


def is_typed_dict(cls: Any) -> bool:
    # `typing.is_typeddict` doesn't know the `typing_extensions` kind, which pydantic asks for.
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_model(cls: Any) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", ())
    return isinstance(cls, type) and issubclass(cls, base)


def has_fields(cls: Any) -> bool:
    return isinstance(cls, type) and (
        attrs.has(cls) or dataclasses.is_dataclass(cls) or is_named_tuple(cls) or is_model(cls)
    )


def field_names(cls: Any) -> tuple[str, ...]:
    if is_model(cls):
        return tuple(cls.model_fields)
    if is_named_tuple(cls):
        return tuple(cls._fields)
    if is_typed_dict(cls):
        return tuple(cls.__annotations__)
    if attrs.has(cls):
        return tuple(field.name for field in attrs.fields(cls))
    return tuple(field.name for field in dataclasses.fields(cls))


def declared_hints(cls: Any) -> dict[str, Any]:
    """Every annotation in a class and its bases. One that can't be resolved is `Any`."""
    hints = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] in ("builtins", "pydantic"):
            continue
        variables = {v.__name__: v for v in getattr(base, "__type_params__", ())}
        nested = {name: part for name, part in vars(base).items() if isinstance(part, type)}
        scope = {**nested, **variables, base.__name__: base}
        for name, hint in getattr(base, "__annotations__", {}).items():
            hints[name] = _resolved(hint, base.__module__, scope)
    if is_model(cls):
        for name, field in cls.model_fields.items():
            hints[name] = _resolved(field.annotation, cls.__module__, {cls.__name__: cls})
    elif attrs.has(cls):
        hints = {field.name: field.type or Any for field in attrs.fields(cls)} | hints
    return hints


def _resolved(hint: Any, module: str, scope: dict[str, Any]) -> Any:
    names = getattr(sys.modules.get(module), "__dict__", {})
    try:
        if isinstance(hint, str):
            hint = ForwardRef(hint, is_argument=False, is_class=True)
        holder = types.SimpleNamespace(__annotations__={"hint": hint})
        return typing.get_type_hints(holder, names, scope, include_extras=True)["hint"]
    except Exception:  # A quoted annotation is an arbitrary expression.
        return Any if isinstance(hint, str | ForwardRef) else hint


@lru_cache(maxsize=1024)
def _field_hints(cls: Any) -> dict[str, Any]:
    hints = declared_hints(cls)
    return {name: hints.get(name, Any) for name in field_names(cls)}


def field_hints(annotation: Any) -> Mapping[str, Any]:
    """The fields of a class or `TypedDict`, with the annotation's type arguments filled in."""
    cls = get_origin(annotation)
    if cls is None:
        return _field_hints(annotation)
    bound = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    return {name: _substituted(hint, bound) for name, hint in _field_hints(cls).items()}


@lru_cache(maxsize=1024)
def _required_fields(cls: Any) -> Mapping[str, str]:
    if attrs.has(cls):
        return {f.name: f.alias for f in attrs.fields(cls) if f.init and f.default is attrs.NOTHING}
    if is_typed_dict(cls):
        keys = _required_keys(cls)
        names = [name for name in field_names(cls) if name in keys]
    elif is_model(cls):
        names = [name for name, field in cls.model_fields.items() if field.is_required()]
    elif is_named_tuple(cls):
        names = [name for name in cls._fields if name not in cls._field_defaults]
    else:
        unset = dataclasses.MISSING
        fields = dataclasses.fields(cls)
        names = [f.name for f in fields if f.init and f.default is f.default_factory is unset]
    return {name: name for name in names}


def _required_keys(cls: Any) -> set[str]:
    """`__required_keys__` misses `Required` and `NotRequired` inside quoted annotations."""
    required = set(cls.__required_keys__)
    for name, hint in _field_hints(cls).items():
        while _is_qualifier(origin := get_origin(hint)):
            if origin.__name__ == "Required":
                required.add(name)
            elif origin.__name__ == "NotRequired":
                required.discard(name)
            hint = get_args(hint)[0]
    return required


def _has_fixed_length(annotation: Any) -> bool:
    """A bare `typing.Tuple` has no `__args__`, where `tuple[()]` has empty ones."""
    items = getattr(annotation, "__args__", (...,))
    return ... not in items and not any(map(_is_unpacked, items))


def _is_unpacked(item: Any) -> bool:
    return getattr(item, "__unpacked__", False) is True or get_origin(item) is typing.Unpack


def describe(annotation: Any) -> str:
    """Text for plans and messages: the same for every spelling and on every Python."""
    return _described(annotation, ())


def _described(annotation: Any, aliases: tuple[Any, ...]) -> str:
    if is_alias(alias := get_origin(annotation) or annotation):
        if alias in aliases:
            return str(alias.__name__)
        aliases = (*aliases, alias)
    elif _is_qualifier(get_origin(annotation)):
        return _described(get_args(annotation)[0], aliases)
    match form := form_of(annotation):
        case Union():
            members = {_described(member, aliases) for member in form.arguments}
            return " | ".join(sorted(members, key=lambda text: (text == "None", text)))
        case Choices():
            return f"Literal[{', '.join(sorted(map(_literal, form.arguments)))}]"
        case FixedTuple(arguments=()):
            return "tuple[()]"
        case Opaque(annotation=list() | tuple() as items):  # The parameters of a `Callable`.
            return f"[{', '.join(_described(item, aliases) for item in items)}]"
    inner = ", ".join(_described(argument, aliases) for argument in form.arguments)
    return f"{_name(form.cls)}[{inner}]" if inner else _name(form.cls)


def _literal(value: object) -> str:
    return f"{type(value).__name__}.{value.name}" if isinstance(value, Enum) else repr(value)


def _name(annotation: Any) -> str:
    if annotation is NoneType:
        return "None"
    if annotation is ...:
        return "..."
    if isinstance(annotation, ForwardRef):
        return annotation.__forward_arg__
    if isinstance(annotation, str):
        return annotation
    if is_model(annotation):
        # pydantic names `Box[X]` after the way X was spelled, modules included.
        generic = getattr(annotation, "__pydantic_generic_metadata__", {})
        if generic.get("origin"):
            return f"{_name(generic['origin'])}[{', '.join(map(describe, generic['args']))}]"
    return str(getattr(annotation, "__name__", type(annotation).__name__))
