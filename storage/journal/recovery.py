"""Reads what a crash left in the journal."""

from attrs import frozen

from affidavit.storage.journal.frames import (
    MAGIC,
    MARK_OFFSET,
    PAGE_BYTES,
    Commit,
    Malformed,
    check_format,
    decode_commit,
    intact_frames,
    label,
)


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
