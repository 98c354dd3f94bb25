"""What erasure, audit and a new holder ask about sessions. These read events, and no index."""

from collections.abc import Collection, Mapping
from itertools import groupby
from operator import itemgetter

from affidavit.contracts.record.indexes import SESSION_APPENDS, SESSION_SIGNALS
from affidavit.contracts.sessions import Removal, joined
from affidavit.storage.local.tables.erasures import CHAIN, ERASED
from affidavit.storage.sql import Connection

SHARED_APPENDS = """
    SELECT position, tenant, run_id, seq, try(body ->> 'session') AS session,
        try((body ->> 'number')::BIGINT) AS number,
        coalesce(try(body ->> 'replace'), '') = 'true' AS replace
    FROM events WHERE kind = 'session.appended' AND try(body ->> 'private') IS NULL
"""
DISCARDED_SIGNALS = f"""
    SELECT tenant, unnest(try(body ->> '$.signals[*]')) AS id FROM events
    WHERE run_id = '{CHAIN}' AND kind = '{ERASED}'
"""
"""Those that were erased, or whose receivers were dropped."""
SIGNALS = """
    SELECT position, tenant, run_id, try(body ->> 'id') AS id, try(body ->> 'session') AS session,
        try(body ->> 'name') AS name, kind = 'session.received' AS received
    FROM events WHERE kind IN ('session.signalled', 'session.received')
"""


def read_by_open_runs(connection: Connection, tenant: str) -> list[tuple[str, str]]:
    """Each run with an open one that has read its items, or descends from one that has."""
    query = f"""
        WITH RECURSIVE open AS (
            SELECT run_id FROM events WHERE tenant = $tenant AND kind = 'run.started'
            EXCEPT
            SELECT run_id FROM events
            WHERE tenant = $tenant AND kind IN ('run.sealed', 'run.replays', 'run.samples')
        ), parents AS MATERIALIZED (
            SELECT run_id, try(body ->> 'parent') AS parent FROM events
            WHERE tenant = $tenant AND kind = 'run.started'
        ), readers(run_id, holder) AS (
            SELECT run_id, run_id FROM open
            UNION
            SELECT parent, holder FROM parents JOIN readers USING (run_id) WHERE parent IS NOT NULL
        ), reads AS (
            SELECT holder, try(body ->> 'session') AS session,
                unnest(try((body -> 'spans')::BIGINT[][])) AS span
            FROM events JOIN readers USING (run_id)
            WHERE tenant = $tenant AND kind = 'session.read'
        )
        SELECT DISTINCT run_id, holder FROM ({SHARED_APPENDS}) JOIN reads USING (session)
        WHERE tenant = $tenant AND number >= span[1] AND number < span[2]
    """
    return connection.execute(query, {"tenant": tenant}).fetchall()


def removals_of(connection: Connection, tenant: str, runs: str) -> list[Mapping[str, object]]:
    """What an erasure's event says of the appends of `runs`, which is a query."""
    query = f"""
        SELECT session, number, replace FROM ({SHARED_APPENDS})
        WHERE tenant = ? AND run_id IN ({runs}) ORDER BY session
    """
    by_session = groupby(connection.execute(query, [tenant]).fetchall(), itemgetter(0))
    return [
        {"session": session, **removal._asdict()}
        for session, rows in by_session
        for removal in joined(Removal(number, number + 1, replace) for _, number, replace in rows)
    ]


def queued(connection: Connection, keys: Collection[tuple[str, str]]) -> list[tuple[str, str, str]]:
    """The tenant, id and session of each of these runs that has one, as they last queued."""
    query = """
        SELECT tenant, run_id, arg_max(body, position) ->> 'session' FROM events
        WHERE kind = 'session.queued' AND run_id IN (SELECT unnest(?::VARCHAR[]))
        GROUP BY tenant, run_id ORDER BY max(position)
    """
    rows = connection.execute(query, [[run_id for _, run_id in keys]]).fetchall()
    return [row for row in rows if row[:2] in keys]


def misindexed(connection: Connection) -> list[tuple[str, str]]:
    """Each tenant and index of sessions whose rows aren't those of its events.

    A read can't tell that some are missing, such as the last ones, so an audit does.
    """
    found: list[tuple[str, str]] = []
    for index, events in ((SESSION_APPENDS, SHARED_APPENDS), (SESSION_SIGNALS, SIGNALS)):
        columns = ", ".join(index.row._fields)
        query = f"""
            WITH recorded AS (SELECT {columns} FROM ({events})),
            indexed AS (SELECT {columns} FROM {index.table} ANTI JOIN dropped USING (position))
            SELECT DISTINCT tenant, '{index.table}'
            FROM ((FROM recorded EXCEPT FROM indexed) UNION ALL (FROM indexed EXCEPT FROM recorded))
            ORDER BY ALL
        """
        found += connection.execute(query).fetchall()
    return found
