"""The table `once_keys`, which a flush keeps by the rule in `contracts.once.table`.

Rows are only added, and a key's latest counts. No erasure or drop takes one.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from attrs import astuple

from affidavit.contracts.once.table import KEY_KINDS, Holder, key_after, reusers_of
from affidavit.contracts.record.chain import Entry, read_event
from affidavit.contracts.record.events import KeyChanged, KeyClaimed
from affidavit.contracts.refusals import Refusal
from affidavit.storage.local.journal import JournalCommit
from affidavit.storage.sql import Connection, append_rows, one_of

Key: TypeAlias = tuple[str, str]
"""A tenant and a key's hash."""
_KeyEvent: TypeAlias = tuple[Key, str, KeyClaimed | KeyChanged]


def _prefix(key: str) -> int:
    """What the table is indexed by."""
    return int(key[:15], 16)


def _events(commits: Iterable[JournalCommit]) -> list[_KeyEvent]:
    found: list[_KeyEvent] = []
    for commit in commits:
        for entry in commit.entries:
            if entry.kind in KEY_KINDS:
                with suppress(Refusal, ValueError):  # A malformed one must not stop the store.
                    event = read_event(entry)
                    assert isinstance(event, KeyClaimed | KeyChanged)
                    _prefix(event.key)
                    found.append(((entry.tenant, event.key), entry.run_id, event))
    return found


def row_of(key: Key, version: int, holder: Holder) -> tuple[object, ...]:
    return _prefix(key[1]), *key, version, *astuple(holder)


def stored(connection: Connection, keys: Collection[Key]) -> dict[Key, tuple[int, Holder]]:
    """Each key's latest row, with its version."""
    found = dict.fromkeys(keys, (0, Holder()))
    if prefixes := {_prefix(key) for _, key in keys}:
        query = f"FROM once_keys WHERE prefix IN ({', '.join(map(str, prefixes))})"
        for _, tenant, key, version, *row in connection.execute(query).fetchall():
            if (tenant, key) in found and version > found[tenant, key][0]:
                found[tenant, key] = version, Holder(*row)
    return found


def keep(connection: Connection, commits: Sequence[JournalCommit]) -> None:
    if not (events := _events(commits)):
        return
    latest = stored(connection, {key for key, _, _ in events})
    rows: dict[tuple[Key, int], Holder] = {}
    for key, run_id, event in events:
        version, row = latest[key]
        if (after := key_after(row, run_id, event)) != row:
            # Of this flush's earlier rows, only those of writes are kept, for the audit.
            if row.result is None:
                rows.pop((key, version), None)
            latest[key], rows[key, version + 1] = (version + 1, after), after
    new = [row_of(key, version, row) for (key, version), row in rows.items()]
    append_rows(connection, "once_keys", new)


def reusers(connection: Connection, tenant: str, key: str) -> tuple[str, ...]:
    query = f"""
        SELECT {", ".join(Entry._fields)} FROM events
        WHERE tenant = ? AND {one_of("kind", KEY_KINDS)} AND try(body ->> 'key') = ?
        ORDER BY position
    """
    entries = map(Entry._make, connection.execute(query, [tenant, key]).fetchall())
    return reusers_of((entry.run_id, read_event(entry)) for entry in entries)


def unindexed(connection: Connection) -> list[tuple[str, str]]:
    """Each tenant that has recorded a write whose key's row is gone, with this table's name."""
    query = f"""
        SELECT DISTINCT tenant, 'once_keys' FROM (
            SELECT tenant, try(body ->> 'key') AS key, run_id AS writer,
                try(body ->> 'result') AS result
            FROM events WHERE kind = '{KeyChanged.kind}'
        ) ANTI JOIN once_keys USING (tenant, key, writer, result)
        WHERE result IS NOT NULL ORDER BY ALL
    """
    return connection.execute(query).fetchall()


class TailKeys:
    """The rows of the keys that the journal's tail has events of. It grows no larger than that."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._first_commit: int | None = None
        self._commits = 0
        self._rows: dict[Key, Holder] = {}

    def holders(self, tail: Sequence[JournalCommit], keys: Collection[Key]) -> dict[Key, Holder]:
        """The database must end where `tail` begins, with no flush under way."""
        if (first := tail[0].number if tail else None) != self._first_commit:
            self._first_commit, self._commits, self._rows = first, 0, {}
        events, rows = _events(tail[self._commits :]), self._rows
        unread = {key for key in (*keys, *(event[0] for event in events)) if key not in rows}
        read = {key: row for key, (_, row) in stored(self._connection, unread).items()}
        for key, run_id, event in events:
            rows[key] = key_after(rows.get(key) or read[key], run_id, event)
        self._commits = len(tail)
        return {key: rows.get(key) or read[key] for key in keys}
