"""The journal: the file that makes a commit durable before DuckDB has it.

Its first page has a label, with the store's id, and a mark, which says how far the file has been
synced. Each commit then follows as one frame with a checksum. After a crash, the mark tells a frame
that was torn before anyone relied on it from one that was acknowledged and has been damaged.

Frames fill the two halves of the file in turn, so that one can be written while a checkpoint frees
the other.
"""

import re
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from attrs import frozen

from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry, commit_hash
from affidavit.storage.blobs import Blob, Form, digest_of, ref_from
from affidavit.storage.disk import Disk
from affidavit.storage.entry_lines import entry_lines, parse_entries
from affidavit.storage.failures import NewerFormat

FORMAT = 1
PAGE_BYTES = 4096
"""The file is a whole number of pages."""
MARK_OFFSET = 512
MAGIC = b"\xffAF1"
"""No UTF-8 text holds its first byte."""

_START = struct.Struct("<4sI")  # magic, checksum of all that follows
_FIELDS = struct.Struct("<QQQ")  # number, synced, length of the body
_BLOB = struct.Struct("<BI32sQI")  # form, length of the tenant, digest, size, length of the content
_LENGTH = struct.Struct("<Q")
HEADER_BYTES = _START.size + _FIELDS.size
_LABELLED_FORMAT = re.compile(rb"affidavit journal ([0-9]{1,9})\b")
_MOST_PASSES = 16
"""How many times the file's size may be checksummed in vain. A crash leaves far less."""
_FIRST_BYTES = 256 << 10
_MOST_GROWTH_BYTES = 4 << 20


class Malformed(Exception):
    """Bytes that no writer wrote, and that no crash can explain."""


class JournalCommit(NamedTuple):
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


