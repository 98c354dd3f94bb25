"""Works out what an erasure removes, in temporary tables, since a tenant may outgrow memory.

`erasing_runs` has each run and whether it is chosen, `erasing_rows` the rows of `payloads` that go,
and `erasing_refs` those of them that an event refers to, which get tombstones.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import assert_never

from affidavit.contracts.payloads import REF_PATTERN
from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Connection
from affidavit.storage.keeping import dropping
from affidavit.storage.keeping.orders import Archived, Choice, EveryRun, OneRun, SealedBefore
from affidavit.storage.keeping.results import ErasureReport
from affidavit.storage.tables import archives, dropped, event_rows, tombstones

_RUNS = f"""
    CREATE TEMP TABLE erasing_runs AS
    SELECT *, false AS chosen,
        run_id IN (
            SELECT unnest(body ->> '$.runs[*]') FROM events
            WHERE run_id = '{tombstones.CHAIN}' AND tenant = $tenant
        ) AS erased,
        run_id IN (SELECT unnest($running::VARCHAR[])) AS busy
    FROM (
        SELECT
            run_id, min(position) AS position, min(at_us) AS started_us,
            max(at_us) FILTER (kind = 'run.sealed') AS sealed_us,
            max(if(
                try(body ->> 'mode') IN ('replay', 'judgment'), try(body ->> 'parent'), NULL
            )) AS source
        FROM events WHERE tenant = $tenant AND kind IN ('run.started', 'run.sealed')
        GROUP BY run_id
    )
"""

# A run that has lost its start is not in `erasing_runs`, and so keeps its payloads.
_WANTED = f"""
    CREATE TEMP TABLE erasing_wanted AS
    SELECT ref, bool_or(NOT coalesce(chosen OR erased, false)) AS kept, bool_or(chosen) AS chosen
    FROM (
        SELECT run_id, unnest(regexp_extract_all(body, '[:,[]"({REF_PATTERN})"', 1)) AS ref
        FROM events WHERE tenant = $tenant
    ) LEFT JOIN erasing_runs USING (run_id)
    GROUP BY ref
"""

_ROWS = """
    CREATE TEMP TABLE erasing_rows AS
    WITH RECURSIVE needed(ref) AS (
        SELECT ref FROM erasing_wanted WHERE kept
        UNION
        SELECT 'sha256:' || unnest(regexp_extract_all(lower(hex(parts)), '.{64}'))
        FROM payloads JOIN needed USING (ref) WHERE tenant = $tenant AND parts IS NOT NULL
    )
    SELECT position, ref, if(parts IS NULL, size, 0) AS size
    FROM payloads ANTI JOIN needed USING (ref) WHERE tenant = $tenant
"""

_REFS = """
    CREATE TEMP TABLE erasing_refs AS
    SELECT ref FROM erasing_wanted SEMI JOIN erasing_rows USING (ref)
"""

_FIGURES = """
    SELECT
        (SELECT count(*) FROM erasing_refs),
        (SELECT coalesce(sum(size), 0) FROM erasing_rows),
        (
            SELECT count(*) FROM erasing_wanted ANTI JOIN erasing_refs USING (ref)
            WHERE chosen AND ref IN (SELECT ref FROM payloads WHERE tenant = $tenant)
        )
"""

_FIRST = """
    SELECT min(position) FROM (
        SELECT position FROM erasing_runs WHERE chosen
        UNION ALL
        SELECT position FROM dropped WHERE tenant = $tenant AND run_id = coalesce($run, run_id)
    )
