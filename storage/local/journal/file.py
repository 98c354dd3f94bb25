"""The journal file: appending frames, and reading what a crash left in it."""

from pathlib import Path

from attrs import frozen

from affidavit.storage.disk import Disk
from affidavit.storage.local.journal.frames import (
    HEADER_BYTES,
    MAGIC,
    MARK_OFFSET,
    PAGE_BYTES,
    Commit,
    Malformed,
    check_format,
    decode_commit,
    encode_frame,
    encode_mark,
    first_page,
    intact_frames,
    label,
)

_FIRST_BYTES = 256 << 10
_MOST_GROWTH_BYTES = 4 << 20


class Journal:
    """Space is allocated ahead in steps, so that a short session doesn't pay for all of it."""

    def __init__(self, disk: Disk, file: int, last_commit: int, limit_bytes: int) -> None:
        self._disk = disk
        self._file = file
        self._limit_bytes = limit_bytes
        self._allocated = 0
        self._offset = PAGE_BYTES
        self._written = self._synced = last_commit

    def prepare(self, path: Path, store_id: str) -> None:
        """Makes the new file, its first page and its name durable."""
        self._disk.pwrite(self._file, first_page(store_id, self._synced), 0)
        self._allocated = PAGE_BYTES
        self._allocate(2 * PAGE_BYTES)
        self._disk.sync_folder(path.parent)

    def has_room(self, body: bytes) -> bool:
        """An empty journal takes a frame of any size."""
        return self._offset == PAGE_BYTES or self._end_after(body) <= self._limit_bytes

    def is_allocated(self, size: int) -> bool:
        return self._offset + size <= min(self._allocated, self._limit_bytes)

    def append(self, number: int, body: bytes) -> None:
        if (end := self._end_after(body)) > self._allocated:
            self._allocate(end)
        frame = encode_frame(number, self._synced, body)
        self._disk.pwrite(self._file, frame, self._offset)
        self._offset += len(frame)
        self._written = number

    def sync(self) -> None:
        if self._synced < self._written:
            self._disk.fdatasync(self._file)
            self._synced = self._written
            # Without this mark, damage to the last frames would pass for a torn write.
            self._disk.pwrite(self._file, encode_mark(self._synced), MARK_OFFSET)

    def rewind(self) -> None:
        """Only once the database's checkpoint and the head cover every frame."""
        self._offset = PAGE_BYTES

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


@frozen
class Damage:
    what: str


def recover(data: bytes, store_id: str, number: int, last_hash: str) -> list[Commit] | Damage:
    """The commits that follow the database's last, which has this number and hash.

    Frames from before the journal was reused, and those already folded, don't follow it.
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
    """Without it, a journal that has lost every frame would pass for one that had none.

    A failed write can tear it, but only once some frame has been synced.
    """
    begun = len(data) >= PAGE_BYTES and data.startswith(MAGIC, MARK_OFFSET)
    return begun and any(intact_frames(data))


def holds_later(data: bytes, number: int, last_hash: str) -> bool:
    """For a journal that was being made or removed, and so should have nothing to recover."""
    check_format(data)
    try:
        return _following(data, number, last_hash) != []
    except Malformed:
        return True


def _following(data: bytes, number: int, last_hash: str) -> list[Commit] | Damage:
    commits = []
    synced = 0
    for frame in intact_frames(data):
        synced = max(synced, frame.synced)
        if frame.number == number + 1 and (commit := decode_commit(frame)).previous == last_hash:
            commits.append(commit)
            number, last_hash = commit.number, commit.hash
    if synced > number:
        return Damage(f"commit {number + 1} was acknowledged, but its journal frame is unreadable")
    return commits
