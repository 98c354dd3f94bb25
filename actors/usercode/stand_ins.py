"""Subclasses that stand in for a recorded object's class, where that class alone would mislead."""

from collections.abc import Callable, Collection, Sequence
from types import new_class
from typing import Any, Never

_LOST = "__affidavit_lost__"


class NotKept(AttributeError):
    """The original had this attribute, and the record couldn't keep it."""


class _Unannounced:
    """First among a stand-in's bases, so that a registry of subclasses never hears of it."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _Lost:
    """Hides the class's default. Having no `__set__`, it lets code assign the attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Never:
        raise _not_kept(owner, self._name)


def is_stand_in(cls: type) -> bool:
    return _LOST in vars(cls)


def lost_by(instance: object) -> list[str]:
    return [name for name in vars(type(instance)).get(_LOST, ()) if name not in vars(instance)]


def stand_in(
    bases: Sequence[type],
    *,
    module: str = "",
    name: str = "",
    lost: Collection[str] = (),
    text: str | None = None,
) -> Any:
    """A subclass named as its first base, on which reading `lost` raises and `str` is `text`."""
    name = name or bases[0].__qualname__
    members: dict[str, Any] = {attribute: _Lost(attribute) for attribute in lost}
    members |= {"__module__": module or bases[0].__module__, "__qualname__": name}
    members[_LOST] = tuple(lost)
    if text is not None:
        members["__str__"] = lambda _: text
    if lost and (fallback := getattr(bases[0], "__getattr__", None)):
        members["__getattr__"] = _guarded(fallback, lost)
    same = name == bases[0].__qualname__
    return new_class(
        bases[0].__name__ if same else name.rpartition(".")[2],
        tuple(bases) if issubclass(bases[0], _Unannounced) else (_Unannounced, *bases),
        exec_body=lambda namespace: namespace.update(members),
    )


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
