"""Searching a payload of any size for a clue, a slice at a time, and missing none."""

import re

from affidavit.contracts.values.bulk import SLICE

_OVERLAP = 256


class Clue:
    """A byte, then a pattern. A match holds that byte at most twice, or has at most 256 bytes."""

    def __init__(self, first: bytes, rest: bytes) -> None:
        self._first = first[0]
        self._regex = re.compile(b"%s(?:%s)" % (re.escape(first), rest))

    def is_in(self, data: bytes) -> bool:
        if len(data) <= SLICE:
            return self._first in data and self._regex.search(data) is not None
        return any(self._starts_within(data, at, at + SLICE) for at in range(0, len(data), SLICE))

    def _starts_within(self, data: bytes, start: int, end: int) -> bool:
        if (last := data.rfind(self._first, start, end)) < 0:
            return False
        if self._regex.search(data, start, end + _OVERLAP):
            return True
        # A long match that runs out of this slice begins at one of these.
        starts = last, data.rfind(self._first, start, last)
        return any(at >= 0 and self._regex.match(data, at) for at in starts)


def holds(data: bytes, literal: bytes) -> bool:
    if len(data) <= SLICE:
        return data.find(literal) >= 0  # `in` first tries its operand as an int, which is slow.
    reach = SLICE + len(literal)
    return any(data.find(literal, at, at + reach) >= 0 for at in range(0, len(data), SLICE))
