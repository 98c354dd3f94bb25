"""Queries of the table `events`."""

from collections.abc import Collection

from affidavit.contracts.artifacts.records import split_id
from affidavit.contracts.names import REF_PATTERN
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.vocabulary import LINKED_MODES
from affidavit.storage.local.tables.erasures import CHAIN, ERASED
from affidavit.storage.local.tables.payloads import among
from affidavit.storage.sql import EVENT_COLUMNS, Connection, one_of

REFS_IN_BODY = f"""regexp_extract_all(body, '[:,[]"({REF_PATTERN})"', 1)"""
"""SQL for the list of payloads that an event refers to."""
_NEARBY_EVENTS = 20_000


def entries(
    connection: Connection, tenant: str, run_id: str, after_seq: int, last_position: int
) -> list[Entry]:
    if run_id == CHAIN:
        return []
    query = f"""
        SELECT {EVENT_COLUMNS} FROM events
        WHERE run_id = ? AND tenant = ? AND seq > ? AND position <= ?
        ORDER BY seq, position
    """
    rows = connection.execute(query, [run_id, tenant, after_seq, last_position]).fetchall()
    return list(map(Entry._make, rows))


def has_gap(connection: Connection) -> bool:
    """Whether some run lacks an event before its last, as when another's tail was moved to it."""
    query = "SELECT 1 FROM events GROUP BY tenant, run_id HAVING count(*) <> max(seq) LIMIT 1"
    return bool(connection.execute(query).fetchall())


def tenants(connection: Connection) -> list[str]:
    query = "SELECT DISTINCT tenant FROM events ORDER BY tenant"
    return [tenant for (tenant,) in connection.execute(query).fetchall()]


def secret_names(connection: Connection, tenant: str | None = None) -> list[str]:
    """The names of dropped runs' secrets are kept in the event that dropped them."""
    query = f"""
        SELECT DISTINCT unnest(try(
            if(run_id = '{CHAIN}', body ->> '$.secrets[*]', [body ->> 'name'])
        ))
        FROM events WHERE kind IN ('secret.used', '{ERASED}') AND tenant = coalesce(?, tenant)
    """
    return sorted(name for (name,) in connection.execute(query, [tenant]).fetchall() if name)


def cited_by_open_runs(connection: Connection, tenant: str) -> list[tuple[str, str]]:
    """Each run with an open one that cites it, and so rereads it on each pass.

    Replays and samples don't count.
    """
    query = """
        SELECT DISTINCT split_part(try(body ->> 'source'), '~', 1), run_id FROM events
        WHERE tenant = $tenant AND kind = 'artifact.cited' AND run_id NOT IN (
            SELECT run_id FROM events
            WHERE tenant = $tenant AND kind IN ('run.sealed', 'run.replays', 'run.samples')
        )
    """
    return [row for row in connection.execute(query, {"tenant": tenant}).fetchall() if row[0]]


def entries_of(
    connection: Connection, tenant: str, run_ids: Collection[str], positions: range
) -> dict[str, list[Entry]]:
    """Those of each run's entries that lie at these positions."""
    found: dict[str, list[Entry]] = {run_id: [] for run_id in run_ids}
    wanted = list(found.keys() - {CHAIN})
    if not (wanted and positions):
        return found
    # The scan itself tests for one run, which is quicker than a join.
    runs, ids = (
        ("= ?", wanted[0]) if len(wanted) == 1 else ("IN (SELECT unnest(?::TEXT[]))", wanted)
    )
    rows = f"run_id {runs} AND tenant = ? AND position BETWEEN ? AND ?"
    values = [ids, tenant, positions.start, positions.stop - 1]
    if len(wanted) > 1 and positions.stop - positions.start > _NEARBY_EVENTS:
        # Positions first, so that the bodies between the runs aren't decompressed.
        places = connection.execute(f"SELECT position FROM events WHERE {rows}", values).fetchall()
        if not places:
            return found
        rows, values = among("position", {position for (position,) in places}), []
    query = f"SELECT {EVENT_COLUMNS} FROM events WHERE {rows} ORDER BY seq, position"
    for entry in map(Entry._make, connection.execute(query, values).fetchall()):
        if entry.tenant == tenant and entry.run_id in found:  # A forged row may share a position.
            found[entry.run_id].append(entry)
    return found


def counts_up_to(
    connection: Connection, tenant: str, run_ids: Collection[str], position: int
) -> dict[str, int]:
    query = """
        SELECT run_id, max(seq) FROM events
        WHERE run_id IN (SELECT unnest(?::VARCHAR[])) AND tenant = ? AND position <= ?
        GROUP BY run_id
    """
    return dict(connection.execute(query, [list(run_ids), tenant, position]).fetchall())


def citing_runs(connection: Connection, tenant: str, artifact_ids: Collection[str]) -> list[str]:
    # Reading bodies is what costs, and nothing cites an artifact before its run has begun.
    query = """
        SELECT coalesce(min(position), 0) FROM events
        WHERE run_id IN (SELECT unnest(?::VARCHAR[])) AND tenant = ?
    """
    homes = list({split_id(artifact_id)[0] for artifact_id in artifact_ids})
    [(start,)] = connection.execute(query, [homes, tenant]).fetchall()
    query = """
        SELECT run_id FROM events
        WHERE position >= ? AND kind = 'artifact.cited' AND tenant = ?
            AND try(body ->> 'source') IN (SELECT unnest(?::VARCHAR[]))
        GROUP BY run_id ORDER BY min(position)
    """
    rows = connection.execute(query, [start, tenant, list(artifact_ids)]).fetchall()
    found = [run_id for (run_id,) in rows]
    if not found:
        return []
    query = f"""
        SELECT run_id FROM events
        WHERE run_id IN (SELECT unnest(?::VARCHAR[])) AND kind = 'run.started' AND tenant = ?
            AND {one_of("try(body ->> 'mode')", LINKED_MODES)}
    """
    replays = {run_id for (run_id,) in connection.execute(query, [found, tenant]).fetchall()}
    return [run_id for run_id in found if run_id not in replays]


def replay_ids(connection: Connection, tenant: str, run_id: str) -> list[str]:
    """Newest first."""
    query = """
        SELECT run_id FROM events
        WHERE kind = 'run.replays' AND tenant = ? AND try(body ->> 'source') = ?
        ORDER BY position DESC
    """
    return [found for (found,) in connection.execute(query, [tenant, run_id]).fetchall()]
