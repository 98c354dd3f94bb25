"""A secret whose value is known, and the ways in which programs spell it."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Self
from urllib.parse import quote, quote_plus

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.masks import Span

MIN_LENGTH = 8
"""A shorter value would turn up in ordinary text, and its masks would give it away."""

_MAX_NESTING = 6


@frozen
class Registered:
    label: str
    spellings: tuple[str, ...] = field(repr=False)
    clue: bytes = field(repr=False)
    """A part that every spelling has, and that JSON leaves as it is."""

    @classmethod
    def of(cls, name: str, value: str) -> Self:
        _check(name, value)
        value = value.strip()  # A value read from a file ends in a newline, and is used without.
        label = re.sub("[^A-Za-z0-9_.-]", "_", name)[:64]
        clue = max(re.findall("[A-Za-z0-9]+", value), key=len, default="")
        return cls("secret" if value in label else label, _spellings(value), clue.encode())

    def spans(self, text: str) -> Iterator[Span]:
        for spelling in self.spellings:
            end = 0
            while (start := text.find(spelling, end)) >= 0:
                end = start + len(spelling)
                yield Span(start, end, self.label)


def _check(name: object, value: object) -> None:
    if not isinstance(name, str) or not name:
        fault = f"A secret's name is empty, or is not text ({type(name).__name__}). Name it"
    elif not isinstance(value, str):
        fault = f"The secret {name!r} is of type {type(value).__name__}. Give its value as a str"
    elif not value.strip():
        fault = f"The secret {name!r} is empty. Give it a value"
    elif len(value.strip()) < MIN_LENGTH:
        fault = (
            f"The secret {name!r} has fewer than {MIN_LENGTH} characters, so masking it would "
            "damage ordinary text. Use a longer one, or have the tool read it by itself"
        )
    else:
        return
    raise Refusal("option.invalid", f"{fault}.")


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


_ESCAPES: tuple[Callable[[str], str], ...] = (
    _json,
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", r"\/"),  # PHP's JSON.
    lambda text: re.sub("[<>&]", lambda m: rf"\u{ord(m[0]):04x}", _json(text)),  # Go's.
    lambda text: repr(text)[1:-1],
    lambda text: repr(text + '"')[1:-2],  # Beside a double quote, `repr` escapes single ones.
    lambda text: repr(_utf8(text))[2:-1],
    lambda text: quote(_utf8(text)),
    lambda text: quote(_utf8(text), safe=""),
    lambda text: quote(_utf8(text), safe="!*'()"),  # JavaScript's encodeURIComponent.
    lambda text: quote_plus(_utf8(text)),
    lambda text: re.sub("%..", lambda m: m[0].lower(), quote(_utf8(text), safe="")),
)


def _spellings(value: str) -> tuple[str, ...]:
    """Any two escapes, then JSON in JSON. Most keys have one spelling, since none alters them."""
    found = {value}
    for _ in range(2):
        found |= {escape(text) for text in found for escape in _ESCAPES}
    for _ in range(_MAX_NESTING - 2):
        found |= set(map(_json, found))
    found.add(_utf8(value).decode("latin-1"))  # As a stream of bytes is read.
    return tuple(sorted(found))
