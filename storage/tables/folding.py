"""Moves commits into DuckDB in bulk."""

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from affidavit.storage.disk import Connection, Disk
from affidavit.storage.journal.frames import Commit
from affidavit.storage.tables.commit_rows import members
from affidavit.storage.tables.payload_rows import PayloadRow, unstored


@frozen
class Tip:
    """How far the database has come."""

    commit: int
    hash: str
    events: int
    payloads: int


def fold(
    disk: Disk, connection: Connection, tip: Tip, commits: Sequence[Commit], prefix: str = ""
) -> Tip:
    """Adds the commits that follow `tip`, all or none, to the tables with this prefix."""
    event_rows: list[tuple[Any, ...]] = []
    commit_rows = []
    position = tip.events
    for number, _, own_hash, entries, _ in commits:
        event_rows += [(at, number, *entry) for at, entry in enumerate(entries, position + 1)]
        position += len(entries)
        commit_rows.append((number, position, members(entries), own_hash))
    blobs = unstored(connection, (blob for commit in commits for blob in commit.blobs))
    payload_rows = [PayloadRow.of(at, blob) for at, blob in enumerate(blobs, tip.payloads + 1)]
    connection.execute("BEGIN")
    _append(connection, f"{prefix}events", event_rows)
    _append(connection, f"{prefix}commits", commit_rows)
    _append(connection, f"{prefix}payloads", payload_rows)
    disk.commit(connection)
    return Tip(commits[-1].number, commits[-1].hash, position, tip.payloads + len(blobs))


def _append(connection: Connection, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
    if rows:
        with connection.appender(table) as appender:
            appender.append_rows(rows)
