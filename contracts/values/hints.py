"""Reading type annotations, however they were spelled."""

import dataclasses
import sys
import types
import typing
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, ForwardRef, Literal, TypeVar, get_args, get_origin

import attrs

NoneType = type(None)
_QUALIFIERS = frozenset({"Annotated", "Required", "NotRequired", "ReadOnly", "Final"})
_TOO_GENERAL = frozenset({"builtins", "abc", "collections", "collections.abc", "typing"})


def bare(annotation: Any) -> Any:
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
    return substituted(value, dict(zip(alias.__type_params__, arguments, strict=False)))


def substituted(annotation: Any, bound: Mapping[Any, Any]) -> Any:
    """`annotation` with its type variables replaced by what they are `bound` to."""
    if isinstance(annotation, TypeVar):
        return bound.get(annotation, annotation)
    variables = getattr(annotation, "__parameters__", ())
    if bound and variables and get_origin(annotation) is not None:
        return annotation[tuple(bound.get(variable, variable) for variable in variables)]
    return annotation


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType)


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


def init_names(cls: Any) -> tuple[str, ...]:
    """The fields of an attrs class or a dataclass that its constructor takes."""
    fields: Any = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
    return tuple(field.name for field in fields if field.init)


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
    return {name: substituted(hint, bound) for name, hint in _field_hints(cls).items()}


@lru_cache(maxsize=1024)
def required_keys(cls: Any) -> frozenset[str]:
    """`__required_keys__` misses `Required` and `NotRequired` inside quoted annotations."""
    required = set(cls.__required_keys__)
    for name, hint in _field_hints(cls).items():
        while _is_qualifier(origin := get_origin(hint)):
            if origin.__name__ == "Required":
                required.add(name)
            elif origin.__name__ == "NotRequired":
                required.discard(name)
            hint = get_args(hint)[0]
    return frozenset(required)


def tuple_items(annotation: Any) -> tuple[Any, ...] | None:
    """The item types of a tuple annotation of fixed length, else `None`."""
    if get_origin(annotation) is not tuple or not hasattr(annotation, "__args__"):
        return None
    items = get_args(annotation)
    return None if ... in items or any(map(_is_unpacked, items)) else items


def item_hint(annotation: Any) -> Any:
    """The type of every item in a collection of any length."""
    items = get_args(annotation)
    return items[0] if len(items) == 1 or items[1:] == (...,) else Any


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
    annotation = bare(annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if is_union(annotation):
        members = {_described(member, aliases) for member in arguments}
        return " | ".join(sorted(members, key=lambda text: (text == "None", text)))
    if origin is Literal:
        return f"Literal[{', '.join(sorted(map(_literal, arguments)))}]"
    if origin is not None:
        if tuple_items(annotation) == ():
            return "tuple[()]"
        inner = ", ".join(_described(argument, aliases) for argument in arguments)
        return f"{_name(origin)}[{inner}]" if inner else _name(origin)
    if isinstance(annotation, list | tuple):
        return f"[{', '.join(_described(item, aliases) for item in annotation)}]"
    return _name(annotation)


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
