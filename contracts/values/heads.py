"""The start of a list that is passed again and again as it grows, such as a transcript.

Once a value is *cut*, with that start taken out of its list, the rest is small. It is encoded,
searched and decoded as any value is, and the head then completes the result.
"""

from collections.abc import Callable, Iterator
from gc import get_referents
from hashlib import sha256
from itertools import accumulate
from math import inf
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from attrs import field, frozen

from affidavit.contracts.values.jsontext import Json, dumps, loads
from affidavit.contracts.values.plain import is_plain

S = TypeVar("S")
Keys: TypeAlias = tuple[str, ...]
Spelling: TypeAlias = Callable[[Json], bytes]

_LAST_ITEMS = 4
"""Left out of a head, since callers often mark the last messages, or add one for a single turn."""
MOST_KEPT_BYTES = 4 << 20
"""Checking that a head is unchanged holds up the event loop."""
_MOST_KEPT = 8
_DEEPEST_LIST = 4
_SEGMENT_BYTES = 16 << 10
"""Work on this much at a time needs no fresh pages of memory, which cost more than the work."""
_CONTAINERS = frozenset({dict, list})
_JSON_TYPES = _CONTAINERS | {str, int, float, bool, type(None)}


def _has_only_json_types(level: list[Any]) -> bool:
    """Neither `==` nor JSON text tells a subclass, such as an enum, from its plain value."""
    while level and _JSON_TYPES.issuperset(map(type, level)):
        level = get_referents(*level)  # The members of all the lists and dicts, in one call.
    return not level


class _Segment(NamedTuple):
    items: list[Json]
    text: bytes
    is_flat: bool

    @classmethod
    def of(cls, items: list[Json]) -> Self:
        is_flat = all(
            type(item) is dict and _CONTAINERS.isdisjoint(map(type, item.values()))
            for item in items
        )
        return cls(items, dumps(items), is_flat)


class _Hashed(NamedTuple):
    before: bytes
    items: int
    state: Any


@frozen(eq=False, repr=False)
class Head:
    """The first items of the list that `keys` lead to: plain JSON, which nobody else has."""

    keys: Keys
    items: list[Json] = field(factory=list)
    size_bytes: int = 0
    """At least that of its JSON."""
    _segments: tuple[_Segment, ...] = ()
    _hashed: dict[Spelling, _Hashed] = field(factory=dict)

    def cut(self, value: Any) -> Any | None:
        """`value` without these items, or `None` unless it still has them just as they were."""
        if (items := _list_at(value, self.keys)) is None:
            return None
        end = 0
        try:
            for own, text, _ in self._segments:
                theirs = items[end : (end := end + len(own))]
                # `==` comes first since it stops at a difference, and so bounds the rest. The text
                # also tells 1 from True, and one order of keys from another.
                if own != theirs or dumps(theirs) != text or not _has_only_json_types(theirs):
                    return None
        except Exception:  # From an object that is no plain JSON.
            return None
        return _replaced(value, self.keys, items[end:])

    def whole(self, cut: Json) -> Json:
        """The tree with these items put back, to be read and not kept."""
        return _replaced(cut, self.keys, self.items + self._rest(cut))

    def restore(self, cut: Any) -> None:
        """Put a fresh copy of these items back into a value."""
        copy: list[Json] = []
        for items, text, is_flat in self._segments:
            copy += map(dict.copy, items) if is_flat else loads(text)
        self._rest(cut)[:0] = copy

    def hexdigest(self, cut: Json, spell: Spelling) -> str:
        """The SHA-256 of `spell(self.whole(cut))`, going on from where an earlier one left off."""
        before, after = _around(cut, self.keys, spell)
        known = self._hashed.get(spell)
        if known is None or known.before != before:
            known = _Hashed(before, 0, sha256(before + b"["))
        state = known.state.copy()
        state.update(_following(known.items, self.items[known.items :], spell))
        self._hashed[spell] = _Hashed(before, len(self.items), state.copy())
        state.update(_following(len(self.items), self._rest(cut), spell) + b"]" + after)
        return str(state.hexdigest())

    def extended(self, more: list[Json]) -> Self:
        full, last = self._segments, more
        if full and len(full[-1].text) < _SEGMENT_BYTES:
            full, last = full[:-1], full[-1].items + more
        segments = (*full, _Segment.of(last))
        size_bytes = sum(len(segment.text) for segment in segments)
        return type(self)(self.keys, self.items + more, size_bytes, segments, dict(self._hashed))

    def _rest(self, cut: Any) -> list[Any]:
        for key in self.keys:
            cut = cut[key]
        return cut  # type: ignore[no-any-return]


