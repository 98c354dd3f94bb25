"""Keeping the tables that `contracts.record.indexes` derives from events.

A flush changes them in the transaction that adds its events, so no crash, backup or erasure can
leave them behind the record. To add one, list it in `INDEXES`, and create its table in a migration.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, TypeAlias, get_args, get_type_hints

from affidavit.contracts.names import RunKey
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import RunSealed
from affidavit.contracts.record.indexes import (
    OPEN_REQUESTS,
    OPEN_RUNS,
    SESSION_APPENDS,
    SESSION_SIGNALS,
    Index,
    ended_requests,
)
from affidavit.storage.local.journal import JournalCommit
from affidavit.storage.local.tables.payloads import among
from affidavit.storage.sql import EVENT_COLUMNS, Connection, append_rows, literal, one_of

INDEXES: tuple[Index[Any], ...] = (OPEN_RUNS, OPEN_REQUESTS, SESSION_APPENDS, SESSION_SIGNALS)

Placed: TypeAlias = tuple[int, Entry]
"""An entry with its position."""
_Rows: TypeAlias = tuple[Any, ...]
_SEALED = RunSealed.kind
_KINDS = frozenset({_SEALED}).union(*(index.kinds for index in INDEXES))
_TYPES = {str: "VARCHAR", int: "BIGINT", bool: "BOOLEAN"}


def placed(commits: Iterable[JournalCommit], after: int, kinds: Collection[str]) -> list[Placed]:
    """The entries of these kinds, in commits that follow position `after`."""
    entries = chain.from_iterable(commit.entries for commit in commits)
    return [(at, entry) for at, entry in enumerate(entries, after + 1) if entry.kind in kinds]


class Changes:
    """What some events, which follow all that a table was given, do to that table."""

    def __init__(self, index: Index[Any]) -> None:
        self._index = index
        self._stored: set[Any] = set()
        self._runs: dict[RunKey, _Rows] = {}

    def add(self, events: Iterable[Placed], connection: Connection | None) -> None:
        """With no connection, the table counts as empty."""
        index, runs = self._index, self._runs
        shown: dict[RunKey, list[Placed]] = {}
        sealed = set()
        for position, entry in events:
            if entry.seq == 1:
                runs[entry[:2]] = ()
            if entry.kind == _SEALED and not index.only_grows:
                sealed.add(entry[:2])
            elif entry.kind in index.kinds:
                shown.setdefault(entry[:2], []).append((position, entry))
        if connection and not index.only_grows:
            self._load(connection, {key for key in chain(sealed, shown) if key not in runs})
        runs.update(dict.fromkeys(sealed, ()))
        for key, its_events in shown.items():
            for position, entry in () if key in sealed else its_events:
                runs[key] = index.after(runs.get(key, ()), position, entry)

    def _load(self, connection: Connection, keys: set[RunKey]) -> None:
        if not keys:
            return
        query = f"""
            SELECT * FROM {self._index.table}
            WHERE run_id IN (SELECT unnest(string_split(?, chr(10))))
        """
        self._runs.update(dict.fromkeys(keys, ()))
        for found in connection.execute(query, ["\n".join(key[1] for key in keys)]).fetchall():
            if (key := (found[0], found[1])) in keys:
                self._runs[key] += (self._index.row(*found),)
                self._stored.add(found)

    def _gone_and_new(self) -> tuple[set[int], list[Any]]:
        rows = [row for rows in self._runs.values() for row in rows]
        gone = {row[2] for row in self._stored.difference(rows)}
        return gone, [row for row in rows if row not in self._stored]

    def write(self, connection: Connection) -> None:
        gone, new = self._gone_and_new()
        if gone:
            connection.execute(f"DELETE FROM {self._index.table} WHERE {among('position', gone)}")
        append_rows(connection, self._index.table, new)

    def as_sql(self, *, with_table: bool, wanted: Callable[[Any], bool] | None = None) -> str:
        """The table as it would be after `write`, to follow a FROM.

        It may lack the rows that aren't `wanted`, since each new one is spelled out.
        """
        gone, new = self._gone_and_new()
        new = list(filter(wanted, new))
        columns = _columns(self._index.row)
        parts = []
        if with_table:
            kept = f"NOT ({among('position', gone)})" if gone else "true"
            parts.append(f"SELECT * FROM {self._index.table} WHERE {kept}")
        if new or not with_table:
            rows = literal(json.dumps([dict(zip(columns, row, strict=True)) for row in new]))
            shape = literal(json.dumps([columns]))
            parts.append(f"SELECT unnest(from_json({rows}, {shape}), recursive := true)")
        return f"({' UNION ALL '.join(parts)})"


def _columns(row: type) -> dict[str, str]:
    hints = get_type_hints(row).items()
    return {name: _TYPES[(get_args(hint) or [hint])[0]] for name, hint in hints}


def keep(connection: Connection, commits: Sequence[JournalCommit], after: int) -> None:
    """Bring every index up to date with the commits that follow position `after`."""
    events = placed(commits, after, _KINDS)
    for index in INDEXES:
        changes = Changes(index)
        changes.add(events, connection)
        changes.write(connection)


def fill(connection: Connection, tables: Collection[str]) -> None:
    """Give those of these new tables that are indexes the rows of all earlier events."""
    for index in INDEXES:
        if index.table in tables:
            from_scratch(connection, index).write(connection)
    if OPEN_REQUESTS.table in tables:
        _drop_ended_requests(connection)


def _drop_ended_requests(connection: Connection) -> None:
    connection.execute(f"""
        SELECT {EVENT_COLUMNS} FROM events SEMI JOIN open_requests USING (tenant, run_id)
        ORDER BY tenant, run_id, seq
    """)
    rows = chain.from_iterable(iter(lambda: connection.fetchmany(2048), []))
    runs = groupby(map(Entry._make, rows), lambda entry: entry[:2])
    ended = {(*run, request) for run, entries in runs for request in ended_requests([*entries])}
    found = connection.execute("SELECT position, tenant, run_id, id FROM open_requests").fetchall()
    if gone := {row[0] for row in found if row[1:] in ended}:
        connection.execute(f"DELETE FROM open_requests WHERE {among('position', gone)}")


def from_scratch(connection: Connection, index: Index[Any]) -> Changes:
    changes = Changes(index)
    for events in _stored_events(connection, index):
        changes.add(events, None)
    return changes


def _stored_events(connection: Connection, index: Index[Any]) -> Iterator[list[Placed]]:
    sealed = "false" if index.only_grows else f"kind = '{_SEALED}'"
    connection.execute(f"""
        SELECT position, {EVENT_COLUMNS} FROM events
        ANTI JOIN (SELECT tenant, run_id FROM events WHERE {sealed}) USING (tenant, run_id)
        WHERE {one_of("kind", index.kinds)} ORDER BY position
    """)
    while rows := connection.fetchmany(2048):
        yield [(row[0], Entry._make(row[1:])) for row in rows]


class TailChanges:
    """What the journal's tail does to each index. It is worked out only when one is read."""

    def __init__(self) -> None:
        self._first_commit: int | None = None
        self._known: dict[str, tuple[Changes, int, int]] = {}
        """For each table, also how many commits that covers, and their last position."""

    def of(
        self, connection: Connection, index: Index[Any], tail: Sequence[JournalCommit], after: int
    ) -> Changes:
        """The database must end at position `after`, with no flush under way."""
        # A flush needn't move `after`, since a commit may have only payloads.
        if (first := tail[0].number if tail else None) != self._first_commit:
            self._first_commit, self._known = first, {}
        changes, count, last = self._known.pop(index.table, (Changes(index), 0, after))
        later = tail[count:]
        changes.add(placed(later, last, _KINDS), connection)
        last += sum(len(commit.entries) for commit in later)
        self._known[index.table] = changes, len(tail), last
        return changes
