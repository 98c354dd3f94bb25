"""Adding up the table `run_charges`."""

from affidavit.contracts.summaries.charges import AMOUNTS, unread_event
from affidavit.contracts.summaries.spending import (
    LABEL,
    Spending,
    SpendingSelection,
    checked_grouping,
    spending_of,
)
from affidavit.storage.local.tables import erasures
from affidavit.storage.local.tables.runs import label_value
from affidavit.storage.local.tables.summaries import SUMS, Tables
from affidavit.storage.sql import Connection, literal, one_of

_COLUMNS = {"flow": "flow", "tool": "tool", "model": "model", "run": "run_id"}


def spending(
    connection: Connection, tables: Tables, tenant: str, wanted: SpendingSelection
) -> Spending:
    since_us, until_us = wanted.period_us
    calls = f"""
        FROM {tables.charges} JOIN {tables.starts} USING (started)
        WHERE tenant = {literal(tenant)} AND sent_us >= {since_us:d} AND sent_us < {until_us:d}
    """
    query = f"SELECT run_id, unread {calls} AND unread IS NOT NULL ORDER BY ALL LIMIT 1"
    for run_id, seq in connection.execute(query).fetchall():
        raise unread_event(run_id, seq)
    only = [(LABEL + key, value) for key, value in wanted.runs.labels]
    conditions = [one_of("mode", wanted.modes)] + [
        _column(by) + (" IS NULL" if key is None else f" = {literal(key)}")
        for by, key in (*only, *filter(None, [wanted.within]))
    ]
    if wanted.runs.flow is not None:
        conditions.append(f"flow = {literal(wanted.runs.flow)}")
    calls = " AND ".join([calls, *conditions])
    limit = "" if wanted.limit is None else f"LIMIT {wanted.limit:d}"
    amounts, order = ", ".join(AMOUNTS), "usd DESC, tokens DESC, calls DESC, key"
    # Runs are grouped by number, which is quicker, and equal ones come newest first.
    key, name, named = _column(wanted.by), "key", ""
    if wanted.by == "run":
        key, name, named = "-started", "run_id", f"JOIN {tables.starts} ON started = -key"
    query = f"""
        WITH groups AS MATERIALIZED (
            FROM (SELECT {key} AS key, {SUMS} {calls} GROUP BY 1) WHERE calls > 0
        ), page AS (
            FROM groups ORDER BY {order} NULLS FIRST {limit} OFFSET {wanted.offset:d}
        )
        FROM (
            SELECT count(*) AS count, NULL AS key, NULL AS name, {SUMS} FROM groups
            UNION ALL SELECT NULL, key, {name}, {amounts} FROM page {named}
        ) ORDER BY count NULLS LAST, {order} NULLS FIRST
    """
    total, *groups = connection.execute(query).fetchall()
    dropped = _dropped_since(connection, tenant, since_us)
    return spending_of(wanted.by, (total[0], *total[3:]), (row[2:] for row in groups), dropped)


def _column(by: str) -> str:
    return _COLUMNS.get(by) or label_value(checked_grouping(by).removeprefix(LABEL))


def _dropped_since(connection: Connection, tenant: str, since_us: int) -> int:
    if not connection.execute("FROM dropped LIMIT 1").fetchall():
        return 0
    query = """
        SELECT coalesce(sum(try(json_array_length(body, 'runs'))), 0) FROM events
        WHERE run_id = ? AND kind = ? AND tenant = ? AND at_us >= ?
            AND try(body ->> 'archive') IS NOT NULL
    """
    values = [erasures.CHAIN, erasures.ERASED, tenant, since_us]
    [(count,)] = connection.execute(query, values).fetchall()
    return int(count)
