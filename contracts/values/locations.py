"""Where in a value something is, written like `$.items[2].when`."""

from collections.abc import Sequence
from typing import Self

_MAX_KEY_LENGTH = 60
_MAX_SEGMENTS = 24

MEMBER = "[<member>]"
KEY = "[<key>]"


def segment(key: object) -> str:
    """The step to a field, an index or a key. Other keys are values, so only their type shows."""
    if type(key) is str:
        if len(key) > _MAX_KEY_LENGTH:
            # Its start could be most of a secret, which redaction would no longer know.
            return f"[<key of {len(key)} characters>]"
        return f".{key}" if key.isidentifier() else f"[{key!r}]"
    if type(key) is int and key.bit_length() <= 64:
        return f"[{key}]"
    return f"[<{type(key).__name__} key>]"


def joined(root: str, segments: Sequence[str]) -> str:
    if len(segments) > _MAX_SEGMENTS:
        half = _MAX_SEGMENTS // 2
        segments = [*segments[:half], "...", *segments[-half:]]
    return root + "".join(segments)


class Fault(Exception):
    """Something wrong inside a value. It gathers its path as it rises, so success pays nothing."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self._trail: list[str] = []

    def under(self, step: str) -> Self:
        self._trail.append(step)
        return self

    def path(self, root: str = "$") -> str:
        return joined(root, self._trail[::-1])


class Unfit(Fault):
    """The stored tree is sound, but the program no longer has what it takes to rebuild it."""
