"""Which archived runs a store can do without. See `choosing` for the tables."""

from affidavit.storage.disk import Connection
from affidavit.storage.keeping.orders import Archived

_MARK = """
    UPDATE erasing_runs SET chosen = true
    WHERE NOT busy AND sealed_us < $before AND run_id IN (
        SELECT run_id FROM events
        WHERE tenant = $tenant AND kind = 'run.sealed'
            AND hash IN (SELECT unnest(string_split($hashes, ',')))
    )
"""

_SPARE = """
    WITH RECURSIVE links AS (
        SELECT run_id, if(
            kind = 'run.started', body ->> 'parent', split_part(body ->> 'source', '~', 1)
        ) AS target
        FROM events WHERE tenant = $tenant AND kind IN ('run.started', 'artifact.cited')
    ), needed(run_id) AS (
        SELECT run_id FROM erasing_runs WHERE NOT chosen
        UNION
        SELECT target FROM links JOIN needed USING (run_id) WHERE target IS NOT NULL
    )
    UPDATE erasing_runs SET chosen = false WHERE chosen AND run_id IN (SELECT run_id FROM needed)
"""


def mark(connection: Connection, tenant: str, choice: Archived) -> int:
    """Spares, and counts, those that a run which stays forks, replays, judges or cites."""
    hashes = ",".join(choice.last_hashes)
    connection.execute(
        _MARK, {"tenant": tenant, "before": choice.sealed_before_us, "hashes": hashes}
    )
    [(spared,)] = connection.execute(_SPARE, {"tenant": tenant}).fetchall()
    return int(spared)