"""


@contextmanager
def chosen(
    connection: Connection, tenant: str, choice: Choice, running: Collection[str]
) -> Iterator[ErasureReport]:
    """What erasing would do. The tables last as long as the block.

    The report's `archives` are all that may have copies. Only a look at them can tell which do.
    """
    try:
        busy = [*running, *event_rows.cited_by_open_runs(connection, tenant)]
        connection.execute(_RUNS, {"tenant": tenant, "running": busy})
        left_open = _mark(connection, tenant, choice)
        for statement in (_WANTED, _ROWS):
            connection.execute(statement, {"tenant": tenant})
        connection.execute(_REFS)
        [(payloads, size, shared)] = connection.execute(_FIGURES, {"tenant": tenant}).fetchall()
        anew = "true" if isinstance(choice, Archived) else "NOT erased"
        query = f"SELECT run_id FROM erasing_runs WHERE chosen AND {anew} ORDER BY position"
        runs = tuple(run_id for (run_id,) in connection.execute(query).fetchall())
        yield ErasureReport(
            runs, payloads, size, shared, left_open, _archives(connection, tenant, choice)
        )
    finally:
        for table in ("runs", "wanted", "rows", "refs"):
            connection.execute(f"DROP TABLE IF EXISTS temp.erasing_{table}")


def _mark(connection: Connection, tenant: str, choice: Choice) -> int:
    """Sets `chosen`, and returns how many runs it had to pass over."""
    connection.execute("""
        UPDATE erasing_runs SET busy = true
        WHERE run_id IN (SELECT source FROM erasing_runs WHERE busy)
    """)
    values: list[object]
    match choice:
        case Archived():
            return dropping.mark(connection, tenant, choice)
        case OneRun(run_id):
            _check_named(connection, tenant, choice)
            meant, values = "run_id = ?", [run_id]
        case SealedBefore(at_us):
            meant, values = "source IS NULL AND coalesce(sealed_us, started_us) < ?", [at_us]
        case EveryRun():
            meant, values = "source IS NULL", []
        case _:
            assert_never(choice)
    over = "(sealed_us IS NOT NULL AND NOT busy)"
    connection.execute(f"UPDATE erasing_runs SET chosen = true WHERE {meant} AND {over}", values)
    # A replay that was interrupted is never resumed, so it goes too.
    connection.execute("""
        UPDATE erasing_runs SET chosen = true
        WHERE source IN (SELECT run_id FROM erasing_runs WHERE chosen)
    """)
    query = f"SELECT count(*) FROM erasing_runs WHERE {meant} AND NOT {over}"
    [(left_open,)] = connection.execute(query, values).fetchall()
    return int(left_open)


def _archives(connection: Connection, tenant: str, choice: Choice) -> tuple[str, ...]:
    """Those that may have a chosen run. The store no longer knows when a dropped one was sealed."""
    named = choice.run_id if isinstance(choice, OneRun) else None
    [(first,)] = connection.execute(_FIRST, {"tenant": tenant, "run": named}).fetchall()
    return () if first is None else archives.reaching(connection, tenant, first)


def _check_named(connection: Connection, tenant: str, choice: OneRun) -> None:
    run_id = choice.run_id
    if dropped.has(connection, tenant, run_id):
        if choice.may_be_dropped:
            return
        places = " or ".join(_archives(connection, tenant, choice))
        raise Refusal(
            "run.archived",
            f"Nothing was erased, because this store has dropped run {run_id} for an archive. "
            f"Erase it there, by giving {places} as archive= or --archive.",
        )
    query = "SELECT sealed_us IS NOT NULL, busy FROM erasing_runs WHERE run_id = ?"
    match connection.execute(query, [run_id]).fetchall():
        case []:
            raise Refusal(
                "run.unknown",
                f"Tenant {tenant!r} has no run {run_id!r:.300} to erase. Give a listed run's id. "
                "A child flow is erased with its parent.",
            )
        case [(False, _)]:
            raise Refusal(
                "run.open",
                f"Run {run_id} is open, and needs its payloads to go on. "
                "Let it finish or cancel it, then erase it.",
            )
        case [(_, True)]:
            raise Refusal(
                "run.busy",
                f"Run {run_id} is being replayed, or an open run cites it. Erase it afterwards.",
            )
