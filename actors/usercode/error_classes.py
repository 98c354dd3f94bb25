"""Naming an error's class in a record, and finding it again among the classes that are loaded."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any
from weakref import ref

from affidavit.actors.usercode.stand_ins import is_stand_in, stand_in

_CONSTANTS = (str, int, bool, type(None))
_AWAITED = "__affidavit_awaited__"


def family(cls: type) -> Iterator[type]:
    """`cls` and its subclasses, without stand-ins."""
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        if not is_stand_in(subclass):
            yield from family(subclass)


def loaded(module: str, name: str) -> Any:
    """What a loaded module has under that name, or `None`. No lazy module is woken."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    return found


def namesakes(module: str, name: str, searches: Iterable[Iterable[type]]) -> list[Any]:
    """The classes of that name under the first roots that have any, oldest first.

    A script's module is `__main__` on one run and its file's name on the next.
    """
    for roots in searches:
        named = [cls for root in roots for cls in family(root) if cls.__qualname__ == name]
        exact = [cls for cls in named if cls.__module__ == module]
        renamed = [cls for cls in named if "__main__" in (module, cls.__module__)]
        if matches := exact or renamed:
            return matches
    return []


def lineage_of(cls: type) -> list[tuple[str, str, str]]:
    """The module, name and shape of `cls`, and of each error class between it and `Exception`."""
    if not issubclass(cls, Exception) and cls is not BaseExceptionGroup:
        return [(cls.__module__, cls.__qualname__, "")]
    # A copy holds only `Exception`s, whatever the group did.
    own = ExceptionGroup if cls is BaseExceptionGroup else cls
    bases = [base for base in own.__mro__[1:] if issubclass(base, Exception)][:-1]
    shaped = [base for base in (own, *bases) if not is_stand_in(base)]
    names = [(each.__module__, each.__qualname__, _shape(each)) for each in shaped]
    if is_stand_in(own) and (not names or names[0][:2] != (own.__module__, own.__qualname__)):
        names.insert(0, (own.__module__, own.__qualname__, ""))
    return list(dict.fromkeys(names))


def _shape(cls: type) -> str:
    """Tells apart classes of one name, such as those that a factory makes for each status."""
    constants = sorted(
        (name, value)
        for name, value in vars(cls).items()
        if type(value) in _CONSTANTS and not name.startswith("__")
    )
    bases = [base.__qualname__ for base in cls.__bases__]
    traits = (cls.__name__, bases, constants, "__slots__" in vars(cls))
    return sha256(ascii(traits).encode()).hexdigest()[:8]


def class_for(lineage: Sequence[tuple[str, str, str]], known: tuple[type, ...]) -> Any:
    """A class that is caught as the recorded one was, or `None` if nothing of it is loaded.

    No later pass can tell which of several like classes was raised, so every pass gets a stand-in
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
        made = stand_in(bases, module=module, name=name)
    except TypeError:  # Their layouts conflict, or they can't be subclassed.
        return bases[0]
    parent = bases[0].__base__ if alike else bases[0]
    awaits = may_appear and _await_namesakes(made, parent, shape)
    return alike[0] if len(alike) == 1 and not awaits else made


def _is_made_at_run_time(cls: type) -> bool:
    module, name = cls.__module__, cls.__qualname__
    return "<locals>" not in name and module in sys.modules and loaded(module, name) is None


def _alike(module: str, name: str, shape: str, known: tuple[type, ...]) -> list[Any]:
    """Newest first. If none has the shape, the class has been edited since."""
    found = dict.fromkeys(reversed(namesakes(module, name, (known, (Exception,)))))
    return _most_derived([cls for cls in found if _shape(cls) == shape] or list(found))


def _most_derived(classes: list[type]) -> list[type]:
    inherited = {base for cls in classes for base in cls.__mro__[1:]}
    return [cls for cls in classes if cls not in inherited]


def _await_namesakes(made: type, parent: Any, shape: str) -> bool:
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
