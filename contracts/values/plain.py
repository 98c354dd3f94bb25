"""Telling plain JSON, which is its own stored form, from the values that need tags."""

from math import isfinite
from typing import Any

from affidavit.contracts.limits import MAX_ITEMS
from affidavit.contracts.values.jsontext import MAX_SAFE_INTEGER

_LEVELS = 12
"""Within the lowest `max_nesting`, so that no limit has to be looked up."""
_ITEMS = MAX_ITEMS // 100
"""Bounds the work lost on a value that turns out not to be plain, such as one inside itself."""


def is_plain(value: object, max_text_length: float) -> bool:
    """Whether `value` is shallow JSON with no tag in it, that holds no more text than that.

    False means only that the encoder must judge it. Surrogates are left for
    `dumps` to find, since it reads all the text anyway.
    """
    room, length = _ITEMS, 0
    level: list[Any] = [[value]]
    for _ in range(_LEVELS + 1):
        inner = []
        for items in level:
            room -= len(items)
            if room < 0:
                return False
            if type(items) is dict:
                for key in items:
                    if type(key) is not str:
                        return False
                    length += len(key)
                if len(items) == 1 and key.startswith("$"):
                    return False
                items = items.values()
            for item in items:
                kind = type(item)
                if kind is str:
                    length += len(item)
                elif kind is dict or kind is list:
                    inner.append(item)
                elif kind is int:
                    if abs(item) > MAX_SAFE_INTEGER:
                        return False
                elif kind is float:
                    if item.is_integer() or not isfinite(item):
                        return False
                elif item is not None and kind is not bool:
                    return False
        if not inner:
            return length <= max_text_length
        level = inner
    return False
