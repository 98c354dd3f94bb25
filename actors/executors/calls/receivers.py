"""A label for the object that a method is called on, which a later pass can know it by."""

import gc
import re
import weakref
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from pathlib import PurePath
from uuid import UUID

from affidavit.contracts.matching.tickets import Receiver

_SCALARS = (str, bytes, int, float, type(None), Decimal, UUID, date, PurePath, Enum)
_CREDENTIAL = re.compile("secret|key|token|pass|auth|credential|cookie", re.IGNORECASE)
"""Such attributes are left out, since even a short digest would let a guess be checked."""
_DEPTH = 3
_MOST_PARTS = 50

_labels: dict[int, str] = {}
"""By `id`, for as long as the object lives. So it keeps its label when its state changes."""


def receiver_of(given: object) -> Receiver:
    label = _labels.get(id(given))
    if label is None:
        label = _label(given)
        try:
            weakref.finalize(given, _labels.pop, id(given), None).atexit = False
            _labels[id(given)] = label
        except TypeError:
            pass
    return Receiver(label, id(given), lambda: _labels_of_others(given), given)


def _labels_of_others(given: object) -> set[str]:
    def others() -> list[object]:
        cls = type(given)
        return [each for each in gc.get_referrers(cls) if type(each) is cls and each is not given]

    if others():
        gc.collect()  # An earlier pass's object may only be waiting to be freed.
    return {_labels.get(id(other)) or _label(other) for other in others()}


def _label(given: object) -> str:
    unread: list[object] = []
    text = given.__qualname__ if isinstance(given, type) else _text(given, _DEPTH, unread)
    return sha256(text.encode(errors="replace")).hexdigest()[:8] + "?" * bool(unread)


def _text(value: object, depth: int, unread: list[object]) -> str:
    if isinstance(value, _SCALARS):
        return hex(value) if type(value) is int else repr(value)
    parts = _parts(value) if depth else None
    if parts is None:
        unread.append(value)
        return type(value).__qualname__
    texts: list[str] = []
    for name, part in parts:
        if len(texts) == _MOST_PARTS:
            unread.append(value)
            break
        if _CREDENTIAL.search(name):
            unread.append(part)
        else:
            texts.append(f"{name}={_text(part, depth - 1, unread)}")
    return f"{type(value).__qualname__}({sorted(texts)})"


def _parts(value: object) -> Iterable[tuple[str, object]] | None:
    if isinstance(value, dict):
        return ((key, part) for key, part in list(value.items()) if type(key) is str)
    if isinstance(value, list | tuple):
        return ((str(index), part) for index, part in enumerate(value))
    if callable(value) and not hasattr(type(value), "__weakref__"):
        return None
    try:
        state = object.__getstate__(value)
    except TypeError:
        return None
    halves = state if isinstance(state, tuple) else (state,)
    if state is None and not hasattr(value, "__dict__"):
        return None
    return [item for half in halves if isinstance(half, Mapping) for item in half.items()]
