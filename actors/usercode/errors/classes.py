"""Naming an error's class in a record, and finding it again among the classes that are loaded.

Where the class itself won't do, a copy gets a *copy class*: a subclass with the same name.
"""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from types import new_class
from typing import Any, Never
from weakref import ref

from affidavit.contracts.class_names import (
    is_ours,
    public_class,
    stored_as,
    stored_module,
    stored_name,
)

_LOST = "__affidavit_lost__"


class NotKept(AttributeError):
    """The original had this attribute, and the record couldn't keep it."""


class _HiddenFromRegistries:
    """The first base of a copy class, so that no other base's `__init_subclass__` sees it."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _Lost:
    """Hides the class's default. Having no `__set__`, it lets code assign the attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Never:
        raise _not_kept(owner, self._name)


def is_copy_class(cls: type) -> bool:
    return _LOST in vars(cls)


def lost_attributes(instance: object) -> list[str]:
    return [name for name in vars(type(instance)).get(_LOST, ()) if name not in vars(instance)]


def copy_class(
    bases: Sequence[type],
    *,
    module: str = "",
    name: str = "",
    lost: Collection[str] = (),
    text: str | None = None,
) -> Any:
    """A subclass named as its first base, on which reading `lost` raises and `str` is `text`."""
    stored = (module, name) if name else stored_name(bases[0])
    name = name or bases[0].__qualname__
    members: dict[str, Any] = {attribute: _Lost(attribute) for attribute in lost}
    members |= {"__module__": module or bases[0].__module__, "__qualname__": name}
    members[_LOST] = tuple(lost)
    if text is not None:
        members["__str__"] = lambda _: text
    if lost and (fallback := getattr(bases[0], "__getattr__", None)):
        members["__getattr__"] = _guarded(fallback, lost)
    same = name == bases[0].__qualname__
    made = new_class(
        bases[0].__name__ if same else name.rpartition(".")[2],
        tuple(bases)
        if issubclass(bases[0], _HiddenFromRegistries)
        else (_HiddenFromRegistries, *bases),
        exec_body=lambda namespace: namespace.update(members),
    )
    return stored_as(*stored)(made)


def _guarded(fallback: Callable[[Any, str], Any], lost: Collection[str]) -> Any:
    """A class's `__getattr__` may give a default, or pass the name on to a part that is lost."""

    def look_up(instance: object, name: str) -> Any:
        if name not in lost:
            try:
                return fallback(instance, name)
            except (LookupError, NotKept):
                pass
        raise _not_kept(type(instance), name)

    return look_up


def _not_kept(cls: type, name: str) -> NotKept:
    return NotKept(
        f"{cls.__name__}.{name} was not kept: a step gets a copy of a tool's error, made from the "
        "record, and this part of it couldn't be stored or rebuilt. Read it inside the tool, and "
        "raise an error that holds what the step needs as plain values."
    )


_CONSTANTS = (str, int, bool, type(None))
_AWAITED = "__affidavit_awaited__"


def with_subclasses(cls: type) -> Iterator[type]:
    """`cls` and all that descend from it, but for copy classes."""
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        if not is_copy_class(subclass):
            yield from with_subclasses(subclass)


