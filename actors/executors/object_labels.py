"""Labels for the objects that methods are called on, by which a later pass knows them again.

A label is `NAME.STATE`: a digest of the attributes that name the object, and one of all its
attributes. `contracts/matching/receivers.py` compares them with the record's.
"""

import gc
import re
import weakref
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import PurePath
from uuid import UUID

from affidavit.contracts.matching.incoming import Receiver

_SCALARS = (str, bytes, int, float, type(None), Decimal, UUID, date, PurePath, Enum)
_CREDENTIAL = re.compile("secret|key|token|pass|auth|credential|cookie", re.IGNORECASE)
"""Such attributes are left out, since even a short digest would let a guess be checked."""
_NAMING = re.compile(
    r"(?!_*(next|last|session|request|trace|connection|process|worker|host)_)(.*_)?"
    r"(id|uuid|name|number|account|owner|user(name)?|customer|tenant|email|iban)",
    re.IGNORECASE,
)
"""Attributes that say which object it is, where the rest may be its state."""
_DEPTH = 3
_MOST_PARTS = 50
_labels: dict[int, str] = {}
"""By `id`, for as long as the object lives. So it keeps its label when its state changes."""


def receiver_of(given: object) -> Receiver:
    """It doesn't hold `given`. The caller must, or another object could get its `identity`."""
    if isinstance(given, _SCALARS):
        name = _digest(_text(given, 0))
        return Receiver(f"{name}.", 0, set)
    label = _labels.get(id(given))
    if label is None:
        label = _label(given)
        try:
            weakref.finalize(given, _labels.pop, id(given), None).atexit = False
            _labels[id(given)] = label
        except TypeError:
            pass
    return Receiver(label, id(given), partial(_labels_of_others, type(given), id(given)))


def _labels_of_others(cls: type, identity: int) -> set[str]:
    def others() -> list[object]:
        return [
            each for each in gc.get_referrers(cls) if type(each) is cls and id(each) != identity
        ]

    if others():
        gc.collect()  # An earlier pass's object may only be waiting to be freed.
    return {_labels.get(id(other)) or _label(other) for other in others()}


def _label(given: object) -> str:
    if isinstance(given, type):
        return f"{_digest(given.__qualname__)}."
    naming = {name: part for name, part in _parts(given) if _NAMING.fullmatch(name)}
    which = {name: part for name, part in naming.items() if isinstance(part, _SCALARS)}
    return f"{_digest(_text(which, 1))}.{_digest(_text(given, _DEPTH))}"


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:8]


def _text(value: object, depth: int) -> str:
    if isinstance(value, _SCALARS):
        return hex(value) if type(value) is int else repr(value)
    parts = islice(_parts(value) if depth else (), _MOST_PARTS)
    texts = (f"{n}={_text(part, depth - 1)}" for n, part in parts if not _CREDENTIAL.search(n))
    return f"{type(value).__qualname__}({sorted(texts)})"


def _parts(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, dict):
        return [(key, part) for key, part in islice(value.items(), _MOST_PARTS) if type(key) is str]
    if isinstance(value, list | tuple):
        return ((str(index), part) for index, part in enumerate(value))
    try:
        state = object.__getstate__(value)
    except TypeError:
        return ()
    halves = state if isinstance(state, tuple) else (state,)
    return [item for half in halves if isinstance(half, Mapping) for item in half.items()]
