"""A commit as the bytes of one frame, and back."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

from affidavit.contracts.record.chain import Entry
from affidavit.storage.payloads.blobs import Blob, Form, digest_of, ref_from

MAGIC = b"\xffAF1"
"""No UTF-8 text holds its first byte."""

_START = struct.Struct("<4sI")  # magic, checksum of all that follows
_FIELDS = struct.Struct("<QQQ")  # number, synced, length of the body
_BLOB = struct.Struct("<BI32sQI")  # form, length of the tenant, digest, size, length of the content
_LENGTH = struct.Struct("<Q")
HEADER_BYTES = _START.size + _FIELDS.size
_ENTRY_LINES = len(Entry._fields)


class Commit(NamedTuple):
    number: int
    previous: str
    hash: str
    entries: Sequence[Entry]
    blobs: Sequence[Blob]


class Frame(NamedTuple):
    number: int
    """The commit's number, or 0 for the mark, which has no body and only reports a sync."""
    synced: int
    """The latest commit that was durable when this frame was written."""
    body: bytes
    end: int


def entry_lines(entries: Sequence[Entry]) -> bytes:
    text = "".join([f"\n{t}\n{r}\n{s}\n{a}\n{k}\n{b}\n{h}" for t, r, s, a, k, b, h in entries])
    if text.count("\n") != _ENTRY_LINES * len(entries):
        raise ValueError("A field of an entry holds a line break, so it can't be stored.")
    return text.encode()


def encode_body(commit: Commit, lines: bytes) -> bytes:
    """`lines` is `entry_lines(commit.entries)`."""
    hashes = f"{commit.previous}\n{commit.hash}".encode()
    parts = [_LENGTH.pack(len(hashes) + len(lines)), hashes, lines]
    for tenant, ref, size, form, content in commit.blobs:
        name = tenant.encode()
        parts += _BLOB.pack(form, len(name), digest_of(ref), size, len(content)), name, content
    return b"".join(parts)


def decode_commit(frame: Frame) -> Commit:
    body = frame.body
    end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
    previous, own, *lines = body[_LENGTH.size : end].decode().split("\n")
    rows = zip(*[iter(lines)] * _ENTRY_LINES, strict=True)
    entries = [Entry(t, r, int(s), int(a), k, b, h) for t, r, s, a, k, b, h in rows]
    return Commit(frame.number, previous, own, entries, list(_blobs(body, end)))


def _blobs(body: bytes, offset: int) -> Iterator[Blob]:
    while offset < len(body):
        form, name_bytes, digest, size, content_bytes = _BLOB.unpack_from(body, offset)
        name = offset + _BLOB.size
        content = name + name_bytes
        offset = content + content_bytes
        tenant = body[name:content].decode()
        yield Blob(tenant, ref_from(digest), size, Form(form), body[content:offset])


def encode_frame(number: int, synced: int, body: bytes) -> bytes:
    fields = _FIELDS.pack(number, synced, len(body))
    return b"".join((_START.pack(MAGIC, crc32(body, crc32(fields))), fields, body))


def intact_frames(data: bytes) -> Iterator[Frame]:
    """Every frame whose checksum holds, in file order, whatever lies between them."""
    offset = data.find(MAGIC)
    while 0 <= offset <= len(data) - HEADER_BYTES:
        _, checksum = _START.unpack_from(data, offset)
        number, synced, length = _FIELDS.unpack_from(data, offset + _START.size)
        end = offset + HEADER_BYTES + length
        if end <= len(data) and crc32(memoryview(data)[offset + _START.size : end]) == checksum:
            yield Frame(number, synced, data[offset + HEADER_BYTES : end], end)
            offset = data.find(MAGIC, end)
        else:
            offset = data.find(MAGIC, offset + 1)
