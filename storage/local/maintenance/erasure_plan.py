"""Works out what an erasure removes, in temporary tables, since a tenant may outgrow memory.

`erasing_runs` has each run and whether it is chosen, `erasing_rows` the rows of `payloads` that go,
and `erasing_refs` those of them that an event refers to, which get tombstones.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import assert_never

from affidavit.contracts.names import REF_PATTERN
from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Connection
from affidavit.storage.local.tables import erasures, events
from affidavit.storage.orders import Archived, Choice, ErasureReport, EveryRun, OneRun, SealedBefore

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


_RUNS = f"""
    CREATE TEMP TABLE erasing_runs AS
    SELECT *, false AS chosen,
        run_id IN (
            SELECT unnest(body ->> '$.runs[*]') FROM events
            WHERE run_id = '{erasures.CHAIN}' AND tenant = $tenant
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
        busy = [*running, *events.cited_by_open_runs(connection, tenant)]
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
            return mark(connection, tenant, choice)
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
    return () if first is None else erasures.reaching(connection, tenant, first)


def _check_named(connection: Connection, tenant: str, choice: OneRun) -> None:
    run_id = choice.run_id
    if erasures.has(connection, tenant, run_id):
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
