"""Copies of the database, for backups, erasures and users' SQL.

Each is a new database written from the open one. Its file is never copied.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from attrs import evolve

from affidavit.contracts.payloads import ref_of
from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Disk
from affidavit.storage.local.folder import Folder, Head
from affidavit.storage.local.journal import JournalCommit
from affidavit.storage.local.tables import payloads
from affidavit.storage.local.tables.commits import Tip, insert_commits
from affidavit.storage.migrations import runner
from affidavit.storage.payload_stores import PayloadFiles
from affidavit.storage.protocols import PayloadStore
from affidavit.storage.sql import EVENT_COLUMNS, Connection, identifier, literal
from affidavit.storage.user_sql import EVENTS_FILE


@contextmanager
def attached(connection: Connection, path: Path) -> Iterator[None]:
    """A new database as the catalog `draft`. It is whole and durable if the block succeeds."""
    connection.execute(f"ATTACH {literal(path)} AS draft")
    try:
        yield
        connection.execute("CHECKPOINT draft")
    finally:
        connection.execute("DETACH draft")


def copy_database(connection: Connection, **conditions: str) -> None:
    """Copy every table into `draft`, users' own too. `conditions` pick rows of ours, by table."""
    connection.execute("COPY FROM DATABASE store TO draft (SCHEMA)")
    # In the order of their making, so that a foreign key finds its rows.
    tables = """
        SELECT schema_name, table_name FROM duckdb_tables()
        WHERE database_name = 'draft' ORDER BY table_oid
    """
    for names in connection.execute(tables).fetchall():
        table = ".".join(map(identifier, names))
        where = conditions.get(names[1], "true") if names[0] == "main" else "true"
        connection.execute(f"INSERT INTO draft.{table} FROM store.{table} WHERE {where}")


class Unflushed(NamedTuple):
    """The commits that a store which is only read has in its journal, and the tip before them."""

    tip: Tip
    commits: Sequence[JournalCommit]


def _flush_into_draft(disk: Disk, connection: Connection, unflushed: Unflushed) -> None:
    """As the store would have, so that the copy's keys, quotas and indexes have them too."""
    has_indexes = runner.will_have(connection, "run_places", ())
    with disk.second_connection(connection) as draft:
        draft.execute("USE draft")
        insert_commits(disk, draft, *unflushed, has_indexes=has_indexes)


def backup_head(store_id: str, tip: Tip) -> Head:
    """It doubts all that may have come later, for every tenant."""
    closed = Head(store_id, tip.commit, tip.hash, tip.payloads, journal=False)
    return evolve(closed, backup=tip.events, backup_id=uuid4().hex)


def back_up(
    source: Folder,
    connection: Connection,
    external: PayloadStore,
    head: Head,
    target: Path,
    unflushed: Unflushed | None = None,
) -> None:
    check_place(source, target, "a backup")
    with new_folder(source, connection, external, head, target, "backup", unflushed):
        pass


@contextmanager
def new_folder(
    source: Folder,
    connection: Connection,
    external: PayloadStore | None,
    head: Head,
    target: Path,
    purpose: str,
    unflushed: Unflushed | None = None,
) -> Iterator[Path]:
    """A copy that gets its head, and then its name, only once the block has succeeded.

    With no `external`, it gets no payload files.
    """
    disk = source.disk
    copy = Folder(target.with_name(f".partial-{purpose}-{uuid4().hex}"), disk)
    try:
        disk.make_folder(copy.path)
        with attached(connection, copy.database):
            copy_database(connection)
            if unflushed is not None:
                _flush_into_draft(disk, connection, unflushed)
        if external is not None:
            _copy_blobs(connection, external, PayloadFiles(copy.payloads, disk))
        if disk.exists(source.notices):
            disk.replace(copy.notices, disk.read(source.notices))
        yield copy.path
        disk.replace(copy.head, head.encode())
        # Renaming a folder replaces nothing but an empty one, whatever has appeared meanwhile.
        disk.rename(copy.path, target)
    finally:
        shutil.rmtree(copy.path, ignore_errors=True)


def check_place(source: Folder, target: Path, what: str) -> None:
    if os.path.lexists(target):
        raise Refusal(
            "file.exists", f"{target} exists, and {what} never overwrites. Name a new folder."
        )
    if Path(os.path.realpath(target)).is_relative_to(source.path.resolve()):
        raise Refusal(
            "option.invalid", f"{target} is inside the store. Name a folder somewhere else."
        )


def _copy_blobs(connection: Connection, external: PayloadStore, files: PayloadFiles) -> None:
    """Also from a payload store of the user's, so that the copy needs nothing else."""
    for tenant in payloads.tenants(connection):
        for refs in payloads.external_batches(connection, tenant):
            found = external.get(tenant, refs)
            if wrong := [ref for ref in refs if ref not in found or ref_of(found[ref]) != ref]:
                raise Refusal(
                    "payload.corrupt" if wrong[0] in found else "payload.missing",
                    "No backup was made, because a payload is missing from the payload store or "
                    "no longer matches its hash. Open the store with the payload_store that it "
                    "was written with, or audit it.",
                )
            files.put(tenant, found)


def copy_events(connection: Connection, tenant: str, scratch: Path) -> None:
    """Leaves out the positions and commit numbers, whose gaps would show other tenants' work."""
    # A holder that died in the middle of this has left its part of the copy.
    for left in scratch.glob(f"{EVENTS_FILE}*"):
        left.unlink()
    with attached(connection, scratch / EVENTS_FILE):
        connection.execute(
            f"""
            CREATE TABLE draft.events AS
            SELECT row_number() OVER () AS position, {EVENT_COLUMNS} FROM events WHERE tenant = ?
            """,
            [tenant],
        )
