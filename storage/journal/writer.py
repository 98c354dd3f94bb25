"""Appends frames to the journal file."""

from pathlib import Path

from affidavit.storage.disk import Disk
from affidavit.storage.journal.frames import (
    HEADER_BYTES,
    MARK_OFFSET,
    PAGE_BYTES,
    encode_frame,
    encode_mark,
    first_page,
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
