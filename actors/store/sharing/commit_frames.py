"""Commits and their acknowledgements on the socket. Nearly all frames are these, so they are bytes.

Both begin with `MARK` and the request's number. A commit goes on with its durability, whether it is
sent again, its entries as the journal has them, and its payloads.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from affidavit.actors.mail import store_messages as sm
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import Entry
from affidavit.storage.blobs import digest_of, ref_from
from affidavit.storage.entry_lines import entry_lines, parse_entries

MARK = b"\xff"
"""No JSON begins with it."""

_ACK = struct.Struct("<cQ")
_COMMIT = struct.Struct("<cQB?Q")  # mark, number, durability, again, length of the entries
_PAYLOAD = struct.Struct("<I32sQ")  # length of the tenant, digest, length of the data


class CommitFrame(NamedTuple):
    number: int
    durability: sm.Durability
    again: bool
    entries: Sequence[Entry]
    payloads: Sequence[tuple[str, Payload]]

    def encode(self) -> bytes:
        lines = entry_lines(self.entries)
        parts = [_COMMIT.pack(MARK, self.number, self.durability, self.again, len(lines)), lines]
        for tenant, payload in self.payloads:
            name, data = tenant.encode(), payload.data
            parts += _PAYLOAD.pack(len(name), digest_of(payload.ref), len(data)), name, data
        return b"".join(parts)


def decode_commit(data: bytes) -> CommitFrame | None:
    """`None` unless it is a commit that the store can hold."""
    try:
        _, number, durability, again, length = _COMMIT.unpack_from(data)
        offset = _COMMIT.size + length
        before, *lines = data[_COMMIT.size : offset].decode().split("\n")
        payloads = []
        while offset < len(data):
            name_bytes, digest, data_bytes = _PAYLOAD.unpack_from(data, offset)
            name = offset + _PAYLOAD.size
            content = name + name_bytes
            offset = content + data_bytes
            payload = Payload(ref_from(digest), data[content:offset])
            payloads.append((data[name:content].decode(), payload))
        if before or offset != len(data):
            return None
        return CommitFrame(number, sm.Durability(durability), again, parse_entries(lines), payloads)
    except (ValueError, struct.error):
        return None


def encode_ack(number: int) -> bytes:
    return _ACK.pack(MARK, number)


def decode_ack(data: bytes) -> int | None:
    """The number of the commit, or `None` if this is no acknowledgement."""
    return _ACK.unpack(data)[1] if len(data) == _ACK.size and data.startswith(MARK) else None
