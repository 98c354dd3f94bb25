"""The signals that were sent to sessions. Each is the one event of a chain of its own."""

from collections.abc import Callable, Collection
from typing import Any

from affidavit.contracts.names import RunKey
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import SessionSignalled
from affidavit.contracts.record.indexes import OPEN_REQUESTS, OPEN_RUNS, SESSION_SIGNALS, Index
from affidavit.storage.local.journal import JournalTail
from affidavit.storage.local.tables.payloads import among
from affidavit.storage.local.tables.sessions import DISCARDED_SIGNALS
from affidavit.storage.sessions import checked_signal, signal_entry
from affidavit.storage.sql import EVENT_COLUMNS, Connection, literal, one_of


class SessionSignals:
    def __init__(
        self, connection: Connection, tail: JournalTail, indexed: Callable[[Index[Any]], str]
    ) -> None:
        """`indexed` gives SQL for an index's rows as of the last commit."""
        self._connection, self._tail, self._indexed = connection, tail, indexed
        self._has_any: bool | None = None

    def entry_for(self, tenant: str, signal: SessionSignalled, at_us: int) -> Entry | None:
        """The entry to commit, or `None` if the session has had that signal."""
        self._are_there_any()
        self._has_any = True
        every = self._indexed(SESSION_SIGNALS)
        query = f"""
            SELECT (SELECT count(*) FROM {every} WHERE tenant = $1 AND id = $3),
                (SELECT count(*) FROM ({self._unreceived()}) WHERE tenant = $1 AND session = $2)
        """
        values = [tenant, signal.session, signal.id]
        [(known, kept)] = self._connection.execute(query, values).fetchall()
        return None if known else signal_entry(tenant, signal, at_us, kept)

    def unreceived(self, tenant: str, session: str) -> tuple[Entry, ...]:
        if not self._are_there_any():
            return ()
        query = f"""
            SELECT position, run_id FROM ({self._unreceived()})
            WHERE tenant = ? AND session = ? ORDER BY position
        """
        rows = self._connection.execute(query, [tenant, session]).fetchall()
        found = {e.run_id: e for _, chain in rows for e in self._tail.entries(tenant, chain)}
        if stored := [position for position, chain in rows if chain not in found]:
            query = f"SELECT {EVENT_COLUMNS} FROM events WHERE {among('position', stored)}"
            found |= {r[1]: Entry._make(r) for r in self._connection.execute(query).fetchall()}
        return tuple(checked_signal(found.get(chain), tenant, session) for _, chain in rows)

    def awaited(
        self, tenants: Collection[str] | None, session: str | None, now_us: int
    ) -> tuple[RunKey, ...]:
        if not self._are_there_any():
            return ()
        waits = f"""
            SELECT tenant, run_id, session, queued, signal, requests.position
            FROM {self._indexed(OPEN_RUNS)}
            JOIN {self._indexed(OPEN_REQUESTS)} requests USING (tenant, run_id)
            WHERE paused AND coalesce(due_us > {now_us:d}, true)
                AND signal IS NOT NULL AND queued IS NOT NULL
                AND {one_of("tenant", tenants)}
                AND {"true" if session is None else f"session = {literal(session)}"}
        """
        [(since,)] = self._connection.execute(f"SELECT min(queued) FROM ({waits})").fetchall()
        if since is None:
            return ()
        query = f"""
            SELECT tenant, waits.run_id
            FROM ({waits}) waits JOIN ({self._unreceived(since)}) signals USING (tenant, session)
            WHERE signals.name = waits.signal AND signals.position > waits.queued
            GROUP BY ALL ORDER BY min(waits.position)
        """
        return tuple(self._connection.execute(query).fetchall())

    def _unreceived(self, since: int = 0) -> str:
        """Of those sent after that position. A receipt follows its signal, so none is missed."""
        return f"""
            WITH signals AS (FROM {self._indexed(SESSION_SIGNALS)} WHERE position > {since:d})
            FROM signals
            ANTI JOIN (SELECT tenant, id FROM signals WHERE received) USING (tenant, id)
            ANTI JOIN discarded_signals USING (tenant, id)
        """

    def _are_there_any(self) -> bool:
        """Erasures' events are read once, since the next erasure makes a new database."""
        if self._has_any is None:
            self._connection.execute(f"CREATE TEMP TABLE discarded_signals AS {DISCARDED_SIGNALS}")
            query = f"SELECT 1 FROM {self._indexed(SESSION_SIGNALS)} LIMIT 1"
            self._has_any = bool(self._connection.execute(query).fetchall())
        return self._has_any
