"""The value codec: what is stored comes back exactly, or is refused with its path."""

import gc
from math import inf
from typing import Any

from affidavit.contracts.limits import Limits
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.plain import is_plain
from affidavit.contracts.values.stored.class_index import AnyLoaded
from affidavit.contracts.values.stored.decoder import decode, decode_plain
from affidavit.contracts.values.stored.encoder import Forms, encode

__all__ = [
    "LARGE_BYTES",
    "AnyLoaded",
    "Forms",
    "decode",
    "decode_plain",
    "encode",
    "is_large",
    "read",
    "readable",
    "write",
]

LARGE_BYTES = 1 << 20
"""Work on more than this goes to a thread. For less, the trip costs more than the work."""
_ITEM_BYTES = 128
"""An item takes about as long to encode as this much text."""
_TEXTS = frozenset({str, bytes, bytearray})
_FLAT = frozenset({int, float, bool, type(None)})
_SEQUENCES = frozenset({list, tuple, set, frozenset})


def write(
    value: object, annotation: Any = Any, *, path: str = "$", limits: Limits | None = None
) -> bytes:
    """A user's value as the bytes of a payload, before redaction."""
    data = _written_as_is(value, limits) or dumps(
        encode(value, annotation, path=path, limits=limits)
    )
    if limits:
        limits.check_payload(path, len(data))
    return data


def _written_as_is(value: object, limits: Limits | None) -> bytes | None:
    try:
        return (
            dumps(value) if is_plain(value, limits.max_payload_bytes if limits else inf) else None
        )
    except Refusal:  # It holds a surrogate, which `encode` has a tag for.
        return None


def read(data: bytes, annotation: Any = Any) -> Any:
    return decode(loads(data), annotation)


def is_large(value: object) -> bool:
    """Whether `value` is worth encoding in a thread. Only a bounded part of it is looked at."""
    room = LARGE_BYTES
    parts: list[Any] = [value]
    for part in parts:
        kind = type(part)
        if kind in _TEXTS:
            room -= len(part)
        elif kind not in _FLAT:
            if kind is dict:
                part = part.values()
            elif kind.__name__ == "ndarray":
                room -= getattr(part, "size", 0) * _ITEM_BYTES
                continue
            elif kind not in _SEQUENCES:
                part = () if callable(part) else gc.get_referents(part)
            if (room := room - len(part) * _ITEM_BYTES) < 0:
                return True
            parts += part
    return room < 0
