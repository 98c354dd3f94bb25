"""The text that explains a failure, a finding or a denial, and who may see a payload."""

from collections.abc import Mapping
from typing import Any

from affidavit.contracts.payloads import Ref
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.placeholders import withheld_bytes
from affidavit.contracts.vocabulary import Visibility


def storable(text: str) -> str:
    """`text` with any lone surrogate spelled out, since JSON bytes can't hold one."""
    return text.encode(errors="backslashreplace").decode()


class Detail(bytes):
    """The JSON of a message or an error, whole. The vault cuts it, once it has redacted it."""


def detail_of(message: str) -> Detail:
    return Detail(dumps({"message": storable(message)}))


def shown(payloads: Mapping[Ref, bytes], ref: Ref, visibility: str) -> bytes:
    """A payload as an operator may see it. Every reader's values come through here."""
    if visibility == Visibility.OPERATOR:
        return payloads[ref]
    return withheld_bytes("flow" if visibility == Visibility.FLOW else "secret")


def withheld_for(fields: object) -> str | None:
    """Why a stored object isn't there, if a placeholder stands for it."""
    return fields.get("$withheld") if isinstance(fields, dict) and len(fields) == 1 else None


def read_object(data: bytes) -> dict[str, Any]:
    """Only a record that was rewritten whole, hashes and all, has anything else in such a place."""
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
