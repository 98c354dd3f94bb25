"""Checks the derived tables whose damage no read would notice against a mirror's events."""

from collections.abc import Iterator
from typing import NamedTuple

from affidavit.contracts.once.table import KEY_KINDS, Holder
from affidavit.contracts.record.events import SessionReceived
from affidavit.contracts.values.jsontext import loads
from affidavit.storage.local.session_lists import REMOVALS
from affidavit.storage.local.tables import keys, sessions
from affidavit.storage.local.tables.erasures import ERASED_RUNS
from affidavit.storage.postgres import folder_tables
from affidavit.storage.postgres.keys import CARRIED, holder_after, holder_text
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.mirror import Mirror
from affidavit.storage.sql import append_rows, one_of

_REMOVAL = "tenant, session, start, stop, replace"
_PAST = f"""
    SELECT tenant, id FROM ({sessions.SIGNALS}) WHERE received
    UNION FROM ({sessions.DISCARDED_SIGNALS})
"""


class _Table(NamedTuple):
    name: str
    columns: str
    key: str
    recorded: str
    """SQL for the rows that follow from the events."""


_TABLES = (
    _Table("session_appends", folder_tables.APPEND_COLUMNS, "position", sessions.SHARED_APPENDS),
    _Table(
        "session_signals",
        "tenant, id, position, session, name, past",
        "tenant, id",
        f"""
        SELECT tenant, id, coalesce(position, 0) AS position, session, name,
            is_past IS NOT NULL AS past
        FROM (FROM ({sessions.SIGNALS}) WHERE NOT received)
        FULL JOIN (SELECT *, true AS is_past FROM ({_PAST})) USING (tenant, id)
        """,
    ),
    _Table("session_removals", _REMOVAL, _REMOVAL, REMOVALS),
    _Table("erased_runs", "tenant, run_id", "tenant, run_id", ERASED_RUNS),
)
_RECEIVED_SINCE = "SELECT tenant, body FROM affidavit.events WHERE position > $1 AND kind = $2"
# A move carries the holders of a tenant that has dropped runs, in place of its earlier events.
_WRONG_KEYS = f"""
    WITH carried AS (
        SELECT tenant, key, max(position) AS through FROM key_events
        WHERE kind = '{CARRIED}' AND holder IS NOT NULL AND tenant IN (SELECT tenant FROM dropped)
        GROUP BY ALL
    ), recorded AS (
        SELECT tenant, key, position, run_id, kind, body
        FROM (SELECT *, try(body ->> 'key') AS key FROM events WHERE {one_of("kind", KEY_KINDS)})
        LEFT JOIN carried USING (tenant, key)
        WHERE key <> '' AND coalesce(position > through, true)
    ), indexed AS (
        SELECT tenant, key, position, run_id, kind, body
        FROM key_events ANTI JOIN dropped USING (tenant, run_id, position)
        LEFT JOIN carried USING (tenant, key)
        WHERE (position <= $end OR position > $latest)
            AND NOT (kind = '{CARRIED}' AND coalesce(position <= least(through, $end), false))
    )
    SELECT DISTINCT tenant
    FROM ((FROM recorded EXCEPT FROM indexed) UNION ALL (FROM indexed EXCEPT FROM recorded))
"""


def misindexed(link: Link, mirror: Mirror) -> list[tuple[str, str]]:
    """Each tenant and table whose rows aren't those of its events."""
    found = {(tenant, table.name) for table in _TABLES for tenant in _wrong(link, mirror, table)}
    found |= {(tenant, "key_events") for tenant in _wrong_keys(link, mirror)}
    mirror.connection.execute("DROP TABLE indexed; DROP TABLE key_events; DELETE FROM once_keys")
    return sorted(found)


def _latest(link: Link) -> int:
    """A row that was read before this, and lies past it, is no later commit's."""
    return int(link.value("SELECT position FROM affidavit.head"))


def _wrong(link: Link, mirror: Mirror, table: _Table) -> list[str]:
    connection, end = mirror.connection, mirror.tip.events
    recorded = f"SELECT {table.columns} FROM ({table.recorded})"
    connection.execute(f"CREATE OR REPLACE TABLE indexed AS {recorded} LIMIT 0")
    for rows in folder_tables.pages(link, table.name, table.columns, table.key):
        append_rows(connection, "indexed", rows)
    if "position" in table.columns:
        later = "DELETE FROM indexed WHERE position > ? AND position <= ?"
        connection.execute(later, [end, _latest(link)])
    if table.name == "session_appends":
        connection.execute("""
            DELETE FROM indexed
            WHERE (tenant, run_id, position) IN (SELECT (tenant, run_id, position) FROM dropped)
        """)
    elif table.name == "session_signals":
        for tenant, body in link.rows(_RECEIVED_SINCE, end, SessionReceived.kind):
            as_it_was = "UPDATE indexed SET past = false WHERE tenant = ? AND id = ?"
            connection.execute(as_it_was, [tenant, loads(body)["id"]])
    query = f"""
        SELECT DISTINCT tenant
        FROM (({recorded} EXCEPT FROM indexed) UNION ALL (FROM indexed EXCEPT {recorded}))
    """
    return [tenant for (tenant,) in connection.execute(query).fetchall()]


def _wrong_keys(link: Link, mirror: Mirror) -> list[str]:
    connection, end = mirror.connection, mirror.tip.events
    folder_tables.copy_keys(link, connection)
    rows = connection.execute(_WRONG_KEYS, {"end": end, "latest": _latest(link)}).fetchall()
    if wrong := [tenant for (tenant,) in rows] + [*_with_wrong_holders(mirror)]:
        return wrong
    folder_tables.fill_keys(connection, end)
    return [tenant for tenant, _ in keys.unindexed(connection)]


def _with_wrong_holders(mirror: Mirror) -> Iterator[str]:
    """A holder that a reader saved must be what the rows before it give."""
    for (tenant, _), rows in folder_tables.rows_by_key(mirror.connection, mirror.tip.events):
        holder = Holder()
        for *_, run_id, kind, body, saved in rows:
            try:
                holder = holder_after(
                    holder, run_id, kind, body, saved if kind == CARRIED else None
                )
                is_right = saved in (None, holder_text(holder))
            except (AssertionError, TypeError, ValueError):
                is_right = False
            if not is_right:
                yield tenant
                break
