"""Payloads: the content-addressed bytes that events refer to, and reading them as an operator."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, Self, TypeAlias

from attrs import field, frozen

from affidavit.contracts.names import REF_PATTERN
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.values.placeholders import withheld_bytes
from affidavit.contracts.vocabulary import Visibility

Ref: TypeAlias = str
"""`sha256:` and the hex digest of a payload's bytes."""

# A search is fastest for a pattern that starts with fixed text, so this looks back from its end.
_REF_IN_BODY = re.compile(f'"({REF_PATTERN})"(?<=[:,[].{{73}})')


def ref_of(data: bytes) -> Ref:
    return "sha256:" + sha256(data).hexdigest()


def shared_length(one: bytes, other: bytes) -> int:
    """How many bytes at their start are the same."""
    low, high, view = 0, min(len(one), len(other)), memoryview(other)
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(view[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def refs_in(body: str) -> list[Ref]:
    """The payloads that a stored event refers to."""
    return _REF_IN_BODY.findall(body)


@frozen
class Payload:
    ref: Ref
    data: bytes = field(repr=False)
    redactions: tuple[str, ...] = field(default=(), eq=False)
    """The rules that masked something in it."""

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(ref_of(data), data)


def storable(text: str) -> str:
    """`text` with any lone surrogate spelled out, since JSON bytes can't hold one."""
    return text.encode(errors="backslashreplace").decode()


def shown(payloads: Mapping[Ref, bytes], ref: Ref, visibility: str) -> bytes:
    """A payload as an operator may see it. Every reader's values come through here."""
    if visibility == Visibility.OPERATOR:
        return payloads[ref]
    return withheld_bytes("flow" if visibility == Visibility.FLOW else "secret")


def withheld_for(fields: object) -> str | None:
    """Why a stored object isn't there, if a placeholder stands for it."""
    return fields.get("$withheld") if isinstance(fields, dict) and len(fields) == 1 else None


def read_object(data: bytes) -> dict[str, Any]:
    """A payload that we wrote as a JSON object. Anything else means that the record was forged."""
    if not isinstance(fields := loads(data), dict):
        raise Refusal("record.tampered", "The record can't be trusted: a payload is misshapen.")
    return fields


def read_detail(
    payloads: Mapping[Ref, bytes], ref: Ref | None, visibility: str, key: str = "message"
) -> str | None:
    if ref is None:
        return None
    fields = read_object(shown(payloads, ref, visibility))
    if reason := withheld_for(fields):
        return f"(withheld: {reason})" if key == "message" else None
    text: str | None = fields.get(key)
    return text
