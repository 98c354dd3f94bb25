"""Takes each commit to the disk.

A commit is appended to the journal, and is durable once that is synced. A flush moves many commits
into DuckDB at once. A checkpoint makes them durable there, and saves the head file to say so, after
which the journal can be reused or removed.
"""

from collections.abc import Sequence

from affidavit.contracts.record.chain import Entry, commit_hash
from affidavit.storage.blobs import Blob
from affidavit.storage.local.folder import Folder, Head
from affidavit.storage.local.integrity import StoreState
from affidavit.storage.local.journal import Journal, JournalCommit, JournalTail, encode_body
from affidavit.storage.local.tables.commits import insert_commits
from affidavit.storage.sql import Connection

MOST_TAIL_ROWS = 10_000
MOST_TAIL_BYTES = 8 << 20


class Committer:
    """After any of its methods has raised, only `close` may be called."""

    def __init__(
        self, folder: Folder, connection: Connection, state: StoreState, journal_bytes: int
    ) -> None:
        self.tip = state.tip
        """The last commit that is in DuckDB."""
        self.head = state.head
        """What the head file says of the last checkpoint."""
        self.tail_rows = 0
        self._folder = folder
        self._disk = folder.disk
        self._connection = connection
        self._store_id = state.store_id
        self._journal_bytes = journal_bytes
        self._journal: Journal | None = None
        self.tail = JournalTail(state.tail)
        """The commits that are only in the journal."""
        self._tail_bytes = 0
        self._blocks_checked = False

    def has_room_for(self, rows: int, size: int) -> bool:
        """Whether appending that much needs no allocation, flush or checkpoint first or after."""
        return (
            self._journal is not None
            and self._journal.is_allocated(size)
            and self.tail_rows + rows <= MOST_TAIL_ROWS
            and self._tail_bytes + size <= MOST_TAIL_BYTES
        )

    def append(self, entries: Sequence[Entry], lines: bytes, blobs: Sequence[Blob]) -> None:
        journal = self._journal or self._start_journal()
        if commits := self.tail.commits:
            number, previous = commits[-1].number + 1, commits[-1].hash
        else:
            number, previous = self.tip.commit + 1, self.tip.hash
        own_hash = commit_hash(previous, number, [entry.hash for entry in entries])
        commit = JournalCommit(number, previous, own_hash, tuple(entries), blobs)
        body = encode_body(commit, lines)
        if not journal.has_room(body):
            self._checkpoint(journal=True)
            journal.rewind()
        journal.append(number, body)
        self.tail.commits.append(commit)
        self.tail_rows += 1 + len(entries) + len(blobs)
        self._tail_bytes += len(body)
        if self.tail_rows > MOST_TAIL_ROWS or self._tail_bytes > MOST_TAIL_BYTES:
            self.flush_journal()

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()

    def flush_journal(self) -> None:
        if self.tail.commits:
            self.sync()
            self.tip = insert_commits(self._disk, self._connection, self.tip, self.tail.commits)
            self.tail.clear()
            self.tail_rows = self._tail_bytes = 0

    def check_blocks(self) -> None:
        """Look for damage before the first change, so that no checkpoint meets it halfway."""
        if self.tip.commit and not self._blocks_checked:
            for table in ("events", "commits", "payloads"):
                self._disk.read_last_rows(self._connection, table)
        self._blocks_checked = True

    def finish(self) -> None:
        if self._journal:
            self.retire_journal()

    def retire_journal(self) -> None:
        """Checkpoint, and remove the journal, so that no torn frame can follow a later commit."""
        self._checkpoint(journal=False)
        self._disk.remove(self._folder.journal)

    def renew_journal(self) -> None:
        """Leaves every commit in the database file, and a head that allows for later ones."""
        self.retire_journal()
        self.close()
        self._journal = None
        self._start_journal()

    def start_head(self) -> None:
        self._sync_folder()
        self._save_head(journal=False)

    def _save_head(self, *, journal: bool) -> None:
        tip, was = self.tip, self.head
        backup = (was.backup, was.confirmed_by, was.backup_id) if was else ()
        self.put_head(Head(self._store_id, tip.commit, tip.hash, tip.payloads, journal, *backup))

    def put_head(self, head: Head) -> None:
        self._disk.replace(self._folder.head, head.encode())
        self.head = head

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def _checkpoint(self, *, journal: bool) -> None:
        # DuckDB can lose rows from a damaged write-ahead log with no error: don't rely on it.
        self.flush_journal()
        self._disk.checkpoint(self._connection)
        self._save_head(journal=journal)

    def _sync_folder(self) -> None:
        """A killed process may have created a file that we rely on, and not synced its name."""
        self._disk.sync_folder(self._folder.path)

    def _start_journal(self) -> Journal:
        self._sync_folder()
        file = self._disk.create(self._folder.journal)
        self._journal = Journal(self._disk, file, self.tip.commit, self._journal_bytes)
        self._journal.prepare(self._folder.journal, self._store_id)
        self._save_head(journal=True)
        return self._journal
