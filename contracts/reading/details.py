"""The payloads that explain a failure, a finding or a denial. They may quote users' values."""

from collections.abc import Mapping

from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.values.jsontext import dumps, loads


def storable(text: str) -> str:
    """`text` with any lone surrogate spelled out, since JSON bytes can't hold one."""
    return text.encode(errors="backslashreplace").decode()


def detail_of(message: str) -> Payload:
    return Payload.of(dumps({"message": storable(message)}))


def read_detail(payloads: Mapping[Ref, bytes], ref: Ref | None, key: str = "message") -> str | None:
    if ref is None or ref not in payloads:
        return None
    text: str | None = loads(payloads[ref]).get(key)
    return text
