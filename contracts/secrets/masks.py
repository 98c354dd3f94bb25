"""A redaction rule that a user adds, and the mask that replaces a secret."""

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.patterns import Clue, Span, holds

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
