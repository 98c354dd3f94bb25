"""Queries of the indexes `open_runs` and `open_requests`, each given as SQL for its rows."""

from affidavit.contracts.names import RunKey
from affidavit.storage.sql import Connection


def unpaused(connection: Connection, runs: str) -> tuple[RunKey, ...]:
    query = f"SELECT tenant, run_id FROM {runs} WHERE NOT paused ORDER BY position"
    return tuple(connection.execute(query).fetchall())
