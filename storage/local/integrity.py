"""Checks, as a store opens, that its database, head and journal agree. It changes none of them."""

from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.local.folder import Folder, Head
from affidavit.storage.local.journal import Damage, JournalCommit, holds_later, recover
from affidavit.storage.local.tables.commits import Tip, commit_hashes
from affidavit.storage.sql import Connection


@frozen
class IntegrityProblem:
    """Why nothing may be written: the record may have lost an intent."""

    code: str
    what: str
    in_rows: bool = False
    """The problem lies in rows that an audit can name."""

    def refusal(self, folder: Path) -> Refusal:
        return Refusal(
            self.code,
            f"The store {folder} runs nothing, because {self.what}, and a write could be "
            f"repeated. It can still be read and audited. {failures.RESTORE}",
        )


@frozen
class StoreState:
    """What was found in the folder when the database was opened."""

    store_id: str
    tip: Tip
    head: Head | None
    problem: IntegrityProblem | None
    dropped: int
    """How many events have gone to an archive."""
    tail: Sequence[JournalCommit] = ()
    """The commits that a crash left in the journal only."""


def check_integrity(folder: Folder, connection: Connection, head: Head | None) -> StoreState:
    store_id = _identity(folder, connection, head)
    tip = _tip(connection, store_id, head)
    [(dropped,)] = connection.execute("SELECT count(*) FROM dropped").fetchall()
    problem = _against_head(folder, connection, tip, head) or _miscount(connection, tip, dropped)
    if problem or head is None:
        return StoreState(store_id, tip, head, problem, dropped)
    match _journalled(folder, head, tip):
        case Damage(what):
            return StoreState(store_id, tip, head, IntegrityProblem("store.damaged", what), dropped)
        case commits:
            return StoreState(store_id, tip, head, None, dropped, commits)


def _identity(folder: Folder, connection: Connection, head: Head | None) -> str:
    ids = [found for (found,) in connection.execute("SELECT id FROM store").fetchall()]
    if len(ids) != 1:
        raise failures.damaged(folder.path, f"its table `store` has {len(ids)} rows, not one")
    if head and head.store != ids[0]:
        raise Refusal(
            "store.identity",
            f"The database in {folder.path} is that of store {ids[0]!r}, but the head beside it is "
            f"that of store {head.store!r}. Put back the files that belong together.",
        )
    return str(ids[0])


def _tip(connection: Connection, store_id: str, head: Head | None) -> Tip:
    last = "SELECT number, hash, last_position FROM commits ORDER BY number DESC LIMIT 1"
    [(number, last_hash, events)] = connection.execute(last).fetchall() or [(0, store_id, 0)]
    [(payloads,)] = connection.execute("SELECT max(position) FROM payloads").fetchall()
    # The position of a deleted payload is not used again, so that audits go on finding the gap.
    return Tip(number, last_hash, events, max(payloads or 0, head.payloads if head else 0))


def _against_head(
    folder: Folder, connection: Connection, tip: Tip, head: Head | None
) -> IntegrityProblem | None:
    if head is None:
        if folder.disk.exists(folder.head):
            return IntegrityProblem("store.damaged", "its head file is unreadable")
        used = tip.commit or folder.disk.exists(folder.journal)
        return IntegrityProblem("store.damaged", "its head file is missing") if used else None
    ends = f"its database ends at commit {tip.commit}, but its head was saved at {head.commit}"
    if tip.commit < head.commit:
        return IntegrityProblem("store.behind", ends)
    if tip.commit > head.commit and not head.journal:
        return IntegrityProblem("store.damaged", ends)
    if head.hash not in (commit_hashes(connection, head.commit) if head.commit else [head.store]):
        return IntegrityProblem(
            "store.damaged", f"commit {head.commit} is not the one that its head names"
        )
    return None


def _miscount(connection: Connection, tip: Tip, dropped: int) -> IntegrityProblem | None:
    [(count,)] = connection.execute("SELECT count(*) FROM events").fetchall()
    if count + dropped == tip.events:
        return None
    what = f"it has {count + dropped} events, but {tip.events} were committed"
    return IntegrityProblem("store.damaged", what, in_rows=True)


def _journalled(folder: Folder, head: Head, tip: Tip) -> list[JournalCommit] | Damage:
    data = folder.disk.read(folder.journal) if folder.disk.exists(folder.journal) else None
    if not head.journal:
        if data and holds_later(data, tip.commit, tip.hash):
            return Damage("its head says that it was closed, but its journal has later commits")
        return []
    if data is None:
        return Damage("it was not closed, and the journal with its latest commits is missing")
    return recover(data, head.store, tip.commit, tip.hash)
