"""Reads what a crash left in the journal."""

from attrs import frozen

from affidavit.storage.journal.frames import Commit, decode_commit, intact_frames
from affidavit.storage.journal.writer import label


@frozen
class Damage:
    what: str


def recover(data: bytes, store_id: str, number: int, last_hash: str) -> list[Commit] | Damage:
    """The commits that follow the database's last, which has this number and hash.

    Frames from before the journal was reused, and those already folded, don't follow it.
    """
    if not data.startswith(label(store_id)):
        return Damage("its journal was overwritten, or is another store's")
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
