"""Queries of the indexes `open_runs` and `open_requests`, each given as SQL for its rows."""

from affidavit.contracts.names import RunKey
from affidavit.contracts.record.indexes import UNWOKEN_MODES
from affidavit.contracts.summaries.listings import (
    PERSONS_KINDS,
    DueRun,
    DueSelection,
    RequestSelection,
    RunnableRun,
)
from affidavit.contracts.vocabulary import LINKED_MODES
from affidavit.storage.sql import Connection, has_labels, literal, one_of


def unpaused(connection: Connection, runs: str) -> tuple[RunKey, ...]:
    query = f"SELECT tenant, run_id FROM {runs} WHERE NOT paused ORDER BY position"
    return tuple(connection.execute(query).fetchall())


def due(
    connection: Connection, runs: str, wanted: DueSelection, after: tuple[int, int], limit: int
) -> tuple[DueRun, ...]:
    query = f"""
        SELECT due_us, position, tenant, run_id FROM {runs}
        WHERE due_us >= $due AND (due_us > $due OR position > $position)
            AND (position > $seen_position OR due_us > $seen_us)
            AND {one_of("tenant", wanted.tenants)} AND {one_of("flow", wanted.flows)}
            AND {"NOT" if wanted.other_plans else ""} {one_of("fingerprint", wanted.plans)}
            AND NOT {one_of("mode", UNWOKEN_MODES)}
        ORDER BY due_us, position LIMIT $most
    """
    values = {"due": after[0], "position": after[1], "most": limit}
    values |= {"seen_position": wanted.seen_position, "seen_us": wanted.seen_us}
    return tuple(connection.execute(query, values).fetchall())


def runnable(
    connection: Connection,
    runs: str,
    tenants: tuple[str, ...] | None,
    flows: tuple[str, ...],
    seen_position: int,
) -> tuple[RunnableRun, ...]:
    query = f"""
        SELECT tenant, run_id, position, paused, session, fingerprint FROM {runs}
        WHERE runnable AND (NOT paused OR position > $seen_position)
            AND {one_of("tenant", tenants)} AND {one_of("flow", flows)}
            AND NOT {one_of("mode", UNWOKEN_MODES)}
        ORDER BY started
    """
    return tuple(connection.execute(query, {"seen_position": seen_position}).fetchall())


def requests(
    connection: Connection,
    rows: str,
    runs: str,
    tenant: str,
    wanted: RequestSelection,
    limit: int,
    offset: int,
) -> tuple[tuple[int, str, str], ...]:
    query = f"""
        SELECT position, run_id, id {_requests(rows, runs, tenant, wanted)}
        ORDER BY position LIMIT {limit:d} OFFSET {offset:d}
    """
    return tuple(connection.execute(query).fetchall())


def request_count(
    connection: Connection, rows: str, runs: str, tenant: str, wanted: RequestSelection
) -> int:
    query = f"SELECT count(*) {_requests(rows, runs, tenant, wanted)}"
    return int(connection.execute(query).fetchall()[0][0])


def _requests(rows: str, runs: str, tenant: str, wanted: RequestSelection) -> str:
    sessions = None if wanted.session is None else [wanted.session]
    return f"""
        FROM {rows}
        WHERE tenant = {literal(tenant)} AND position > {wanted.after:d} AND id IS NOT NULL
            AND {one_of("kind", wanted.kinds or None)}
            AND ({one_of("kind", PERSONS_KINDS)} AND expires_us <= {wanted.now_us:d}) IS NOT TRUE
            AND run_id IN (
                SELECT run_id FROM {runs} WHERE tenant = {literal(tenant)}
                    AND NOT {one_of("mode", LINKED_MODES)} AND {one_of("session", sessions)}
                    AND {has_labels(wanted.labels, "labels")}
            )
    """
