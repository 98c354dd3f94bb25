"""The mask that replaces a secret: writing it, and finding it again."""

import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

LABEL = "[A-Za-z0-9_.-]{1,64}"

MASK = re.compile(rf"\[redacted:({LABEL})(?:#\d+)?\]")
"""The number tells apart keys, or members of a set, that would be equal once masked."""

_MASK_IN_BYTES = re.compile(rf"redacted(?:(?<=\[redacted):{LABEL}(?:#\d+)?\]|%3[Aa])".encode())
_STORED_BYTES = re.compile(rb'\$byte(?:s|array)\\*":\s*\\*"([A-Za-z0-9+/=]+)')
_DOLLAR = ord("$")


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
    if _DOLLAR not in data:
        return []
    found = []
    for text in _STORED_BYTES.findall(data):
        with suppress(ValueError):  # Text that only looks like the tag.
            found.append(b64decode(text))
    return found


def holds_mask(data: bytes) -> bool:
    """Whether a payload's JSON has a mask in it: as text, URL-encoded, or inside bytes."""
    search = _MASK_IN_BYTES.search
    return bool(search(data)) or any(map(search, stored_bytes(data)))
