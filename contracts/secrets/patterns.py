"""What a default rule is made of: a clue to search for, a pattern, and what is only an example."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from attrs import frozen

TOKEN = "[A-Za-z0-9_-]"
ALNUM = "[A-Za-z0-9]"


class Span(NamedTuple):
    """A stretch of text to mask, and the name that its mask carries."""

    start: int
    end: int
    name: str


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    """On first use, since most processes never meet a clue."""
    return re.compile(pattern)


@frozen
class Shape:
    """Masks each match that passes `test`, or only its group named `secret` if it has one."""

    name: str
    pattern: str
    test: Callable[[re.Match[str]], object] = bool

    def spans(self, text: str) -> Iterator[Span]:
        regex = compiled(self.pattern)
        group = regex.groupindex.get("secret", 0)
        for match in regex.finditer(text):
            if self.test(match):
                yield Span(*match.span(group), self.name)


@frozen(kw_only=True)
class Family:
    """Some shapes, with what it takes to find them quickly, and in a stream."""

    shapes: tuple[Shape, ...]
    clues: tuple[bytes, ...]
    """Each match holds one of these, however often it was escaped. A clue starts with a rare
    byte: `in` rules that out at memory speed, and `re` skips ahead to it."""
    unfinished: tuple[tuple[str, str], ...]
    """Patterns for an end of text that more could make a match, each after a literal in it."""
    prefixes: tuple[str, ...] = ()
    """Those that are masked with the rest, so that a stream must hold back their beginnings."""
    word_prefixes: tuple[str, ...] = ()
    """The same, for those that count only where they start a word."""


def word(prefix: str, width: int, letters: str = ALNUM) -> str:
    """`prefix` where it starts a word. An escape or a colour code before it is no part of one.

    The prefix comes first, and the look back second, since `re` skips ahead only to a literal.
    """
    before = (r"\\[nrtbf]", r"\\x..", r"\\u....", "%..", "%25..", r"\[\dm", r"[\[;]\d\dm", r"\[m")
    escapes = "".join(f"|(?<={escape}.{{{width}}})" for escape in before)
    return f"{prefix}(?:(?<!{letters}.{{{width}}}){escapes})"


_LONGEST = 80

_NOUN = "password|passwd|pass|pwd|secret|key|token|changeme"
_ADJECTIVE = "your|my|the|some|example|sample|dummy|fake|insert|db|api|access|auth|bearer|secret"
_EXAMPLE = re.compile(
    rf"(?i:(?:(?:{_ADJECTIVE})[-_]?){{0,4}}(?:{_NOUN})(?:[-_]?here)?|x{{3,}}|redacted)"
    r"|[*.…]+|<[^>]*>?|\$[A-Z_][A-Z0-9_]*|\$\{[^}]*\}?|\{\{?[A-Za-z_. ]*\}{0,2}|%s|%\(\w+\)s"
)


def is_example(text: str) -> bool:
    """As in `YOUR_API_KEY`, `password`, `<token>`, `${KEY}` or `xxxx`."""
    if len(text) > _LONGEST:
        return False
    return bool(_EXAMPLE.fullmatch(text) or _EXAMPLE.fullmatch(text.rstrip("`.,;)")))


class Clue:
    """A quick test of whether bytes may hold a secret: one byte, and a pattern that follows it."""

    def __init__(self, first: bytes, rest: bytes) -> None:
        self._first = first[0]
        self._regex = re.compile(b"%s(?:%s)" % (re.escape(first), rest))

    def is_in(self, data: bytes) -> bool:
        return self._first in data and self._regex.search(data) is not None


def holds(data: bytes, literal: bytes) -> bool:
    return data.find(literal) >= 0  # `in` first tries its operand as an int, which is slow.
