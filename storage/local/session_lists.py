"""Where a folder store has sessions' appends: in its database, or still in its journal."""

from collections.abc import Callable, Collection

from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.indexes import SessionAppend
from affidavit.contracts.sessions import Removal
from affidavit.storage.local.journal import JournalTail
from affidavit.storage.local.tables.erasures import CHAIN, ERASED
from affidavit.storage.local.tables.payloads import among
from affidavit.storage.sessions import SessionLists
from affidavit.storage.sql import EVENT_COLUMNS, Connection

REMOVALS = f"""
    SELECT tenant, unnest(try(from_json(
        body -> 'appends',
        '[{{"session": "VARCHAR", "start": "BIGINT", "stop": "BIGINT", "replace": "BOOLEAN"}}]'
    )), recursive := true)
    FROM events WHERE run_id = '{CHAIN}' AND kind = '{ERASED}'
"""


class FolderLists(SessionLists):
    def __init__(
        self,
        connection: Connection,
        tail: JournalTail,
        index: Callable[[Callable[[SessionAppend], bool]], str],
    ) -> None:
        """`index` gives SQL for the index's present rows, or at least for those picked."""
        super().__init__()
        self._connection, self._tail, self._index = connection, tail, index
        self._has_removals: bool | None = None

    def _indexed_length(self, tenant: str, session: str) -> int:
        rows = self._index(lambda row: row.session == session)
        query = f"SELECT max(number) + 1 FROM {rows} WHERE tenant = ? AND session = ?"
        [(indexed,)] = self._connection.execute(query, [tenant, session]).fetchall()
        return int(indexed or 0)

    def _appends(
        self, tenant: str, session: str, numbers: Collection[int]
    ) -> list[tuple[Entry | None, Entry]]:
        wanted = set(numbers)
        index = self._index(lambda row: row.session == session and row.number in wanted)
        query = f"""
            SELECT position, run_id, seq FROM {index}
            WHERE tenant = ? AND session = ? AND {among("number", numbers)}
        """
        rows = self._connection.execute(query, [tenant, session]).fetchall()
        runs = {run_id for _, run_id, _ in rows}
        entries = {e[:3]: e for run_id in runs for e in self._tail.entries(tenant, run_id)}
        stored = [position for position, *place in rows if (tenant, *place) not in entries]
        if stored:  # An append's commit has its run's previous event just before it.
            positions = among("position", {*stored, *(position - 1 for position in stored)})
            read = self._connection.execute(f"SELECT {EVENT_COLUMNS} FROM events WHERE {positions}")
            entries |= {row[:3]: Entry._make(row) for row in read.fetchall()}
        return [
            (entries.get((tenant, run_id, seq - 1)), entries[tenant, run_id, seq])
            for _, run_id, seq in rows
            if (tenant, run_id, seq) in entries
        ]

    def _removals(self, tenant: str, session: str) -> list[Removal]:
        """Erasures' events are read once, since the next erasure makes a new database."""
        connection = self._connection
        if self._has_removals is None:
            [(count,)] = connection.execute(f"CREATE TEMP TABLE removals AS {REMOVALS}").fetchall()
            self._has_removals = count > 0
        if not self._has_removals:
            return []
        query = "SELECT start, stop, replace FROM removals WHERE tenant = ? AND session = ?"
        return list(map(Removal._make, connection.execute(query, [tenant, session]).fetchall()))
