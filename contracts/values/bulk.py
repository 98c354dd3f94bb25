"""Telling a large value from a small one, and working on text and bytes a slice at a time.

One call into C keeps every other thread waiting, so a thread alone would not spare the event loop.
"""

import gc
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from typing import Any, AnyStr

MAX_ITEMS = 10_000_000
"""Items in all of a value's containers. A shared part counts each time that it is reached."""

LARGE_BYTES = 1 << 20
SLICE = 3 << 17
"""Whole groups of base64, counted in bytes or in characters."""

_ITEM_BYTES = 128
"""An item takes about as long to encode as this much text."""
_TEXTS = frozenset({str, bytes, bytearray})
_FLAT = frozenset({int, float, bool, type(None)})
_SEQUENCES = frozenset({list, tuple, set, frozenset})


def is_large(value: object) -> bool:
    """Whether it would take milliseconds to store. This looks at a bounded part of it."""
    room = LARGE_BYTES
    parts: list[Any] = [value]
    for part in parts:
        kind = type(part)
        if kind in _TEXTS:
            room -= len(part)
        elif kind.__name__ == "ndarray":
            room -= getattr(part, "size", 0) * _ITEM_BYTES
        elif kind not in _FLAT:
            if kind is dict:
                part = part.values()
            elif kind not in _SEQUENCES:
                part = () if callable(part) else gc.get_referents(part)
            if (room := room - len(part) * _ITEM_BYTES) < 0:
                return True
            parts += part
    return room < 0


def slices(whole: AnyStr) -> Iterator[AnyStr]:
    return (whole[start : start + SLICE] for start in range(0, len(whole), SLICE))


def joined(pieces: Iterable[str]) -> str:
    """CPython grows the text in place here, where `join` would copy it all in one go."""
    text = ""
    for piece in pieces:
        text += piece
    return text


def to_base64(data: bytes) -> str:
    return joined(b64encode(piece).decode("ascii") for piece in slices(data))


def from_base64(text: AnyStr) -> bytes:
    return b"".join(map(b64decode, slices(text)))
