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
    # With the mark gone, a journal that has lost every frame would pass for one that had none.
    if len(data) < PAGE_BYTES or not data.startswith(MAGIC, MARK_OFFSET):
        return Damage("the first page of its journal was cut short or overwritten")
    try:
        return _following(data, number, last_hash)
    except Malformed as fault:
        return Damage(str(fault))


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
