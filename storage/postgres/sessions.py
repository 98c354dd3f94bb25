"""Sessions' lists and signals."""

from collections.abc import Collection

from affidavit.contracts.names import RunKey
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import SessionSignalled
from affidavit.contracts.sessions import SIGNAL_CHAIN, Removal, Spans
from affidavit.storage import sessions
from affidavit.storage.conditions import Conditions
from affidavit.storage.postgres.link import Link
from affidavit.storage.sql import EVENT_COLUMNS


class _Lists(sessions.SessionLists):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def _indexed_length(self, tenant: str, session: str) -> int:
        query = """
            SELECT coalesce(max(number) + 1, 0) FROM affidavit.session_appends
            WHERE tenant = $1 AND session = $2
        """
        return int(self._link.value(query, tenant, session))

    def _removals(self, tenant: str, session: str) -> list[Removal]:
        query = """
            SELECT start, stop, replace FROM affidavit.session_removals
            WHERE tenant = $1 AND session = $2
        """
        return list(map(Removal._make, self._link.rows(query, tenant, session)))

    def _appends(
        self, tenant: str, session: str, numbers: Collection[int]
    ) -> list[tuple[Entry | None, Entry]]:
        query = f"""
            SELECT found.*, found.seq = append.seq
            FROM affidavit.session_appends AS append, LATERAL (
                SELECT {EVENT_COLUMNS} FROM affidavit.events
                WHERE tenant = append.tenant AND run_id = append.run_id
                    AND seq BETWEEN append.seq - 1 AND append.seq
                ORDER BY seq
            ) AS found
            WHERE append.tenant = $1 AND session = $2 AND number = ANY($3::bigint[])
        """
        rows = self._link.rows(query, tenant, session, [*numbers])
        entries = {row[1:3]: Entry._make(row[:-1]) for row in rows}
        return [(entries.get((r[1], r[2] - 1)), entries[r[1:3]]) for r in rows if r[-1]]


class SessionQueries:
    """The part of `Queries` that is about sessions."""

    _link: Link

    def session_length(self, tenant: str, session: str) -> int:
        return _Lists(self._link).length(tenant, session)

    def latest_appends(
        self, tenant: str, session: str, last: int | None, length: int | None
    ) -> tuple[Entry, ...]:
        return _Lists(self._link).latest(tenant, session, last, length)

    def appends_at(self, tenant: str, session: str, spans: Spans) -> tuple[Entry, ...]:
        return _Lists(self._link).at(tenant, session, spans)

    def signal_entry(self, tenant: str, signal: SessionSignalled, at_us: int) -> Entry | None:
        query = """
            SELECT EXISTS (SELECT FROM affidavit.session_signals WHERE tenant = $1 AND id = $3), (
                SELECT count(*) FROM affidavit.session_signals
                WHERE tenant = $1 AND session = $2 AND NOT past
            )
        """
        [(is_known, kept)] = self._link.rows(query, tenant, signal.session, signal.id)
        return None if is_known else sessions.signal_entry(tenant, signal, at_us, kept)

    def unreceived_signals(self, tenant: str, session: str) -> tuple[Entry, ...]:
        query = f"""
            SELECT found.* FROM affidavit.session_signals AS signal LEFT JOIN LATERAL (
                SELECT {EVENT_COLUMNS} FROM affidavit.events
                WHERE tenant = $1 AND run_id = $3 || id AND seq = 1
            ) AS found ON true
            WHERE signal.tenant = $1 AND session = $2 AND NOT past ORDER BY position
        """
        rows = self._link.rows(query, tenant, session, SIGNAL_CHAIN)
        entries = (Entry._make(row) if row[0] else None for row in rows)
        return tuple(sessions.checked_signal(entry, tenant, session) for entry in entries)

    def awaiting_signals(
        self, tenants: tuple[str, ...] | None, session: str | None, now_us: int
    ) -> tuple[RunKey, ...]:
        where = Conditions()
        where.one_of("tenant", tenants)
        where.add("session = {}", session)
        where.add("coalesce(due_us > {}, true)", now_us)
        query = f"""
            SELECT tenant, run_id FROM affidavit.session_signals AS sent
            JOIN affidavit.open_runs USING (tenant, session)
            JOIN affidavit.open_requests AS request USING (tenant, run_id)
            WHERE {where} AND NOT past AND paused AND sent.position > queued AND name = signal
            GROUP BY tenant, run_id ORDER BY min(request.position)
        """
        return tuple(self._link.rows(query, *where.values))