def next_head(head: Head | None, cut: Json, cut_bytes: int) -> Head | None:
    """The head to try on the next value, after this one, which `head` has cut if there is one.

    It takes over the items of `cut`, which must be a fresh tree.
    """
    if head is None or cut_bytes > head.size_bytes:
        whole = head.whole(cut) if head else cut
        if (keys := _longest_list(whole)) is None:
            return None
        if head is None or keys != head.keys:
            head, cut = Head(keys), whole
    more = head._rest(cut)[:-_LAST_ITEMS]
    if more and is_plain(more, inf):
        return head.extended(more)
    return head if head.items else None


class Folds(Generic[S]):
    """What a function made of the heads of the last few lists, so that it reads only the rest."""

    def __init__(self) -> None:
        self._kept: list[tuple[S, Head, S]] = []

    def fold(self, start: S, items: list[Json], after: Callable[[S, list[Json]], S]) -> S:
        """`after(start, items)`, if it changes neither, and gives the same in stages as at once."""
        earlier, head, state = None, None, start
        for kept in self._kept:
            if kept[0] == start and (cut := kept[1].cut(items)) is not None:
                earlier, (_, head, state), items = kept, kept, cut
                break
        if longer := next_head(head, items, 0):
            taken = len(longer.items) - len(head.items if head else ())
            state, items = after(state, items[:taken]), items[taken:]
            others = (kept for kept in self._kept if kept is not earlier)
            self._kept = newest([(start, longer, state), *others], itemgetter(1))
        return after(state, items)


def newest(kept: list[S], head_of: Callable[[S], Head]) -> list[S]:
    """As many from the start as may be kept."""
    totals = accumulate(head_of(each).size_bytes for each in kept[:_MOST_KEPT])
    return kept[: sum(total <= MOST_KEPT_BYTES for total in totals)]


def has_list(tree: Json, head: Head) -> bool:
    """False if encoding has put a tag on the way to the head's list."""
    return _list_at(tree, head.keys) is not None


def _list_at(value: Any, keys: Keys) -> list[Any] | None:
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value if type(value) is list else None


def _replaced(value: Any, keys: Keys, part: object) -> Any:
    return {**value, keys[0]: _replaced(value[keys[0]], keys[1:], part)} if keys else part


def _around(tree: Json, keys: Keys, spell: Spelling) -> list[bytes]:
    """The text before the list, and the text after it."""
    mark = "~"
    while len(parts := spell(_replaced(tree, keys, mark)).split(f'"{mark}"'.encode())) > 2:
        mark += mark
    return parts


def _following(count: int, items: list[Json], spell: Spelling) -> bytes:
    """The text of items that come after `count` others."""
    return (b"," if count else b"") + spell(items)[1:-1] if items else b""


def _longest_list(tree: Json) -> Keys | None:
    found = list(_lists(tree, ()))
    if len(found) > 1:
        return max(found, key=lambda keys: len(dumps(_list_at(tree, keys))))
    return found[0] if found else None


def _lists(tree: Json, keys: Keys) -> Iterator[Keys]:
    if type(tree) is list and len(tree) > _LAST_ITEMS:
        yield keys
    elif type(tree) is dict and len(keys) < _DEEPEST_LIST:
        for key, part in tree.items():
            if type(part) in _CONTAINERS and not key.startswith("$"):
                yield from _lists(part, (*keys, key))
