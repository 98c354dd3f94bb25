"""Places in a value, written like `$.items[2].when`, and paths with wildcards that cover many."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Self, TypeAlias

from attrs import frozen

from affidavit.contracts.refusals import Refusal

_MAX_KEY_LENGTH = 60
_MAX_SEGMENTS = 24

Trail: TypeAlias = tuple[object, ...]
"""The keys and indexes that lead to a place in a value, as an envelope's paths name them."""

MEMBER = "[<member>]"
KEY = "[<key>]"


_PART = re.compile(
    r"""\.(?P<name>[^.\[\]]+) | \[(?P<index>[0-9]{1,18}|\*)\]
    | \[(?P<quote>['"])(?P<key>.*?)(?P=quote)\]""",
    re.VERBOSE,
)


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


@frozen
class _Name:
    """A key as it is written after a dot, where `*` stands for any characters."""

    text: str


_ANY_PART, _ANY_DEPTH = _Name("*"), _Name("**")

Pattern: TypeAlias = tuple[_Name | str | int, ...]


@lru_cache(maxsize=1024)
def parsed(path: str) -> Pattern:
    text = path if path.startswith("[") else f".{path}"
    parts: list[_Name | str | int] = []
    position = 0
    while position < len(text):
        found = _PART.match(text, position)
        if found is None or path.startswith("$"):
            raise Refusal(
                "option.invalid",
                f"{path!r:.80} isn't a path. Start with a step's id, as in 'summary', "
                "'summary.items[*].text' or \"summary['a key']\".",
            )
        if found["key"] is not None:
            parts.append(found["key"])
        elif found["name"] or found["index"] == "*":
            parts.append(_Name(found["name"] or "*"))
        else:
            parts.append(int(found["index"]))
        position = found.end()
    return tuple(parts)


def covers(pattern: Pattern, place: Sequence[object]) -> bool:
    """Whether `place`, a trail of keys and indexes, is one that `pattern` names or lies in one."""
    if not pattern:
        return True
    part, rest = pattern[0], pattern[1:]
    if part == _ANY_DEPTH:
        return any(covers(rest, place[skipped:]) for skipped in range(len(place) + 1))
    if not place:
        return False
    if _matches(part, place[0]):
        return covers(rest, place[1:])
    # The path `tool:agent.request` has been read as two parts, though it names one tool.
    name = str(place[0]).split(".")
    is_dotted = name[0].startswith("tool:") and 1 < len(name) <= len(pattern)
    return (
        is_dotted and all(map(_matches, pattern, name)) and covers(pattern[len(name) :], place[1:])
    )


def _matches(part: _Name | str | int, key: object) -> bool:
    if not isinstance(part, _Name):
        # A report writes a key as Python does, with its backslashes and line breaks escaped.
        return type(part) is type(key) and part in (key, repr(key)[1:-1])
    if part == _ANY_PART:
        return True
    return isinstance(key, str) and fnmatchcase(key, part.text.replace("?", "[?]"))
