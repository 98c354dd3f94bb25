"""What the default redaction rules and a user's are made of, and the mask that hides a secret."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal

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
class DefaultRule:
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
    """Related default rules, with what it takes to find them quickly, and in a stream."""

    rules: tuple[DefaultRule, ...]
    clues: tuple[bytes, ...]
    """Each match holds one of these, however often it was escaped. A clue starts with a rare
    byte: `in` rules that out at memory speed, and `re` skips ahead to it."""
    unfinished: tuple[tuple[str, str], ...]
    """Pairs of a literal and a pattern that holds it. The pattern matches the end of a stream's
    text if more text could complete a secret there."""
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


_LONGEST_EXAMPLE = 80

_NOUN = "password|passwd|pass|pwd|secret|key|token|changeme"
_ADJECTIVE = "your|my|the|some|example|sample|dummy|fake|insert|db|api|access|auth|bearer|secret"
_EXAMPLE = re.compile(
    rf"(?i:(?:(?:{_ADJECTIVE})[-_]?){{0,4}}(?:{_NOUN})(?:[-_]?here)?|x{{3,}}|redacted)"
    r"|[*.…]+|<[^>]*>?|\$[A-Z_][A-Z0-9_]*|\$\{[^}]*\}?|\{\{?[A-Za-z_. ]*\}{0,2}|%s|%\(\w+\)s"
)


def is_example(text: str) -> bool:
    """As in `YOUR_API_KEY`, `password`, `<token>`, `${KEY}` or `xxxx`."""
    if len(text) > _LONGEST_EXAMPLE:
        return False
    return bool(_EXAMPLE.fullmatch(text) or _EXAMPLE.fullmatch(text.rstrip("`.,;)")))


class Clue:
    """A quick test of whether bytes may hold a secret: one byte, and a pattern that follows it."""

    def __init__(self, first: bytes, rest: bytes) -> None:
        self.first = first[0]
        self.search = re.compile(b"%s(?:%s)" % (re.escape(first), rest)).search

    def is_in(self, data: bytes) -> bool:
        return self.first in data and self.search(data) is not None


def holds(data: bytes, literal: bytes) -> bool:
    """A search for one byte is many times quicker, so a literal should start with a rare one."""
    return literal[0] in data and data.find(literal) >= 0


LABEL = "[A-Za-z0-9_.-]{1,64}"

MASK = re.compile(rf"\[redacted:({LABEL})(?:#\d+)?\]")
"""The number tells apart keys, or members of a set, that would be equal once masked."""

_MASK_IN_BYTES = Clue(b"r", rf"edacted(?:(?<=\[redacted):{LABEL}(?:#\d+)?\]|%3[Aa])".encode())
_STORED_BYTES = re.compile(rb'\$byte(?:s|array)\\*":\s*\\*"([A-Za-z0-9+/=]*)')


def masked(text: str, spans: Iterable[Span], number: int = 1) -> str:
    """`spans` are in order, and don't overlap."""
    suffix = f"#{number}" if number > 1 else ""
    parts, position = [], 0
    for start, end, name in spans:
        parts += [text[position:start], f"[redacted:{name}{suffix}]"]
        position = end
    return "".join(parts) + text[position:]


def stored_bytes(data: bytes) -> list[bytes]:
    """The `bytes` values in a payload's JSON, which base64 hides from a search."""
    if not holds(data, b"$byte"):
        return []
    found = []
    for encoded in _STORED_BYTES.findall(data):
        with suppress(ValueError):  # Text that only looks like the tag.
            found.append(b64decode(encoded))
    return found


def holds_mask(data: bytes) -> bool:
    """Whether a payload's JSON has a mask in it: as text, URL-encoded, or inside bytes."""
    return _MASK_IN_BYTES.is_in(data) or any(map(_MASK_IN_BYTES.is_in, stored_bytes(data)))


@frozen
class RedactionRule:
    """Masks each match of `pattern`, or only its group named `secret` if it has one."""

    name: str
    pattern: str | re.Pattern[str]
    _regex: re.Pattern[str] = field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(LABEL, self.name):
            raise Refusal(
                "option.invalid",
                f"{self.name!r:.80} can't name a redaction rule. Use 1 to 64 ASCII letters, "
                "digits, '_', '.' or '-'.",
            )
        object.__setattr__(self, "_regex", _compiled(self.name, self.pattern))

    def spans(self, text: str) -> Iterator[Span]:
        group = self._regex.groupindex.get("secret", 0)
        for match in self._regex.finditer(text):
            # The group may belong to another branch of the pattern than the one that matched.
            start, end = match.span(group if match.start(group) >= 0 else 0)
            if start < end:
                yield Span(start, end, self.name)


def _compiled(name: str, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """A pattern may spell out a secret, so no message quotes it."""
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        fault = f"is of type {type(pattern).__name__}. Give a regular expression as text"
    else:
        try:
            regex = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            fault = f"is not a regular expression: {error}. Use re.escape for literal text"
        else:
            if not regex.fullmatch(""):
                return regex
            fault = "matches empty text. Make it require at least one character"
    raise Refusal("option.invalid", f"The pattern of the redaction rule {name!r} {fault}.")
