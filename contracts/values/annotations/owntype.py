"""An annotation for a value that came with none."""

from collections import deque
from types import GenericAlias
from typing import Any

from affidavit.contracts.values.stored import instances, library

_LEAVES = (str, int, float, bool, bytes, type(None))


def own_type(value: object) -> Any:
    """An annotation that reaches the class of everything inside `value`."""
    classes: dict[type, None] = {}
    seen, waiting = set(), [value]
    while waiting:
        part = waiting.pop()
        if type(part) not in _LEAVES and id(part) not in seen:
            seen.add(id(part))
            classes[type(part)] = None
            waiting += _parts(part)
    return GenericAlias(tuple, tuple(classes)) if classes else Any


def _parts(value: Any) -> list[object]:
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