def loaded(module: str, name: str) -> Any:
    """What a loaded module has under that name, or `None`. No lazy module is woken."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    return found


def classes_named(module: str, name: str, searches: Iterable[Iterable[type]]) -> list[Any]:
    """The classes with that stored name under the first roots that have any, oldest first.

    A script's module is `__main__` on one run and its file's name on the next.
    """
    module = stored_module(module)
    for roots in searches:
        classes = ((cls, *stored_name(cls)) for root in roots for cls in with_subclasses(root))
        named = [(cls, its_module) for cls, its_module, its_name in classes if its_name == name]
        exact = [cls for cls, its_module in named if its_module == module]
        renamed = [cls for cls, its_module in named if _may_be_one_script(module, its_module)]
        if matches := exact or renamed:
            return matches
    return []


def _may_be_one_script(*modules: str) -> bool:
    return "__main__" in modules and not any(map(is_ours, modules))


def value_class(module: str, name: str) -> type | None:
    """The loaded class with that stored name, even one that a function defined."""
    found = public_class(stored_module(module), name) or loaded(stored_module(module), name)
    if isinstance(found, type):
        return found
    return next(reversed(classes_named(module, name, [(object,)])), None)


def lineage_of(cls: type) -> list[tuple[str, str, str]]:
    """The module, name and shape of `cls`, and of each error class between it and `Exception`."""
    if not issubclass(cls, Exception) and cls is not BaseExceptionGroup:
        return [(*stored_name(cls), "")]
    # A copy holds only `Exception`s, whatever the group did.
    own = ExceptionGroup if cls is BaseExceptionGroup else cls
    bases = [base for base in own.__mro__[1:] if issubclass(base, Exception)][:-1]
    shaped = [base for base in (own, *bases) if not is_copy_class(base)]
    names = [(*stored_name(each), _shape(each)) for each in shaped]
    if is_copy_class(own) and (not names or names[0][:2] != stored_name(own)):
        names.insert(0, (*stored_name(own), ""))
    return list(dict.fromkeys(names))


def _shape(cls: type) -> str:
    """Tells apart classes of one name, such as those that a factory makes for each status."""
    constants = sorted(
        (name, value)
        for name, value in vars(cls).items()
        if type(value) in _CONSTANTS and not name.startswith("__")
    )
    bases = [stored_name(base)[1] for base in cls.__bases__]
    traits = (cls.__name__, bases, constants, "__slots__" in vars(cls))
    return sha256(ascii(traits).encode()).hexdigest()[:8]


def class_for(lineage: Sequence[tuple[str, str, str]], known: tuple[type, ...]) -> Any:
    """A class that is caught as the recorded one was, or `None` if nothing of it is loaded.

    No later pass can tell which of several like classes was raised, so every pass gets a copy class
    that descends from all of them. For a class that isn't loaded, it descends from its bases.
    """
    (module, name, shape), *ancestors = lineage
    alike = _alike(module, name, shape, known)
    # A library may make such a class only when an `except` clause asks for it, as botocore does.
    may_appear = not alike or _is_made_at_run_time(alike[0])
    if len(alike) == 1 and not may_appear:
        return alike[0]
    bases = alike or _most_derived([cls for each in ancestors for cls in _alike(*each, known)])
    if not bases:
        return None
    try:
        made = copy_class(bases, module=stored_module(module), name=name)
    except TypeError:  # Their layouts conflict, or they can't be subclassed.
        return bases[0]
    parent = bases[0].__base__ if alike else bases[0]
    awaits = may_appear and _adopt_later_classes(made, parent, shape)
    return alike[0] if len(alike) == 1 and not awaits else made


def _is_made_at_run_time(cls: type) -> bool:
    module, name = cls.__module__, cls.__qualname__
    return "<locals>" not in name and module in sys.modules and loaded(module, name) is None


def _alike(module: str, name: str, shape: str, known: tuple[type, ...]) -> list[Any]:
    """The classes of that name and shape, newest first. If none has the shape, any of that name."""
    found = dict.fromkeys(reversed(classes_named(module, name, (known, (Exception,)))))
    return _most_derived([cls for cls in found if _shape(cls) == shape] or list(found))


def _most_derived(classes: list[type]) -> list[type]:
    inherited = {base for cls in classes for base in cls.__mro__[1:]}
    return [cls for cls in classes if cls not in inherited]


def _adopt_later_classes(made: type, parent: Any, shape: str) -> bool:
    """Have `made` descend from any like class that is made under `parent` while it lives.

    `except` looks only at a class's real bases, and `__init_subclass__` is the one notice that
    Python gives of a new class. False if `parent` is built in, and so takes no such hook.
    """
    if _AWAITED not in vars(parent):
        try:
            _hook(parent)
        except (TypeError, AttributeError):
            return False
    awaited = vars(parent)[_AWAITED]
    awaited[ref(made, lambda gone: awaited.pop(gone, None))] = shape
    return True


def _hook(parent: Any) -> None:
    original = vars(parent).get("__init_subclass__")

    def notice(cls: Any, /, **options: Any) -> None:
        if original is None:
            super(parent, cls).__init_subclass__(**options)
        else:
            original.__get__(None, cls)(**options)
        for reference, shape in vars(parent)[_AWAITED].copy().items():
            made = reference()
            if made and made.__qualname__ == cls.__qualname__ and shape in ("", _shape(cls)):
                mixin, *bases = made.__bases__
                with suppress(TypeError):  # Their layouts conflict.
                    made.__bases__ = (mixin, *_most_derived([cls, *bases]))

    setattr(parent, _AWAITED, {})
    parent.__init_subclass__ = classmethod(notice)
