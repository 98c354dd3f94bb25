"""Frozen values that work out some of their fields only when those are first read."""

from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T", bound="LazyFields")

_set = object.__setattr__


class LazyFields:
    """A base for a frozen attrs class with slots, whose values `lazily` can then make.

    attrs compares, prints, copies and pickles a value by reading its fields, so to all of those a
    lazy one is like any other.
    """

    __slots__ = ("_source",)

    if not TYPE_CHECKING:  # A type checker would take any name for a field.

        def __getattr__(self, name: str) -> Any:
            """Python calls this for a slot that is still empty."""
            if name in type(self).__slots__:
                _set(self, name, getattr(self._source, name)())
            return object.__getattribute__(self, name)


def lazily(cls: type[T], source: object, **known: object) -> T:
    """A `cls` with the `known` fields. Each other one comes from `source`'s method of its name.

    `source` lives as long as the value, so it should be small. Its methods must be pure: two
    threads may both call one.
    """
    value = object.__new__(cls)
    _set(value, "_source", source)
    for name, field in known.items():
        _set(value, name, field)
    return value
