"""Questions put to the table `events`."""

from collections.abc import Collection
from typing import Any

from attrs import frozen

from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Connection
from affidavit.storage.tables.tombstones import CHAIN

COLUMNS = ", ".join(Entry._fields)
_FIRST_WINDOW_EVENTS = 20_000


def entries(connection: Connection, tenant: str, run_id: str, after_seq: int) -> list[Entry]:
    if run_id == CHAIN:
        return []
    query = f"""
        SELECT {COLUMNS} FROM events WHERE run_id = ? AND tenant = ? AND seq > ?
        ORDER BY seq, position
    """
    rows = connection.execute(query, [run_id, tenant, after_seq]).fetchall()
    return list(map(Entry._make, rows))


def has_gap(connection: Connection) -> bool:
    """Whether some run lacks an event before its last, as when another's tail was moved to it."""
    query = "SELECT 1 FROM events GROUP BY tenant, run_id HAVING count(*) <> max(seq) LIMIT 1"
    return bool(connection.execute(query).fetchall())


def tenants(connection: Connection) -> list[str]:
    query = "SELECT DISTINCT tenant FROM events ORDER BY tenant"
    return [tenant for (tenant,) in connection.execute(query).fetchall()]


def tenant_of(connection: Connection, run_id: str) -> str | None:
    if run_id == CHAIN:
        return None
    query = "SELECT tenant FROM events WHERE run_id = ? LIMIT 1"
    return next((tenant for (tenant,) in connection.execute(query, [run_id]).fetchall()), None)


def entries_of(
    connection: Connection, tenant: str, run_ids: Collection[str], start: int
) -> dict[str, list[Entry]]:
    """None of the runs began before position `start`."""
    found: dict[str, list[Entry]] = {run_id: [] for run_id in run_ids}
    query = f"""
        SELECT {COLUMNS} FROM events WHERE run_id IN (SELECT unnest(?::VARCHAR[])) AND tenant = ?
        AND position >= ? ORDER BY seq, position
    """
    for row in connection.execute(query, [list(found.keys() - {CHAIN}), tenant, start]).fetchall():
        entry = Entry._make(row)
        found[entry.run_id].append(entry)
    return found


def citing_runs(connection: Connection, tenant: str, artifact_ids: Collection[str]) -> list[str]:
    query = """
        SELECT run_id FROM events
        WHERE kind = 'artifact.cited' AND tenant = ?
            AND try(body ->> 'source') IN (SELECT unnest(?::VARCHAR[]))
        GROUP BY run_id ORDER BY min(position)
    """
    rows = connection.execute(query, [tenant, list(artifact_ids)]).fetchall()
    found = [run_id for (run_id,) in rows]
    if not found:
        return []
    query = """
        SELECT run_id FROM events
        WHERE run_id IN (SELECT unnest(?::VARCHAR[])) AND kind = 'run.started' AND tenant = ?
            AND try(body ->> 'mode') IN ('replay', 'judgment')
    """
    replays = {run_id for (run_id,) in connection.execute(query, [found, tenant]).fetchall()}
    return [run_id for run_id in found if run_id not in replays]


@frozen
class RunFilter:
    tenant: str
    statuses: Collection[str]
    running: Collection[str]
    flow: str | None
    modes: Collection[str]
    prefix: str


def run_ids(
    connection: Connection, wanted: RunFilter, end: int, before: str | None, limit: int | None
) -> dict[str, int]:
    """With where each began. It looks back from `end` in widening windows, to read few events."""
    high = end + 1 if before is None else _start_of(connection, wanted.tenant, before)
    if limit is None:
        return _started_between(connection, wanted, 0, high, None)
    found: dict[str, int] = {}
    width = _FIRST_WINDOW_EVENTS
    while high > 1 and len(found) < limit:
        found |= _started_between(connection, wanted, high - width, high, limit - len(found))
        high, width = high - width, width * 8
    return found


def _start_of(connection: Connection, tenant: str, run_id: str) -> int:
    query = "SELECT position FROM events WHERE run_id = ? AND tenant = ? AND kind = 'run.started'"
    for (position,) in connection.execute(query, [run_id, tenant]).fetchall():
        return int(position)
    raise Refusal(
        "run.unknown", f"There is no run {run_id!r} to list from. Give a listed run's id."
    )


def _started_between(
    connection: Connection, wanted: RunFilter, low: int, high: int, limit: int | None
) -> dict[str, int]:
    values: dict[str, Any] = {"tenant": wanted.tenant, "low": low, "high": high, "most": limit}
    mode = "coalesce(try(body ->> 'mode'), '')"
    conditions = [
        f"list_contains($modes, {mode})"
        if wanted.modes
        else f"{mode} NOT IN ('replay', 'judgment')"
    ]
    if wanted.modes:
        values["modes"] = list(map(str, wanted.modes))
    if wanted.prefix:
        conditions.append("starts_with(run_id, $prefix)")
        values["prefix"] = wanted.prefix
    if wanted.flow is not None:
        conditions.append("try(body ->> '$.flow.name') = $flow")
        values["flow"] = wanted.flow
    if wanted.statuses:
        conditions.append(f"run_id IN ({_WITH_STATUS})")
        values |= {"statuses": list(map(str, wanted.statuses)), "running": list(wanted.running)}
    query = f"""
        SELECT run_id, position FROM events
        WHERE kind = 'run.started' AND tenant = $tenant AND position >= $low AND position < $high
            AND {" AND ".join(conditions)}
        ORDER BY position DESC LIMIT $most
    """
    return dict(connection.execute(query, values).fetchall())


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
