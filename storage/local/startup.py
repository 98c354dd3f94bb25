"""Connects to a locked folder's database, and recovers whatever was left unfinished."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from attrs import evolve, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.blobs import LARGEST_INLINE_BYTES
from affidavit.storage.local import erasure
from affidavit.storage.local.blob_store import (
    BlobStore,
    WithOlderBlobs,
    format_1_refs,
    note_format_1,
)
from affidavit.storage.local.committer import Committer
from affidavit.storage.local.copies import Unflushed
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.integrity import StoreState, check_integrity
from affidavit.storage.local.tables import indexes, summaries
from affidavit.storage.local.tables.commits import insert_commits
from affidavit.storage.migrations import runner
from affidavit.storage.payload_stores import (
    FolderPayloadStore,
    PayloadFiles,
    Spool,
    kind_of,
    own_part,
)
from affidavit.storage.protocols import PayloadStore
from affidavit.storage.sql import Connection, identifier

_TAIL_PREFIX = "unflushed_"
"""Of the tables in memory that take the journal's commits when the store is only read."""
_GROWING = ("events", "commits", "payloads")
_FORMAT_1_SCHEMA = 2


@frozen
class Setup:
    """What a store was opened with."""

    folder: Folder
    migrations: Sequence[str]
    journal_bytes: int
    payload_store: PayloadStore | None

    @property
    def inline_bytes(self) -> int:
        return LARGEST_INLINE_BYTES if self.payload_store is None else 0

    def external(self, state: StoreState) -> PayloadStore:
        """Where the blobs go that are too large for the database."""
        folder, given = self.folder, self.payload_store
        local = PayloadFiles(folder.payloads, folder.disk)
        if given is None:
            return local
        backup_id = state.head.backup_id if state.head else None
        own = own_part(given, state.store_id, backup_id)
        kind = kind_of(own)
        if backup_id:
            own = WithOlderBlobs(own, local, local.list)
        elif isinstance(given, FolderPayloadStore):
            own = WithOlderBlobs(own, given, partial(format_1_refs, folder, given))
        return Spool(own, PayloadFiles(folder.spool, folder.disk), kind)


@frozen
class Database:
    """All that belongs to one database file. An erasure replaces the file, and so all of this."""

    connection: Connection
    look_ups: Connection
    """For reading runs and payloads, which goes on while a flush has `connection`."""
    has_indexes: bool
    """Whether `run_places` and the other indexes are there and up to date."""
    has_summaries: bool
    """The same for `summaries.STORED`, which a store that is only read may have too."""
    unflushed: Unflushed | None
    state: StoreState
    committer: Committer
    external: PayloadStore
    blob_store: BlobStore
    resources: ExitStack


def open_or_read_only(setup: Setup) -> tuple[Database, Refusal | None]:
    """On a disk that is full or read-only, it opens only to be read, and also gives the reason.

    So does a store that was moved.
    """
    folder = setup.folder
    with failures.refusing(folder.path, failures.read_refusal):
        head = folder.saved_head()
    if head is not None and head.moved_to is not None:
        return open_database(setup, to_read=True), failures.moved(folder.path, head.moved_to)
    try:
        with failures.refusing(folder.path, failures.write_refusal):
            folder.check_writable()
            return open_database(setup), None
    except Refusal as refusal:
        if refusal.code in failures.DISK_CODES and folder.has_store():
            with suppress(Refusal, *failures.FAULTS):
                return open_database(setup, to_read=True), refusal
        raise


def open_database(setup: Setup, *, to_read: bool = False) -> Database:
    """With `to_read`, it changes no file."""
    folder, disk = setup.folder, setup.folder.disk
    with ExitStack() as resources:
        # The head comes first: a later version may keep its database in some other way.
        with failures.refusing(folder.path, failures.read_refusal):
            head = folder.saved_head()
        connection = folder.connect(setup.migrations, to_read=to_read)
        resources.callback(disk.disconnect, connection)
        with failures.refusing(folder.path, failures.read_refusal):
            version = runner.checked_version(folder.path, connection, setup.migrations)
            state = check_integrity(folder, connection, head)
        is_whole = not (state.problem or state.tail)
        has_summaries = is_whole and runner.will_have(connection, summaries.STORED.starts, ())
        unflushed = Unflushed(state.tip, state.tail) if to_read and state.tail else None
        if to_read:
            _overlay(connection)
            if commits := state.tail:
                tip = insert_commits(
                    disk, connection, state.tip, commits, _TAIL_PREFIX, has_indexes=False
                )
                state = evolve(state, tip=tip, tail=())
        has_indexes = not (state.problem or to_read) and runner.will_have(
            connection, "run_places", setup.migrations[version:]
        )
        committer = Committer(
            folder, connection, state, setup.journal_bytes, has_indexes=has_indexes
        )
        resources.callback(committer.close)
        external = setup.external(state)
        if not (state.problem or to_read):
            if version < len(setup.migrations) or disk.exists(folder.journal):
                committer.check_blocks()
            if version == _FORMAT_1_SCHEMA:
                note_format_1(folder, connection, state.tail)
            runner.migrate(disk, connection, setup.migrations, version, _fill)
            if state.head is None:
                committer.start_head()
            elif disk.exists(folder.journal):
                committer.retire_journal()
            erasure.finish(folder, connection, external)
        look_ups = resources.enter_context(disk.second_connection(connection))
        blob_store = BlobStore(look_ups, committer.tail, external, setup.inline_bytes)
        return Database(
            connection,
            look_ups,
            has_indexes,
            has_indexes or has_summaries,
            unflushed,
            state,
            committer,
            external,
            blob_store,
            resources.pop_all(),
        )


def _fill(connection: Connection, tables: list[str]) -> None:
    indexes.fill(connection, tables)
    if summaries.STORED.starts in tables:
        summaries.fill(connection)


def _overlay(connection: Connection) -> None:
    """From here on, each table's name means its stored rows and those in memory."""
    tables = "SELECT table_name FROM duckdb_tables() WHERE database_name = 'store'"
    names = connection.execute(f"{tables} AND schema_name = 'main'").fetchall()
    connection.execute("USE memory")
    for (name,) in names:
        rows = f"FROM store.{identifier(name)}"
        if name in _GROWING:
            connection.execute(f"CREATE TABLE {_TAIL_PREFIX}{name} AS {rows} LIMIT 0")
            rows += f" UNION ALL FROM {_TAIL_PREFIX}{name}"
        connection.execute(f"CREATE VIEW {identifier(name)} AS {rows}")
