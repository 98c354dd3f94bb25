"""The value codec: what is stored comes back exactly, or is refused with its path."""

from typing import Any

from affidavit.contracts.limits import Limits
from affidavit.contracts.values.bulk import MAX_ITEMS
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.jsontext import dumps_any_size, loads
from affidavit.contracts.values.stored.class_index import AnyLoaded
from affidavit.contracts.values.stored.decoding import decode, decode_plain
from affidavit.contracts.values.stored.encoding import MAX_DEPTH, Forms, encode

__all__ = [
    "MAX_DEPTH",
    "MAX_ITEMS",
    "AnyLoaded",
    "Forms",
    "decode",
    "decode_plain",
    "encode",
    "read",
    "readable",
    "write",
]


def write(
    value: object, annotation: Any = Any, *, path: str = "$", limits: Limits | None = None
) -> bytes:
    """A user's value as the bytes of a payload, before redaction."""
    data = dumps_any_size(encode(value, annotation, path=path, limits=limits))
    if limits:
        limits.check_payload(path, len(data))
    return data


def read(data: bytes, annotation: Any = Any) -> Any:
    return decode(loads(data), annotation)
