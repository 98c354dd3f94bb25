"""Shortening a chat so that a provider still takes it.

Only its first and last messages are read, so a long chat costs no more than a short one.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any

from affidavit.contracts.artifacts.context.excerpts import (
    Gap,
    Part,
    Scale,
    like,
    longest,
    opened,
    opening,
    plain,
)
from affidavit.contracts.chats import (
    SYSTEM_ROLES,
    answered_ids,
    awaited_ids,
    field_of,
    is_provider_message,
    type_of,
)

CUT_MARK = " [cut]"
_TEXT_FIELDS = ("content", "text", "output")
_LOOKBACK = 200
"""How many messages before the kept ones are searched for the request that they answer."""


def is_transcript(items: Sequence[Any]) -> bool:
    return bool(items) and is_provider_message(items[0]) and is_provider_message(items[-1])


def shorten(messages: Sequence[Any], room: int, scale: Scale) -> Part | None:
    """The system messages, the newest turns and the request that they answer, as room allows."""
    head = range(sum(1 for _ in takewhile(_is_system, islice(messages, room))))
    turns = _turns(messages, max(len(head), len(messages) - room))

    def weigh(places: Sequence[int]) -> int:
        return scale.weigh([messages[place] for place in places], room)

    left = room - weigh(head)
    kept: list[tuple[range, int]] = []
    for turn in turns:
        if (size := weigh(turn)) > left:
            if not kept:
                request = _request(messages, len(head), turn.start)
                choices = [[*head, *request, *turn], [*head, *turn], [*head]]
                return next(filter(None, (_cut(messages, c, room, scale) for c in choices)), None)
            break
        kept.append((turn, size))
        left -= size
    if not kept:
        return _cut(messages, head, room, scale)
    for count in range(len(kept), 0, -1):
        oldest, size = kept[count - 1]
        request = _request(messages, len(head), oldest.start)
        if not request or weigh(request) <= left:
            places = [*head, *request, *range(oldest.start, len(messages))]
            return _part(messages, places, [messages[place] for place in places], room, scale)
        left += size
    places = [*head, *range(kept[-1][0].start, len(messages))]
    return _part(messages, places, [messages[place] for place in places], room, scale)


def _turns(messages: Sequence[Any], first: int) -> Iterator[range]:
    """The runs of messages that must stay together, newest first.

    Walking backwards pairs each result with the nearest call before it, so ids can be reused.
    """
    end = len(messages)
    awaited: set[str | None] = set()
    for place in range(end - 1, first - 1, -1):
        message = messages[place]
        if calls := awaited_ids(message):
            awaited = set() if None in calls else awaited - calls - {None}
        awaited |= answered_ids(message)
        if not awaited and not (place and _needs_next_message(messages[place - 1])):
            yield range(place, end)
            end = place


def _request(messages: Sequence[Any], first: int, start: int) -> list[int]:
    """The user's message to put before `start`: the nearest, or else the one that opened."""
    if _is_request(messages[start]):
        return []
    near = range(start - 1, max(first, start - _LOOKBACK) - 1, -1)
    found = (p for p in (*near, first) if p < start and _is_request(messages[p]))
    return list(islice(found, 1))


def _cut(messages: Sequence[Any], places: Sequence[int], room: int, scale: Scale) -> Part | None:
    """These messages, with the longest of their texts cut to one length that lets them fit."""
    whole = False  # Once nothing is cut, the search has no longer length to try.

    def cut_to(length: int, gaps: list[Gap]) -> list[Any]:
        return [_with_texts(messages[place], length, f"[{place}]", gaps) for place in places]

    def fits(length: int) -> bool:
        nonlocal whole
        gaps: list[Gap] = []
        if whole or scale.weigh(cut_to(length, gaps), room) > room:
            return False
        whole = not gaps
        return True

    if not places or not (length := longest(2**62, fits)):
        return None
    gaps: list[Gap] = []
    return _part(messages, places, cut_to(length, gaps), room, scale, gaps)


def _with_texts(value: Any, length: int, path: str, gaps: list[Gap]) -> Any:
    """Only prose is cut. Ids, arguments, images and signed thinking are useless in part."""
    value = opened(value)
    if isinstance(value, str) and len(value) > length + len(CUT_MARK):
        text = opening(value, length)
        gaps.append(Gap(len(value) - len(text), len(value), "characters", path))
        return text + CUT_MARK
    if isinstance(value, list | tuple):
        return [_with_texts(item, length, f"{path}[{i}]", gaps) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {
            key: _with_texts(item, length, f"{path}.{key}", gaps) if key in _TEXT_FIELDS else item
            for key, item in value.items()
        }
    return value


def _part(
    messages: Sequence[Any],
    places: Sequence[int],
    kept: list[Any],
    room: int,
    scale: Scale,
    gaps: Sequence[Gap] = (),
) -> Part:
    dropped = len(messages) - len(places)
    whole = [Gap(dropped, len(messages), "messages")] if dropped else []
    return Part(like(messages, plain(kept)), scale.weigh(kept, room), (*whole, *gaps))


def _is_system(message: Any) -> bool:
    return field_of(message, "role") in SYSTEM_ROLES


def _is_request(message: Any) -> bool:
    return bool(field_of(message, "role") == "user" and not answered_ids(message))


def _needs_next_message(message: Any) -> bool:
    return bool(awaited_ids(message)) or type_of(message) == "reasoning"
