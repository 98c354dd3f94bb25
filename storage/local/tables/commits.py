"""The table `commits`, and moving commits from the journal into DuckDB in bulk."""

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from affidavit.storage.disk import Disk
from affidavit.storage.entry_lines import members
from affidavit.storage.local.journal import JournalCommit
from affidavit.storage.local.tables import indexes, keys, places, quotas, summaries
from affidavit.storage.local.tables.payloads import PayloadRow, unstored
from affidavit.storage.sql import Connection, append_rows


def commit_hashes(connection: Connection, number: int) -> list[str]:
    rows = connection.execute("SELECT hash FROM commits WHERE number = ?", [number]).fetchall()
    return [found for (found,) in rows]


@frozen
class Tip:
    """The database's last commit, and the positions of its last event and payload row."""

    commit: int
    hash: str
    events: int
    payloads: int


def insert_commits(
    disk: Disk,
    connection: Connection,
    tip: Tip,
    commits: Sequence[JournalCommit],
    prefix: str = "",
    *,
    has_indexes: bool,
) -> Tip:
    """Adds the commits that follow `tip`, all or none, to the tables with this prefix."""
    if not commits:
        return tip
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
    append_rows(connection, f"{prefix}events", event_rows)
    append_rows(connection, f"{prefix}commits", commit_rows)
    append_rows(connection, f"{prefix}payloads", payload_rows)
    if has_indexes:
        new_payloads = range(tip.payloads + 1, tip.payloads + len(blobs) + 1)
        append_rows(connection, "run_places", places.rows_for(event_rows, new_payloads))
        summaries.keep(connection, commits, tip.events)
        indexes.keep(connection, commits, tip.events)
        quotas.keep(connection, commits)
        keys.keep(connection, commits)
    disk.commit(connection)
    return Tip(commits[-1].number, commits[-1].hash, position, tip.payloads + len(blobs))
