"""Connects to a locked folder's database, and recovers whatever was left unfinished."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from attrs import evolve, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.storage import failures
from affidavit.storage.disk import Connection, identifier
from affidavit.storage.local.commits import Committer
from affidavit.storage.local.custody import (
    LARGEST_INLINE_BYTES,
    Custody,
    WithEarlier,
    note_format_1,
    of_format_1,
)
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.integrity import Survey, survey
from affidavit.storage.local.maintenance import erasure
from affidavit.storage.local.migrations import runner
from affidavit.storage.local.tables.commits import fold
from affidavit.storage.payloads.protocol import PayloadStore
from affidavit.storage.payloads.spool import Spool
from affidavit.storage.payloads.stores import FolderPayloadStore, PayloadFiles

UNFOLDED = "unfolded_"
"""How the names of the tables in memory begin."""
_GROWING = ("events", "commits", "payloads")


def overlay(connection: Connection) -> None:
    """From here on, each table's name means its stored rows and those in memory."""
    tables = "SELECT table_name FROM duckdb_tables() WHERE database_name = 'store'"
    names = connection.execute(f"{tables} AND schema_name = 'main'").fetchall()
    connection.execute("USE memory")
    for (name,) in names:
        rows = f"FROM store.{identifier(name)}"
        if name in _GROWING:
            connection.execute(f"CREATE TABLE {UNFOLDED}{name} AS {rows} LIMIT 0")
            rows += f" UNION ALL FROM {UNFOLDED}{name}"
        connection.execute(f"CREATE VIEW {identifier(name)} AS {rows}")


_FORMAT_1_SCHEMA = 2


@frozen
class Setup:
    folder: Folder
    migrations: Sequence[str]
    journal_bytes: int
    payload_store: PayloadStore | None

    @property
    def inline_bytes(self) -> int:
        return LARGEST_INLINE_BYTES if self.payload_store is None else 0

    def external(self, found: Survey) -> PayloadStore:
        folder, given = self.folder, self.payload_store
        local = PayloadFiles(folder.payloads, folder.disk)
        if given is None:
            return local
        backup_id = found.head.backup_id if found.head else None
        own = given.for_store(backup_id or found.store_id) if hasattr(given, "for_store") else given
        kind = type(own).__name__
        if backup_id:
            own = WithEarlier(own, local, local.list)
        elif isinstance(given, FolderPayloadStore):
            own = WithEarlier(own, given, partial(of_format_1, folder, given))
        return Spool(own, PayloadFiles(folder.spool, folder.disk), kind)


@frozen
class Database:
    """All that belongs to one database file. An erasure replaces the file, and so all of this."""

    connection: Connection
    found: Survey
    committer: Committer
    external: PayloadStore
    custody: Custody
    resources: ExitStack


def open_as_it_allows(setup: Setup) -> tuple[Database, Refusal | None]:
    """On a disk that is full or read-only, it opens to be read, and this says why."""
    folder = setup.folder
    try:
        with failures.refusing(folder.path, failures.write_refusal):
            folder.check_writable()
            return open_database(setup), None
    except Refusal as refusal:
        if refusal.code in failures.OF_THE_DISK and folder.has_store():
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
            found = survey(folder, connection, head)
        if to_read:
            overlay(connection)
            if commits := found.unfolded:
                tip = fold(disk, connection, found.tip, commits, UNFOLDED)
                found = evolve(found, tip=tip, unfolded=())
        committer = Committer(folder, connection, found, setup.journal_bytes)
        resources.callback(committer.release)
        external = setup.external(found)
        if not (found.unfit or to_read):
            if version < len(setup.migrations) or disk.exists(folder.journal):
                committer.check_blocks()
            if version == _FORMAT_1_SCHEMA:
                note_format_1(folder, connection, found.unfolded)
            runner.migrate(disk, connection, setup.migrations, version)
            if found.head is None:
                committer.start_head()
            elif disk.exists(folder.journal):
                committer.retire_journal()
            erasure.finish(folder, connection, external)
        custody = Custody(connection, committer.unfolded, external, setup.inline_bytes)
        return Database(connection, found, committer, external, custody, resources.pop_all())
