"""Paths with wildcards, such as `summary.items[*].text`, and the places that they cover."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeAlias

from attrs import frozen

from affidavit.contracts.refusals import Refusal

_PART = re.compile(
    r"""\.(?P<name>[^.\[\]]+) | \[(?P<index>[0-9]{1,18}|\*)\]
    | \[(?P<quote>['"])(?P<key>.*?)(?P=quote)\]""",
    re.VERBOSE,
)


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
        return type(part) is type(key) and part == key
    if part == _ANY_PART:
        return True
    return isinstance(key, str) and fnmatchcase(key, part.text.replace("?", "[?]"))
