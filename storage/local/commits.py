"""The way of a commit: into the journal, then into DuckDB, then under the head."""

from collections.abc import Sequence

from affidavit.contracts.record.chain import Entry, commit_hash
from affidavit.storage.disk import Connection
from affidavit.storage.local.folder import Folder, Head
from affidavit.storage.local.integrity import Survey
from affidavit.storage.local.journal.file import Journal
from affidavit.storage.local.journal.frames import Commit, encode_body
from affidavit.storage.local.journal.tail import Unfolded
from affidavit.storage.local.tables.commits import fold
from affidavit.storage.payloads.blobs import Blob

MOST_UNFOLDED_ROWS = 10_000
MOST_UNFOLDED_BYTES = 8 << 20


class Committer:
    """After any of its methods has raised, only `release` may be called."""

    def __init__(
        self, folder: Folder, connection: Connection, found: Survey, journal_bytes: int
    ) -> None:
        self.tip = found.tip
        self.head = found.head
        self.unfolded_rows = 0
        self._folder = folder
        self._disk = folder.disk
        self._connection = connection
        self._store_id = found.store_id
        self._journal_bytes = journal_bytes
        self._journal: Journal | None = None
        self.unfolded = Unfolded(found.unfolded)
        self._unfolded_bytes = 0
        self._blocks_checked = False

    def has_room_for(self, rows: int, size: int) -> bool:
        """Whether appending that much needs no allocation, fold or checkpoint first or after."""
        return (
            self._journal is not None
            and self._journal.is_allocated(size)
            and self.unfolded_rows + rows <= MOST_UNFOLDED_ROWS
            and self._unfolded_bytes + size <= MOST_UNFOLDED_BYTES
        )

    def append(self, entries: Sequence[Entry], lines: bytes, blobs: Sequence[Blob]) -> None:
        journal = self._journal or self._start_journal()
        if commits := self.unfolded.commits:
            number, previous = commits[-1].number + 1, commits[-1].hash
        else:
            number, previous = self.tip.commit + 1, self.tip.hash
        own_hash = commit_hash(previous, number, [entry.hash for entry in entries])
        commit = Commit(number, previous, own_hash, tuple(entries), blobs)
        body = encode_body(commit, lines)
        if not journal.has_room(body):
            self._checkpoint(journal=True)
            journal.rewind()
        journal.append(number, body)
        self.unfolded.commits.append(commit)
        self.unfolded_rows += 1 + len(entries) + len(blobs)
        self._unfolded_bytes += len(body)
        if self.unfolded_rows > MOST_UNFOLDED_ROWS or self._unfolded_bytes > MOST_UNFOLDED_BYTES:
            self.fold()

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()

    def fold(self) -> None:
        if self.unfolded.commits:
            self.sync()
            self.tip = fold(self._disk, self._connection, self.tip, self.unfolded.commits)
            self.unfolded.clear()
            self.unfolded_rows = self._unfolded_bytes = 0

    def check_blocks(self) -> None:
        """Before the first change, so that damage isn't found by a checkpoint that is half done."""
        if self.tip.commit and not self._blocks_checked:
            for table in ("events", "commits", "payloads"):
                self._disk.read_last_rows(self._connection, table)
        self._blocks_checked = True

    def finish(self) -> None:
        if self._journal:
            self.retire_journal()

    def retire_journal(self) -> None:
        """Frames that were dropped go with it, so none of them can follow a later commit."""
        self._checkpoint(journal=False)
        self._disk.remove(self._folder.journal)

    def renew_journal(self) -> None:
        """Leaves every commit in the database file, and a head that allows for later ones."""
        self.retire_journal()
        self.release()
        self._journal = None
        self._start_journal()

    def start_head(self) -> None:
        self._settle_names()
        self.save_head(journal=False)

    def save_head(self, *, journal: bool) -> None:
        tip, was = self.tip, self.head
        backup = (was.backup, was.confirmed_by, was.backup_id) if was else ()
        self.put_head(Head(self._store_id, tip.commit, tip.hash, tip.payloads, journal, *backup))

    def put_head(self, head: Head) -> None:
        self._disk.replace(self._folder.head, head.encode())
        self.head = head

    def release(self) -> None:
        if self._journal:
            self._journal.close()

    def _checkpoint(self, *, journal: bool) -> None:
        # DuckDB can lose rows from a damaged write-ahead log with no error: don't rely on it.
        self.fold()
        self._disk.checkpoint(self._connection)
        self.save_head(journal=journal)

    def _settle_names(self) -> None:
        """A killed process may have left unsynced the name of a file that the next one needs."""
        self._disk.sync_folder(self._folder.path)

    def _start_journal(self) -> Journal:
        self._settle_names()
        file = self._disk.create(self._folder.journal)
        self._journal = Journal(self._disk, file, self.tip.commit, self._journal_bytes)
        self._journal.prepare(self._folder.journal, self._store_id)
        self.save_head(journal=True)
        return self._journal
