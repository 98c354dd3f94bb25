"""The classes that an annotation reaches. Stored names are looked up here, never imported."""

import sys
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin
from weakref import WeakValueDictionary

from affidavit.contracts.values import hints

AnyLoaded: TypeAlias = Annotated[Any, "of any class that is loaded"]
"""For values that nobody can annotate. It reaches each class by its whole dotted name."""

_MESSAGE_MODULES = ("pydantic_ai.messages", "langchain_core.messages")
_by_whole_name: WeakValueDictionary[str, type] = WeakValueDictionary()


def reaches_all(annotation: Any) -> bool:
    return annotation in (AnyLoaded, list[AnyLoaded])


def whole_name(cls: type) -> str:
    """Of several classes with this name, such as a function makes, `cls` is from now on meant."""
    name = f"{_module_name(cls)}.{cls.__qualname__}"
    _by_whole_name[name] = cls
    return name


def _loaded(name: str) -> list[type]:
    pending: list[type] = [] if name in _by_whole_name else [object]
    while pending:
        cls = pending.pop()
        pending += reversed(_subclasses(cls))
        if name.endswith(f".{cls.__qualname__}"):
            whole_name(cls)
    return [cls for cls in (_by_whole_name.get(name),) if cls is not None]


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
    around = cls.__qualname__.partition("[")[0].split(".")[:-1]
    for part in reversed([*_module_name(cls).split("."), *around]):
        name = f"{part}.{name}"
        yield name


def _module_name(cls: type) -> str:
    """A script has the name that it would be imported by, however it was started."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return PurePath(file).stem if file and cls.__module__ == "__main__" else cls.__module__


def _walk(annotation: Any, *, subclasses: bool = False) -> Iterator[type]:
    pending = [annotation]
    seen: dict[int, Any] = {}  # Holding each one keeps its id from being reused.
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        origin = get_origin(hint)
        if origin is Literal:
            pending += [type(value) for value in get_args(hint)]
        elif origin is not None and hints.is_alias(origin):
            pending += [origin, *get_args(hint)]
        elif (inner := hints.bare(hint)) is not hint:
            pending.append(inner)
        elif origin is not None:
            pending += [origin, *get_args(hint)]
        elif isinstance(hint, TypeVar):
            pending += [hint.__bound__, *hint.__constraints__]
        elif isinstance(hint, type) and hints.names_subclasses(hint):
            yield hint
            pending += _mentioned_by(hint)
            pending += _subclasses(hint) if subclasses else ()


def _mentioned_by(cls: type) -> list[Any]:
    if issubclass(cls, Enum):
        return [type(member.value) for member in cls.__members__.values()]
    if not (hints.has_fields(cls) or hints.is_typed_dict(cls)):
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
