"""What the function `erase` is told of the plan that the folder's code has made on a mirror."""

from typing import NamedTuple

from affidavit.contracts.values.jsontext import dumps_text
from affidavit.storage.entry_lines import members
from affidavit.storage.local import erasure as erasing
from affidavit.storage.local.tables import sessions
from affidavit.storage.maintenance import Erasure, ErasureReport
from affidavit.storage.postgres import derived
from affidavit.storage.postgres.mirror import Mirror

# A fork reads again what its ancestors read.
_PARENTS = f"""
    WITH RECURSIVE reads AS (
        SELECT run_id, try(body ->> 'session') AS session,
            unnest(try((body -> 'spans')::BIGINT[][])) AS span
        FROM events WHERE kind = 'session.read'
    ), parents AS MATERIALIZED (
        SELECT run_id, try(body ->> 'parent') AS parent FROM events WHERE kind = 'run.started'
    ), readers(run_id) AS (
        SELECT reads.run_id FROM reads JOIN ({sessions.SHARED_APPENDS}) AS appends USING (session)
        WHERE number >= span[1] AND number < span[2] AND appends.run_id IN ({erasing.CHOSEN})
        UNION
        SELECT parents.run_id FROM parents JOIN readers ON parent = readers.run_id
    )
    FROM readers UNION {erasing.CHOSEN}
"""
_SESSIONS = f"""
    SELECT DISTINCT session FROM ({sessions.SIGNALS})
    WHERE NOT received AND id IN (SELECT id FROM erasing_signals WHERE discarded AND NOT past)
"""


class Plan(NamedTuple):
    after: int
    after_payload: int
    entry: list[str]
    members: str
    made: str | None
    doomed: str
    tombstones: str
    dropped: str
    """The positions of the events that leave. Like the two before, it has a line for each."""
    sets: str
    """Objects that stand for sets: the runs that are `chosen`, the `parents` from which no new run
    may descend, and the `sessions` in which none may start, since their signals are discarded."""


def plan_of(mirror: Mirror, erasure: Erasure, report: ErasureReport) -> Plan:
    """Belongs inside `erasing.planned`."""

    def column(query: str) -> list[str]:
        return [str(value) for (value,) in mirror.connection.execute(query).fetchall()]

    entry = erasing.entry_for(mirror.connection, erasure, report)
    sets = {"chosen": erasing.CHOSEN, "parents": _PARENTS, "sessions": _SESSIONS}
    return Plan(
        mirror.tip.events,
        mirror.tip.payloads,
        [*map(str, entry)],
        members([entry]),
        derived.as_json(derived.derive([entry], {}, None, None)[0]),
        "\n".join(column("SELECT ref FROM erasing_rows")),
        "\n".join(column("SELECT ref FROM erasing_refs")),
        "\n".join(column(f"SELECT position FROM events WHERE {erasing.leaving(erasure)}")),
        dumps_text({name: dict.fromkeys(column(query), 0) for name, query in sets.items()}),
    )
