"""Listing runs, newest first, and counting them."""

from collections.abc import Collection
from typing import Any

from attrs import frozen

from affidavit.contracts.summaries.listings import (
    MOST_NAMES,
    Names,
    Selection,
    unknown_start,
)
from affidavit.contracts.vocabulary import LINKED_MODES, Status
from affidavit.storage.sql import Connection, has_labels, one_of

_FIRST_WINDOW_EVENTS = 20_000


@frozen
class RunFilter:
    tenant: str
    selection: Selection
    running: Collection[str]
    open_runs: str


def run_ids(
    connection: Connection, wanted: RunFilter, end: int, before: str | None, limit: int | None
) -> list[str]:
    """It looks back from `end` in widening windows, to read little."""
    high = end + 1 if before is None else _start_of(connection, wanted.tenant, before)
    if limit is None:
        return _started_between(connection, wanted, 0, high, None)
    found: list[str] = []
    width = _FIRST_WINDOW_EVENTS
    while high > 1 and len(found) < limit:
        found += _started_between(connection, wanted, high - width, high, limit - len(found))
        high, width = high - width, width * 8
    return found


def _start_of(connection: Connection, tenant: str, run_id: str) -> int:
    query = "SELECT position FROM events WHERE run_id = ? AND tenant = ? AND kind = 'run.started'"
    for (position,) in connection.execute(query, [run_id, tenant]).fetchall():
        return int(position)
    raise unknown_start(run_id)


def _started_between(
    connection: Connection, runs: RunFilter, low: int, high: int, limit: int | None
) -> list[str]:
    wanted = runs.selection
    values: dict[str, Any] = {"tenant": runs.tenant, "low": low, "high": high, "most": limit}
    mode = "coalesce(try(body ->> 'mode'), '')"
    conditions = [
        f"list_contains($modes, {mode})" if wanted.modes else f"NOT {one_of(mode, LINKED_MODES)}"
    ]
    if wanted.modes:
        values["modes"] = list(map(str, wanted.modes))
    if wanted.prefix:
        conditions.append("starts_with(run_id, $prefix)")
        values["prefix"] = wanted.prefix
    if wanted.flow is not None:
        conditions.append("try(body ->> '$.flow.name') = $flow")
        values["flow"] = wanted.flow
    if wanted.session is not None:
        conditions.append("try(body ->> 'session') = $session")
        values["session"] = wanted.session
    if wanted.labels:
        conditions.append(has_labels(wanted.labels))
    for name, test, at_us in (("since", ">=", wanted.since_us), ("until", "<", wanted.until_us)):
        if at_us is not None:
            conditions.append(f"at_us {test} ${name}")
            values[name] = at_us
    if wanted.due_by_us is not None:
        due = f"SELECT started FROM {runs.open_runs} WHERE due_us <= {wanted.due_by_us:d}"
        conditions.append(f"position IN ({due})")
    if wanted.statuses:
        only_open = not any(Status(status).sealed for status in wanted.statuses)
        conditions.append(_AMONG_THE_OPEN if only_open else f"run_id IN ({_WITH_STATUS})")
        values |= {"statuses": list(map(str, wanted.statuses)), "running": list(runs.running)}
    query = f"""
        SELECT run_id FROM events
        WHERE kind = 'run.started' AND tenant = $tenant AND position >= $low AND position < $high
            AND {" AND ".join(conditions)}
        ORDER BY position DESC LIMIT $most
    """
    return [run_id for (run_id,) in connection.execute(query, values).fetchall()]


_WITH_STATUS = """
    SELECT run_id FROM (
        SELECT run_id, arg_max_null(
            CASE WHEN kind IN ('run.paused', 'run.sealed') THEN try(body ->> 'status') END, seq
        ) AS status
        FROM events
        WHERE kind IN ('run.started', 'run.resumed', 'run.paused', 'run.sealed')
            AND tenant = $tenant AND position >= $low
        GROUP BY run_id
    )
    WHERE list_contains($statuses, coalesce(
        status, if(run_id IN (SELECT unnest($running::VARCHAR[])), 'running', 'interrupted')
    ))
"""

# Few runs are open, and telling which needs no body to be read.
_AMONG_THE_OPEN = """
    position IN (
        WITH open AS (
            SELECT run_id, min(position) AS first, max(position) AS last,
                arg_max(kind, seq) AS last_kind
            FROM events
            WHERE kind IN ('run.started', 'run.resumed', 'run.paused', 'run.sealed')
                AND tenant = $tenant AND position >= $low
            GROUP BY run_id HAVING last_kind <> 'run.sealed'
        ), paused AS (
            SELECT position AS last, try(body ->> 'status') AS status FROM events
            WHERE kind = 'run.paused' AND position >= $low
        )
        SELECT first FROM open LEFT JOIN paused USING (last)
        WHERE list_contains($statuses, coalesce(
            status, if(run_id IN (SELECT unnest($running::VARCHAR[])), 'running', 'interrupted')
        ))
    )
"""


def names(connection: Connection, tenant: str) -> Names:
    def distinct(name: str) -> tuple[str, ...]:
        query = f"""
            SELECT DISTINCT name
            FROM (SELECT {name} AS name FROM events WHERE kind = 'run.started' AND tenant = ?)
            WHERE name IS NOT NULL ORDER BY name LIMIT {MOST_NAMES}
        """
        return tuple(found for (found,) in connection.execute(query, [tenant]).fetchall())

    return Names(
        flows=distinct("try(body ->> '$.flow.name')"),
        label_keys=distinct("unnest(try(body ->> '$.labels[*][0]'))"),
    )
