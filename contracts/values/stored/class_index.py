"""Finding a stored value's class by its name, among the classes that an annotation reaches.

An annotation reaches its arguments, their fields' types and their loaded subclasses. Nothing is
imported. Our own classes go by their package, as in `affidavit.Passage`, so that they can be moved.
"""

import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import GenericAlias
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin
from weakref import WeakValueDictionary

from affidavit.contracts.class_names import is_ours, public_class, stored_name
from affidavit.contracts.values import hints
from affidavit.contracts.values.stored import instances, library

AnyLoaded: TypeAlias = Annotated[Any, "of any class that is loaded"]
"""For values that nobody can annotate. It reaches each class by its whole dotted name."""

_MESSAGE_MODULES = ("pydantic_ai.messages", "langchain_core.messages")
_LEAVES = (str, int, float, bool, bytes, type(None))
_PUBLIC_MODULES = ("affidavit", "affidavit.schemas")
_by_whole_name: WeakValueDictionary[str, type] = WeakValueDictionary()


def reaches_all(annotation: Any) -> bool:
    return annotation in (AnyLoaded, list[AnyLoaded])


def whole_name(cls: type) -> str:
    """Its dotted name. If several classes have that name, it means `cls` from now on."""
    name = ".".join(_module_and_name(cls))
    _by_whole_name[name] = cls
    return name


def _loaded(name: str) -> list[type]:
    """The loaded class with that whole name, if any: the newest, or of ours the public one."""
    if (known := _by_whole_name.get(name)) is not None:
        return [known]
    if public := public_class(*name.rpartition(".")[::2]):
        return [public]
    found, pending = [], list[type]([object])
    while pending:
        cls = pending.pop()
        pending += reversed(_subclasses(cls))
        if name.endswith(f".{cls.__qualname__}") and name == ".".join(_module_and_name(cls)):
            found.append(cls)
    if found:
        _by_whole_name[name] = next(filter(_is_public, found), found[-1])
    return [_by_whole_name[name]] if found else []


def _is_public(cls: type) -> bool:
    """`af.Call` shares its name with the `Call` that events hold, which no user has."""
    modules = map(sys.modules.get, _PUBLIC_MODULES) if is_ours(cls.__module__) else ()
    return any(getattr(module, cls.__name__, None) is cls for module in modules)


def classes_named(name: str, annotation: Any, expected: type | None = None) -> list[type]:
    """The classes of that name. A miss looks again, since a subclass may have loaded since."""
    if reaches_all(annotation):
        return _loaded(name)
    index = _indexed(annotation)
    found = index.get(name, [])
    if expected is None:
        is_hit = len(found) == 1
    else:
        is_hit = found == [expected] or longer_name(expected, annotation) is not None
    if not is_hit:
        index.update(_index(annotation))
        found = index.get(name, [])
    return found or (_loaded(name) if expected is None and holds_messages(annotation) else [])


def holds_messages(annotation: Any) -> bool:
    """An agent framework's messages hold whatever its tools returned, under no annotation."""
    classes = (cls for named in _indexed(annotation).values() for cls in named)
    return any(cls.__module__.startswith(_MESSAGE_MODULES) for cls in classes)


def longer_name(cls: type, annotation: Any) -> str | None:
    """The shortest of its dotted names, such as `Order.Status`, that no other class here has."""
    for name in _dotted_names(cls):
        if _indexed(annotation).get(name) == [cls]:
            return name
    return None


def _indexed(annotation: Any) -> dict[str, list[type]]:
    try:
        return _index_of(annotation)
    except TypeError:  # `Annotated` metadata need not be hashable.
        return _index(annotation)


@lru_cache(maxsize=1024)
def _index_of(annotation: Any) -> dict[str, list[type]]:
    return {}


def _index(annotation: Any) -> dict[str, list[type]]:
    # A class that is spelled out wins its name, whatever subclasses happen to be loaded.
    return _by_name(_walk(annotation, subclasses=True)) | _by_name(_walk(annotation))


def _by_name(classes: Iterator[type]) -> dict[str, list[type]]:
    index: dict[str, list[type]] = {}
    for cls in classes:
        if issubclass(cls, Enum) or hints.has_fields(cls):
            for name in (hints.describe(cls), *_dotted_names(cls)):
                index.setdefault(name, []).append(cls)
    return index


def _dotted_names(cls: type) -> Iterator[str]:
    name = hints.describe(cls)
    module, qualified = _module_and_name(cls)
    around = qualified.partition("[")[0].split(".")[:-1]
    for part in reversed([*module.split("."), *around]):
        name = f"{part}.{name}"
        yield name


def _module_and_name(cls: type) -> tuple[str, str]:
    """A script has the name that it would be imported by, however it was started."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and cls.__module__ == "__main__":
        return PurePath(file).stem, cls.__qualname__
    return stored_name(cls)


def _walk(annotation: Any, *, subclasses: bool = False) -> Iterator[type]:
    pending = [annotation]
    seen: dict[int, Any] = {}  # Holding each one keeps its id from being reused.
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        if hints.is_alias(origin := get_origin(hint)):
            pending += [origin, *get_args(hint)]  # Filling in a recursive alias would never end.
            continue
        match form := hints.form_of(hint):
            case _ if form.annotation is not hint:
                pending.append(form.annotation)
            case hints.Choices():
                pending += map(type, form.arguments)
            case _ if origin is not None:
                pending += [origin, *form.arguments]
            case hints.Opaque() if isinstance(hint, TypeVar):
                pending += [hint.__bound__, *hint.__constraints__]
            case hints.Fields() | hints.Scalar() if hints.names_subclasses(hint):
                yield hint
                pending += _mentioned_by(form)
                pending += _subclasses(hint) if subclasses else ()


def _mentioned_by(form: hints.TypeForm) -> list[Any]:
    cls = form.cls
    if issubclass(cls, Enum):
        return [type(member.value) for member in cls.__members__.values()]
    if not isinstance(form, hints.Fields):
        return []
    generic = getattr(cls, "__pydantic_generic_metadata__", {})
    bases = getattr(cls, "__orig_bases__", ())
    return [
        *hints.declared_hints(cls).values(),
        *(argument for base in bases for argument in get_args(base)),
        generic.get("origin"),
    ]


def _subclasses(cls: type) -> list[type]:
    """Adding slots replaces a class, and the discarded one lingers until it is collected."""
    found: list[type] = type.__subclasses__(cls)
    slotted = {(sub.__module__, sub.__name__) for sub in found if "__slots__" in vars(sub)}
    return [
        sub
        for sub in found
        if "__slots__" in vars(sub) or (sub.__module__, sub.__name__) not in slotted
    ]


def own_type(value: object) -> Any:
    """An annotation that reaches the class of everything inside `value`."""
    classes: dict[type, None] = {}
    seen, waiting = set(), [value]
    while waiting:
        part = waiting.pop()
        if type(part) not in _LEAVES and id(part) not in seen:
            seen.add(id(part))
            classes[type(part)] = None
            waiting += _members(part)
    return GenericAlias(tuple, tuple(classes)) if classes else Any


def _members(value: Any) -> list[object]:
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