class Journal:
    """Appends frames. Space is allocated ahead in steps, so a short session pays for little."""

    def __init__(self, disk: Disk, file: int, last_commit: int, limit_bytes: int) -> None:
        self._disk = disk
        self._file = file
        self._limit_bytes = limit_bytes
        self._allocated = 0
        self._middle = (PAGE_BYTES + limit_bytes) // 2
        self._offset = PAGE_BYTES
        self._half_end = self._middle
        self._written = self._synced = last_commit

    def prepare(self, path: Path, store_id: str) -> None:
        """Makes the new file, its first page and its name durable."""
        self._disk.pwrite(self._file, first_page(store_id, self._synced), 0)
        self._allocated = PAGE_BYTES
        self._allocate(2 * PAGE_BYTES)
        self._disk.sync_folder(path.parent)

    def has_room(self, body: bytes) -> bool:
        """An empty journal takes a frame of any size."""
        return self._offset == PAGE_BYTES or self._end_after(body) <= self._half_end

    def is_allocated(self, size: int) -> bool:
        end = self._offset + size
        return end <= self._allocated and end <= self._half_end

    def append(self, number: int, body: bytes) -> None:
        frame = encode_frame(number, self._synced, body)
        if (end := self._offset + len(frame)) > self._allocated:
            self._allocate(end)
        self._disk.pwrite(self._file, frame, self._offset)
        self._offset = end
        self._written = number

    def sync(self) -> None:
        if self._synced < self._written:
            self._disk.fdatasync(self._file)
            self._synced = self._written
            # Without this mark, damage to the last frames would pass for a torn write.
            self._disk.pwrite(self._file, encode_mark(self._synced), MARK_OFFSET)

    def change_halves(self, body: bytes) -> bool:
        """Only once a checkpoint and the head cover every frame in the other half.

        False, with nothing done, if this frame or the last is too large for a half.
        """
        first, second = (PAGE_BYTES, self._middle), (self._middle, self._limit_bytes)
        start, end = second if self._half_end == self._middle else first
        if self._offset > self._half_end or start + HEADER_BYTES + len(body) > end:
            return False
        self._offset, self._half_end = start, end
        return True

    def rewind(self) -> None:
        """Only once a checkpoint and the head cover every frame."""
        self._offset, self._half_end = PAGE_BYTES, self._middle

    def close(self) -> None:
        self._disk.close(self._file)

    def _end_after(self, body: bytes) -> int:
        return self._offset + len(body) + HEADER_BYTES

    def _allocate(self, needed: int) -> None:
        step = min(max(self._allocated, _FIRST_BYTES), _MOST_GROWTH_BYTES)
        wanted = max(needed, min(self._allocated + step, self._limit_bytes))
        size = -(-wanted // PAGE_BYTES) * PAGE_BYTES
        self._disk.preallocate(self._file, self._allocated, size)
        self._disk.fdatasync(self._file)
        self._allocated = size


class JournalTail:
    """The commits that are in the journal only, kept in memory so that a look-up needs no flush.

    They are indexed only when they are read, so that writing pays nothing.
    """

    def __init__(self, commits: Iterable[JournalCommit]) -> None:
        self.commits = list(commits)
        self._indexed = 0
        self._runs: dict[RunKey, list[Entry]] = {}
        self._blobs: dict[tuple[str, Ref], Blob] = {}

    def entries(self, tenant: str, run_id: str) -> list[Entry]:
        self._index()
        return self._runs.get((tenant, run_id), [])

    def blobs(self, tenant: str, refs: Collection[Ref]) -> list[Blob]:
        self._index()
        return [self._blobs[tenant, ref] for ref in refs if (tenant, ref) in self._blobs]

    def drop(self, count: int) -> None:
        """Forget the first commits, which the database now has."""
        del self.commits[:count]
        self._runs.clear()
        self._blobs.clear()
        self._indexed = 0

    def _index(self) -> None:
        for commit in self.commits[self._indexed :]:
            for entry in commit.entries:
                self._runs.setdefault((entry.tenant, entry.run_id), []).append(entry)
            for blob in commit.blobs:
                self._blobs.setdefault((blob.tenant, blob.ref), blob)
        self._indexed = len(self.commits)


def label(store_id: str) -> bytes:
    return f"affidavit journal {FORMAT} {store_id}\n".encode()


def check_format(data: bytes) -> None:
    if (labelled := _LABELLED_FORMAT.match(data)) and int(labelled[1]) > FORMAT:
        raise NewerFormat("journal", int(labelled[1]), FORMAT)


def first_page(store_id: str, synced: int) -> bytes:
    start = label(store_id).ljust(MARK_OFFSET, b"\0") + encode_mark(synced)
    return start.ljust(PAGE_BYTES, b"\0")


def encode_mark(synced: int) -> bytes:
    return encode_frame(0, synced, b"")


def encode_body(commit: JournalCommit, lines: bytes) -> bytes:
    """`lines` is `entry_lines(commit.entries)`."""
    hashes = f"{commit.previous}\n{commit.hash}".encode()
    parts = [_LENGTH.pack(len(hashes) + len(lines)), hashes, lines]
    for tenant, ref, size, form, content in commit.blobs:
        name = tenant.encode()
        parts += _BLOB.pack(form, len(name), digest_of(ref), size, len(content)), name, content
    return b"".join(parts)


def decode_commit(frame: Frame) -> JournalCommit:
    """Raises `Malformed` unless the body is exactly that of a commit which the tables can hold."""
    try:
        commit = _parsed(frame)
    except (ValueError, struct.error):
        commit = None
    if commit is None or not _is_sound(commit, frame.body):
        raise Malformed(f"the journal frame of commit {frame.number} is not one that we wrote")
    return commit


def _parsed(frame: Frame) -> JournalCommit:
    body = frame.body
    end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
    previous, own, *lines = body[_LENGTH.size : end].decode().split("\n")
    return JournalCommit(frame.number, previous, own, parse_entries(lines), list(_blobs(body, end)))


def _is_sound(commit: JournalCommit, body: bytes) -> bool:
    number, previous, own_hash, entries, blobs = commit
    return (
        all(blob.size < 2**63 for blob in blobs)
        and own_hash == commit_hash(previous, number, [entry.hash for entry in entries])
        and body == encode_body(commit, entry_lines(entries))
    )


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
    spare_bytes = _MOST_PASSES * len(data)
    while 0 <= offset <= len(data) - HEADER_BYTES:
        _, checksum = _START.unpack_from(data, offset)
        number, synced, length = _FIELDS.unpack_from(data, offset + _START.size)
        end = offset + HEADER_BYTES + length
        if end <= len(data) and crc32(memoryview(data)[offset + _START.size : end]) == checksum:
            yield Frame(number, synced, data[offset + HEADER_BYTES : end], end)
            offset = data.find(MAGIC, end)
            continue
        spare_bytes -= length if end <= len(data) else 0
        if spare_bytes < 0:
            raise Malformed("its journal is full of false frames")
        offset = data.find(MAGIC, offset + 1)


@frozen
class Damage:
    """Why a journal can't be trusted to have every acknowledged commit."""

    what: str


def recover(
    data: bytes, store_id: str, number: int, last_hash: str
) -> list[JournalCommit] | Damage:
    """The commits that follow the database's last, which has this number and hash.

    Frames from before the journal was reused, and those already flushed, don't follow it.
    Raises `NewerFormat`.
    """
    check_format(data)
    if not data.startswith(label(store_id)):
        return Damage("its journal was overwritten, or is another store's")
    try:
        if not _has_mark(data):
            return Damage("the first page of its journal was cut short or overwritten")
        return _following(data, number, last_hash)
    except Malformed as fault:
        return Damage(str(fault))


def _has_mark(data: bytes) -> bool:
    """Without the mark, a journal that has lost every frame would pass for one that had none.

    A failed write can tear it, but only once some frame has been synced.
    """
    begun = len(data) >= PAGE_BYTES and data.startswith(MAGIC, MARK_OFFSET)
    return begun and any(intact_frames(data))


def holds_later(data: bytes, number: int, last_hash: str) -> bool:
    """Whether it has later commits, which one that was being made or removed can't have."""
    check_format(data)
    try:
        return _following(data, number, last_hash) != []
    except Malformed:
        return True


def _following(data: bytes, number: int, last_hash: str) -> list[JournalCommit] | Damage:
    commits = []
    synced = 0
    for frame in sorted(intact_frames(data), key=lambda frame: frame.number):
        synced = max(synced, frame.synced)
        if frame.number == number + 1 and (commit := decode_commit(frame)).previous == last_hash:
            commits.append(commit)
            number, last_hash = commit.number, commit.hash
    if synced > number:
        return Damage(f"commit {number + 1} was acknowledged, but its journal frame is unreadable")
    return commits
