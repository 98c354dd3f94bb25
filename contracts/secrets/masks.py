"""The mask that replaces a secret: writing it, and finding it again."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from affidavit.contracts.secrets.clues import Clue, holds
from affidavit.contracts.values.bulk import SLICE, from_base64

LABEL = "[A-Za-z0-9_.-]{1,64}"

MASK = re.compile(rf"\[redacted:({LABEL})(?:#\d+)?\]")
"""The number tells apart keys, or members of a set, that would be equal once masked."""

_MASK_IN_BYTES = Clue(b"r", rf"edacted(?:(?<=\[redacted):{LABEL}(?:#\d+)?\]|%3[Aa])".encode())
_STORED_BYTES = re.compile(rb'\$byte(?:s|array)\\*":\s*\\*"')
_BASE64 = re.compile(rb"[A-Za-z0-9+/=]+")


class Span(NamedTuple):
    """A stretch of text to mask, and the name that its mask carries."""

    start: int
    end: int
    name: str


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
    found, at = [], 0
    while tag := _STORED_BYTES.search(data, at):
        pieces, at = [], tag.end()
        while piece := _BASE64.match(data, at, at + SLICE):
            pieces.append(piece[0])
            at = piece.end()
        with suppress(ValueError):  # Text that only looks like the tag.
            found.append(from_base64(b"".join(pieces)))
    return found


def holds_mask(data: bytes) -> bool:
    """Whether a payload's JSON has a mask in it: as text, URL-encoded, or inside bytes."""
    return _MASK_IN_BYTES.is_in(data) or any(map(_MASK_IN_BYTES.is_in, stored_bytes(data)))
