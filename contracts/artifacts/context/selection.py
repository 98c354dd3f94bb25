"""Choosing what to keep of values that share a limited room."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from affidavit.contracts.artifacts.context import transcripts
from affidavit.contracts.artifacts.context.excerpts import (
    Gap,
    Part,
    Scale,
    label,
    like,
    longest,
    opened,
    opening,
    plain,
    plain_key,
)
from affidavit.contracts.plans.step_kinds import as_passage, passages_in
from affidavit.contracts.values.locations import segment
from affidavit.contracts.values.placeholders import Withheld

_FIELD_SHARES, _ITEM_SHARES = 32, 4
"""Among how many long fields, or long items, a room is divided. More would leave only stubs."""
_SECOND_ROUND_DEPTH = 2
"""A second round doubles the work below it, so only the outer levels get one."""


@frozen
class Selector:
    scale: Scale
    depth: int = 0

    def share(self, values: Sequence[Any], room: int) -> list[Part | None]:
        """Equal shares, smallest value first, so that what one doesn't use goes to the rest."""
        sizes = [self._weigh(value, room) for value in values]
        order = sorted(range(len(values)), key=sizes.__getitem__)
        parts: list[Part | None] = [None] * len(values)
        for served, index in enumerate(order):
            share = room // (len(values) - served)
            if isinstance(values[index], Withheld):
                continue
            if sizes[index] <= share:
                parts[index] = Part(plain(values[index]), sizes[index])
            else:
                parts[index] = self._shorten(values[index], share)
            room -= _size(parts[index])
        if len(values) > 1 and self.depth < _SECOND_ROUND_DEPTH:
            # Passages and turns come whole, so a value may have been unable to use its share.
            for index in sorted(order, key=lambda index: _size(parts[index])):
                had = parts[index]
                if room > 0 and (had is None or had.gaps):
                    (more,) = self.share([values[index]], _size(had) + room)
                    if _size(more) > _size(had):
                        parts[index], room = more, room + _size(had) - _size(more)
        return parts

    def _weigh(self, value: Any, room: int) -> int:
        # A source that is a string is shown as it is, and one inside a value as JSON.
        return self.scale.weigh(value, room, quoted=self.depth > 0)

    def _shorten(self, value: Any, room: int) -> Part | None:
        if room <= 0 or as_passage(value):
            return None
        value, inner = opened(value), evolve(self, depth=self.depth + 1)
        if isinstance(value, str):
            return self._text(value, room)
        if isinstance(value, Mapping):
            return inner._fields(value, room)
        if not isinstance(value, list | tuple) or not value:
            return None
        if transcripts.is_transcript(value):
            return transcripts.shorten(value, room, self.scale)
        if as_passage(value[0]) and len(passages := passages_in(value)) == len(value):
            return self._best(value, [passage.score for passage in passages], room)
        return inner._items(value, room)

    def _text(self, text: str, room: int) -> Part | None:
        length = longest(len(text), lambda length: self._weigh(text[:length], room) <= room)
        if not (kept := opening(text, length)):
            return None
        gap = Gap(len(text) - len(kept), len(text), "characters")
        return Part(kept, self._weigh(kept, room), (gap,))

    def _best(self, passages: Sequence[Any], scores: list[float], room: int) -> Part | None:
        kept, left = [], room - self.scale.of_text("[")
        for index in sorted(range(len(passages)), key=lambda index: -scores[index]):
            if (size := self.scale.weigh(passages[index], left) + self.scale.of_text(",")) <= left:
                kept.append(plain(passages[index]))
                left -= size
        gaps = _gaps(len(kept), len(passages), "passages")
        return Part(like(passages, kept), room - left, gaps) if kept else None

    def _fields(self, fields: Mapping[Any, Any], room: int) -> Part | None:
        entries = ((key, label(key) + ",", item) for key, item in fields.items())
        kept, size, gaps = self._entries(entries, min(len(fields), _FIELD_SHARES), room)
        value = {plain_key(key): item for key, item in kept}
        return Part(value, size, _gaps(len(kept), len(fields), "fields") + gaps) if kept else None

    def _items(self, items: Sequence[Any], room: int) -> Part | None:
        entries = ((index, ",", item) for index, item in enumerate(items))
        kept, size, gaps = self._entries(entries, min(len(items), _ITEM_SHARES), room)
        value = like(items, [item for _, item in kept])
        return Part(value, size, _gaps(len(kept), len(items), "items") + gaps) if kept else None

    def _entries(
        self, entries: Iterable[tuple[Any, str, Any]], shares: int, room: int
    ) -> tuple[list[tuple[Any, Any]], int, tuple[Gap, ...]]:
        """Take entries from the front while each can have its size or a share, then divide."""
        size = self.scale.of_text("[")
        share, left = (room - size) // max(shares, 1), room - size
        taken = []
        for key, framing, item in entries:
            frame = self.scale.of_text(framing)
            left -= frame + min(self.scale.weigh(item, share), max(share - frame, frame))
            if left < 0:
                break
            taken.append((key, frame, item))
        frames = sum(frame for _, frame, _ in taken)
        parts = self.share([item for _, _, item in taken], room - size - frames)
        kept: list[tuple[Any, Any]] = []
        gaps: list[Gap] = []
        for (key, frame, _), part in zip(taken, parts, strict=True):
            if part is not None:
                kept.append((key, part.value))
                size += frame + part.size
                gaps += (gap.under(segment(key)) for gap in part.gaps)
        return kept, size, tuple(gaps)


def nothing_of(value: Any) -> Part:
    """An empty value of the same shape, with all of `value` as its gap."""
    value = None if isinstance(value, Withheld) or as_passage(value) else opened(value)
    if isinstance(value, str):
        return Part("", 0, _gaps(0, len(value), "characters"))
    if isinstance(value, Mapping):
        return Part({}, 0, _gaps(0, len(value), "fields"))
    if not isinstance(value, list | tuple):
        return Part(None, 0, _gaps(0, 1, "values"))
    unit = "passages" if value and as_passage(value[0]) else "items"
    unit = "messages" if transcripts.is_transcript(value) else unit
    return Part(like(value, []), 0, _gaps(0, len(value), unit))


def _gaps(kept: int, total: int, unit: str) -> tuple[Gap, ...]:
    return (Gap(total - kept, total, unit),) if kept < total else ()


def _size(part: Part | None) -> int:
    return 0 if part is None else part.size
