"""Takes each commit to the disk.

A commit is appended to the journal, and is durable once that is synced. A flush moves many commits
into DuckDB at once. A checkpoint makes them durable there, and saves the head file to say so, after
which their part of the journal can be reused or removed.

The flushes and checkpoints that commits make necessary are done in a thread, one at a time, while
later commits go on. That thread uses only the connection and the head, and never the journal.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from affidavit.contracts.record.chain import Entry, commit_hash
from affidavit.storage.blobs import Blob
from affidavit.storage.local.folder import Folder, Head
from affidavit.storage.local.integrity import StoreState
from affidavit.storage.local.journal import Journal, JournalCommit, JournalTail, encode_body
from affidavit.storage.local.tables.commits import Tip, insert_commits
from affidavit.storage.sql import Connection

FLUSH_ROWS = 10_000
FLUSH_BYTES = 8 << 20
MOST_TAIL_ROWS = 150_000
MOST_TAIL_BYTES = 40 << 20
"""Past either of these, commits wait for the database to catch up."""


class _Flush(NamedTuple):
    """One that was handed to the thread, and how much of the tail it takes."""

    new_tip: "Future[Tip]"
    checkpoints: bool
    commits: int
    rows: int
    size: int


class Committer:
    """After any of its methods has raised, only `close` may be called.

    Others may use the connection, or change the head, only after `flush_journal`.
    """

    def __init__(
        self,
        folder: Folder,
        connection: Connection,
        state: StoreState,
        journal_bytes: int,
        *,
        has_indexes: bool,
    ) -> None:
        self.tip = state.tip
        """The last commit before the tail. DuckDB has it, and during a flush may have more."""
        self.head = state.head
        """What the head file says of the last checkpoint."""
        self.tail_rows = 0
        self._folder = folder
        self._disk = folder.disk
        self._connection = connection
        self._insert = partial(insert_commits, folder.disk, connection, has_indexes=has_indexes)
        self._store_id = state.store_id
        self._journal_bytes = journal_bytes
        self._journal: Journal | None = None
        self.tail = JournalTail(state.tail)
        """The commits that only the journal is known to have."""
        self._tail_bytes = 0
        self._blocks_checked = False
        self._thread = ThreadPoolExecutor(1, "affidavit-flush")
        self._flush: _Flush | None = None

    @property
    def is_checkpointing(self) -> bool:
        flush = self._flush
        return flush is not None and flush.checkpoints and not flush.new_tip.done()

    @property
    def last_before_tail(self) -> int:
        """The position up to which to read `events`, so that none is also read from the tail."""
        return self.tip.events if self._flush else 2**63 - 1

    @property
    def last_position(self) -> int:
        """That of the last event, in the tail or before it."""
        return self.tip.events + sum(len(commit.entries) for commit in self.tail.commits)

    def has_room_for(self, rows: int, size: int) -> bool:
        """Whether appending that much needs no allocation, and no flush to begin or end."""
        if self._journal is None or not self._journal.is_allocated(size):
            return False
        rows += self.tail_rows
        size += self._tail_bytes
        if rows > MOST_TAIL_ROWS or size > MOST_TAIL_BYTES:
            return False
        if self._flush is None:
            return rows <= FLUSH_ROWS and size <= FLUSH_BYTES
        return not self._flush.new_tip.done()

    def append(self, entries: Sequence[Entry], lines: bytes, blobs: Sequence[Blob]) -> None:
        """Call `keep_up` next, unless `has_room_for` was true."""
        journal = self._journal or self._start_journal()
        if commits := self.tail.commits:
            number, previous = commits[-1].number + 1, commits[-1].hash
        else:
            number, previous = self.tip.commit + 1, self.tip.hash
        own_hash = commit_hash(previous, number, [entry.hash for entry in entries])
        commit = JournalCommit(number, previous, own_hash, tuple(entries), blobs)
        body = encode_body(commit, lines)
        if not journal.has_room(body):
            self._make_room(journal, body)
        journal.append(number, body)
        commits.append(commit)
        self.tail_rows += 1 + len(entries) + len(blobs)
        self._tail_bytes += len(body)

    def keep_up(self) -> None:
        """Begin a flush if one is due. It waits only if the tail would outgrow its bounds."""
        if self._flush and self._flush.new_tip.done():
            self.end_flush()
        if self.tail_rows > MOST_TAIL_ROWS or self._tail_bytes > MOST_TAIL_BYTES:
            self.flush_journal()
        elif not self._flush and (self.tail_rows > FLUSH_ROWS or self._tail_bytes > FLUSH_BYTES):
            self._begin_flush(checkpoint=False)

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()

    def flush_journal(self) -> None:
        """On return DuckDB has every commit, and the thread is idle."""
        self.end_flush()
        if commits := self.tail.commits:
            self.sync()
            self.tip = self._insert(self.tip, commits)
            self.tail.drop(len(commits))
            self.tail_rows = self._tail_bytes = 0

    def _make_room(self, journal: Journal, body: bytes) -> None:
        self.end_flush()  # By then the checkpoint that frees the other half has ended.
        if journal.change_halves(body):
            self._begin_flush(checkpoint=True)
        else:
            self.flush_journal()
            self._checkpoint(self.tip, journal=True)
            journal.rewind()

    def _begin_flush(self, *, checkpoint: bool) -> None:
        self.sync()
        old_tip, commits = self.tip, tuple(self.tail.commits)

        def flush() -> Tip:
            tip = self._insert(old_tip, commits)
            if checkpoint:
                self._checkpoint(tip, journal=True)
            return tip

        if self._disk.blocking:
            new_tip = self._thread.submit(flush)
        else:
            new_tip = Future()
            new_tip.set_result(flush())
        self._flush = _Flush(new_tip, checkpoint, len(commits), self.tail_rows, self._tail_bytes)

    def end_flush(self) -> None:
        """Wait for the thread, and raise what it raised."""
        if flush := self._flush:
            self.tip = flush.new_tip.result()
            self._flush = None
            self.tail.drop(flush.commits)
            self.tail_rows -= flush.rows
            self._tail_bytes -= flush.size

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
        self.flush_journal()
        self._checkpoint(self.tip, journal=False)
        self._disk.remove(self._folder.journal)

    def renew_journal(self) -> None:
        """Leaves every commit in the database file, and a head that allows for later ones."""
        self.retire_journal()
        self._close_journal()
        self._start_journal()

    def start_head(self) -> None:
        self._sync_folder()
        self._save_head(self.tip, journal=False)

    def _save_head(self, tip: Tip, *, journal: bool) -> None:
        was = self.head
        backup = (was.backup, was.confirmed_by, was.backup_id) if was else ()
        self.put_head(Head(self._store_id, tip.commit, tip.hash, tip.payloads, journal, *backup))

    def put_head(self, head: Head) -> None:
        self._disk.replace(self._folder.head, head.encode())
        self.head = head

    def close(self) -> None:
        self._thread.shutdown()
        self._close_journal()

    def _close_journal(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            journal.close()

    def _checkpoint(self, tip: Tip, *, journal: bool) -> None:
        # DuckDB can lose rows from a damaged write-ahead log with no error: don't rely on it.
        self._disk.checkpoint(self._connection)
        self._save_head(tip, journal=journal)

    def _sync_folder(self) -> None:
        """A killed process may have created a file that we rely on, and not synced its name."""
        self._disk.sync_folder(self._folder.path)

    def _start_journal(self) -> Journal:
        self._sync_folder()
        file = self._disk.create(self._folder.journal)
        self._journal = Journal(self._disk, file, self.tip.commit, self._journal_bytes)
        self._journal.prepare(self._folder.journal, self._store_id)
        self._save_head(self.tip, journal=True)
        return self._journal
