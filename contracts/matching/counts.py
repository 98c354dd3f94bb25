"""Numbering the things that one path does more than once."""

from heapq import heappop, heappush


class Counts:
    """Those of one visit to a path. A map item that is run again counts from zero again."""

    __slots__ = ("_given_back", "_next")

    def __init__(self) -> None:
        self._next: dict[tuple[str, str], int] = {}
        self._given_back: dict[tuple[str, str], list[int]] = {}

    def take(self, name: str, digest: str = "") -> int:
        key = name, digest
        if given_back := self._given_back.get(key):
            return heappop(given_back)
        number = self._next.get(key, 0)
        self._next[key] = number + 1
        return number

    def peek(self, name: str, digest: str) -> int:
        """What `take` would give."""
        key = name, digest
        return (self._given_back.get(key) or [self._next.get(key, 0)])[0]

    def give_back(self, name: str, digest: str, number: int) -> None:
        """What is asked for again after a cancellation is the same work, under the same number."""
        heappush(self._given_back.setdefault((name, digest), []), number)
