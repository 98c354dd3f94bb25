"""Values as an excerpt holds and shows them, and their size without reading them to the end."""

import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from enum import Enum
from typing import Any

from attrs import evolve, frozen

from affidavit.contracts.plans.step_kinds import Passage, as_passage
from affidavit.contracts.values import hints
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.values.stored import scalars

_CHUNK = 1024
_AS_THEY_ARE = frozenset({str, int, float, bool, type(None), *scalars.BY_TYPE})
_JOINER = "\u200d"


@frozen
class Gap:
    """`count` of the `total` units at `path` are left out."""

    count: int
    total: int
    unit: str
    path: str = ""

    def under(self, segment: str) -> "Gap":
        return evolve(self, path=segment + self.path)


@frozen
class Part:
    """What is kept of a value, its size, and what was left out."""

    value: Any
    size: int
    gaps: tuple[Gap, ...] = ()


def opened(value: Any) -> Any:
    """The outer level of `value` as a mapping, a list, a tuple or a scalar that can be stored."""
    cls = type(value)
    if cls in _AS_THEY_ARE or cls is dict or cls is list or cls is tuple:
        return value
    if isinstance(value, Enum):
        return opened(value.value)
    if hints.has_fields(cls):
        return _fields(value)
    if isinstance(value, Mapping | list | tuple):
        return value
    if isinstance(value, Set):
        return sorted(value, key=shown)
    return list(value) if isinstance(value, deque) else readable(value)


def _fields(value: Any) -> dict[str, Any]:
    names = [name for name in hints.field_names(type(value)) if hasattr(value, name)]
    fields = {name: getattr(value, name) for name in names}
    if not hints.is_model(type(value)):
        return fields
    # Providers' message classes have many optional fields, which their APIs refuse as nulls.
    given = {n: v for n, v in fields.items() if v is not None or n in value.model_fields_set}
    return given | (value.__pydantic_extra__ or {})


def plain(value: Any) -> Any:
    """A copy that needs no annotation to be stored. Passages stay, so that they can be cited."""
    if type(value) is Passage and as_passage(value):
        return value
    value = opened(value)
    if isinstance(value, Mapping):
        return {plain_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return like(value, [plain(item) for item in value])
    return value


def plain_key(key: Any) -> Any:
    key = opened(key)
    return key if type(key) in _AS_THEY_ARE else shown(key)


def like(original: object, items: list[Any]) -> Any:
    return tuple(items) if isinstance(original, tuple) else items


def shown(value: object) -> str:
    """One line of JSON, so that nothing in a value can pass for a heading."""
    return "".join(_pieces(value))


def label(key: Any) -> str:
    key = plain_key(key)
    return shown(key if isinstance(key, str) else shown(key)) + ":"


def _pieces(value: Any) -> Iterator[str]:
    value = opened(value)
    if isinstance(value, Mapping):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield "," + label(key) if index else label(key)
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _pieces(item)
        yield "]"
    elif isinstance(value, str) and len(value) > _CHUNK:
        yield '"'
        yield from (_scalar(chunk)[1:-1] for chunk in _chunks(value))
        yield '"'
    else:
        yield _scalar(value)


def _chunks(text: Any) -> Iterator[str]:
    return (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))


def _scalar(value: object) -> str:
    if type(value) is str and value.isascii():
        return dumps(value).decode()
    tree = readable(value)
    return str(tree) if type(tree) is int else dumps(tree).decode()


@frozen
class Scale:
    """Sizes of parts. They guide the selection; only the size of the whole text is relied on."""

    measure: Callable[[str], int]
    overhead: int
    """What the measure charges for any text at all, such as a start token."""

    def of_text(self, text: str) -> int:
        return max(self.measure(text) - self.overhead, 0)

    def weigh(self, value: object, room: int, *, quoted: bool = True) -> int:
        """The size of `value`, or `room + 1` as soon as it is known not to fit."""
        is_bare = isinstance(value, str) and not quoted
        pieces, length, checkpoint = [], 0, max(room, 0)
        for piece in map(readable, _chunks(value)) if is_bare else _pieces(value):
            pieces.append(piece)
            length += len(piece)
            if length > checkpoint:
                if self.of_text("".join(pieces)) > room:
                    return room + 1
                checkpoint = 2 * length
        return min(self.of_text("".join(pieces)), room + 1)


def longest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest length up to `most` that fits, or 0. It tries none above twice the answer."""
    low, high = 0, 1
    while high <= most and fits(high):
        low, high = high, 2 * high
    high = min(high, most + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def opening(text: str, length: int) -> str:
    """At most `length` characters, ending with a whole letter, emoji or flag."""
    while 0 < length < len(text) and _is_inside(text, length):
        length -= 1
    return text[:length]


def _is_inside(text: str, place: int) -> bool:
    before, after = text[place - 1], text[place]
    if _is_flag_half(after):
        start = place
        while start and _is_flag_half(text[start - 1]):
            start -= 1
        return (place - start) % 2 == 1
    return (
        _JOINER in (before, after)
        or before + after == "\r\n"
        or unicodedata.category(after).startswith("M")
        or "\U0001f3fb" <= after <= "\U0001f3ff"  # Skin tones.
        or "\U000e0020" <= after <= "\U000e007f"  # The tags of regional flags.
        or "\u1160" <= after <= "\u11ff"  # The vowel and final of a decomposed Hangul syllable.
    )


def _is_flag_half(character: str) -> bool:
    return "\U0001f1e6" <= character <= "\U0001f1ff"
