"""Gathering gaps, so that a thousand of one kind make one warning."""

from collections.abc import Iterator

_MOST_NAMED = 3
_LONGEST_NAME = 48


class Gaps:
    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}

    def add(self, kind: str, place: str) -> None:
        """`place` is a position or a name, and never a user's value."""
        self._places.setdefault(kind, {})[place] = None

    def __iter__(self) -> Iterator[str]:
        for kind, places in self._places.items():
            # A name is left out whole, since part of a secret would get past the redactor.
            named = [place for place in places if len(place) <= _LONGEST_NAME][:_MOST_NAMED]
            rest = len(places) - len(named)
            more = f" and {rest:,} more" if rest else ""
            yield f"{kind}: {', '.join(named)}{more}." if named else f"{kind}: {rest:,} in all."
