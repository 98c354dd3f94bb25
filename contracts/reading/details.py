"""The text that explains a failure, a finding or a denial, and who may see a payload."""

from collections.abc import Mapping

from affidavit.contracts.payloads import Ref
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.placeholders import withheld_bytes
from affidavit.contracts.vocabulary import Visibility


def storable(text: str) -> str:
    """`text` with any lone surrogate spelled out, since JSON bytes can't hold one."""
    return text.encode(errors="backslashreplace").decode()


def detail_of(message: str) -> bytes:
    return dumps({"message": storable(message)})


def shown(payloads: Mapping[Ref, bytes], ref: Ref, visibility: str) -> bytes:
    """A payload as an operator may see it. Every reader's values come through here."""
    if visibility == Visibility.OPERATOR:
        return payloads[ref]
    return withheld_bytes("flow" if visibility == Visibility.FLOW else "secret")


def withheld_for(fields: object) -> str | None:
    """Why a stored object isn't there, if a placeholder stands for it."""
    return fields.get("$withheld") if isinstance(fields, dict) and len(fields) == 1 else None


def read_detail(
    payloads: Mapping[Ref, bytes], ref: Ref | None, visibility: str, key: str = "message"
) -> str | None:
    if ref is None:
        return None
    fields = loads(shown(payloads, ref, visibility))
    if reason := withheld_for(fields):
        return f"(withheld: {reason})" if key == "message" else None
    text: str | None = fields.get(key)
    return text
