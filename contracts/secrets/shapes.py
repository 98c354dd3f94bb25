"""What a default rule is made of."""

import re
from collections.abc import Callable, Iterator
from functools import cache

from attrs import frozen

from affidavit.contracts.secrets.masks import Span

TOKEN = "[A-Za-z0-9_-]"
ALNUM = "[A-Za-z0-9]"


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
