"""Erasure: a new database without the payloads takes the old one's place in one rename.

DuckDB's `DELETE` neither scrubs nor frees. The file `erasing` names the tenant from before the
draft is begun until its payload store has been swept, so that the next open finishes the work.

The plan is in temporary tables, since a tenant may outgrow memory. `erasing_runs` has each run and
whether it was asked for and is chosen, `erasing_rows` the rows of `payloads` that go, and
`erasing_refs` those of them that an event refers to, which get tombstones. `erasing_signals` has
the signals that were sent to sessions, and whether each is over or is discarded now.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import assert_never

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry, commit_hash
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import LINKED_MODES
from affidavit.storage import failures
from affidavit.storage.entry_lines import members
from affidavit.storage.local.copies import attached, copy_database
from affidavit.storage.local.folder import Folder
from affidavit.storage.local.tables import erasures, events, payloads, sessions, summaries
from affidavit.storage.local.tables.commits import Tip
from affidavit.storage.maintenance import (
    Archived,
    Erasure,
    ErasureReport,
    ErasureScope,
    EveryRun,
    LeftRun,
    OneRun,
    OneSession,
    SealedBefore,
    WithLabels,
)
from affidavit.storage.notices import Backlog
from affidavit.storage.payload_stores import kind_of
from affidavit.storage.protocols import PayloadStore
from affidavit.storage.sql import Connection, has_labels, literal, one_of

_MARK = """
    UPDATE erasing_runs SET chosen = true
    WHERE sealed_us < $before AND run_id IN (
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
        SELECT run_id FROM erasing_runs WHERE busy OR NOT chosen
        UNION
        SELECT target FROM links JOIN needed USING (run_id) WHERE target IS NOT NULL
    )
    UPDATE erasing_runs SET chosen = false WHERE chosen AND run_id IN (SELECT run_id FROM needed)
"""


_RUNS = f"""
    CREATE TEMP TABLE erasing_runs AS
    SELECT *, false AS asked, false AS chosen,
        run_id IN (SELECT run_id FROM ({erasures.ERASED_RUNS}) WHERE tenant = $tenant) AS erased,
        run_id IN (SELECT unnest($running::VARCHAR[])) AS busy
    FROM (
        SELECT
            run_id, min(position) AS position, min(at_us) AS started_us,
            max(at_us) FILTER (kind = 'run.sealed') AS sealed_us,
            max(if(
                {one_of("try(body ->> 'mode')", LINKED_MODES)}, try(body ->> 'parent'), NULL
            )) AS source,
            max(try(body ->> 'session')) AS session,
            max(try(body ->> 'labels')) AS labels
        FROM events WHERE tenant = $tenant AND kind IN ('run.started', 'run.sealed')
        GROUP BY run_id
    )
"""

# A session's signal is kept until it is received, or is erased with a session that has no open run.
_SIGNALS = f"""
    CREATE TEMP TABLE erasing_signals AS
    WITH signals AS (FROM ({sessions.SIGNALS}) WHERE tenant = $tenant), sent AS (
        SELECT run_id, id, session, id IN (
            SELECT id FROM signals WHERE received
            UNION SELECT id FROM ({sessions.DISCARDED_SIGNALS}) WHERE tenant = $tenant
        ) AS past
        FROM signals WHERE NOT received
    )
    SELECT run_id, id, past, if(
        past,
        $drops AND id IN (SELECT id FROM signals JOIN erasing_runs USING (run_id) WHERE chosen),
        ($all OR session = $session) AND session NOT IN (
            SELECT session FROM erasing_runs
            WHERE session IS NOT NULL AND source IS NULL AND sealed_us IS NULL
        )
    ) AS discarded
    FROM sent
"""
_LET_SIGNALS_GO = """
    INSERT INTO erasing_runs (run_id, chosen, erased)
    SELECT run_id, false, true FROM erasing_signals WHERE past OR discarded
"""

# A run that has lost its start is not in `erasing_runs`, and so keeps its payloads.
_WANTED = f"""
    CREATE TEMP TABLE erasing_wanted AS
    SELECT ref, bool_or(NOT coalesce(chosen OR erased, false)) AS kept, bool_or(chosen) AS chosen
    FROM (
        SELECT run_id, unnest({events.REFS_IN_BODY}) AS ref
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

_LEFT = """
    SELECT run_id, sealed_us IS NULL, coalesce(replays, []) FROM erasing_runs LEFT JOIN (
        SELECT source AS run_id, list(run_id) AS replays FROM erasing_runs
        WHERE busy GROUP BY source
    ) USING (run_id)
    WHERE asked AND NOT chosen AND NOT erased AND ($open_too OR sealed_us IS NOT NULL)
    ORDER BY position
"""

_FIRST = """
    SELECT min(position) FROM (
        SELECT position FROM erasing_runs WHERE chosen
        UNION ALL
        SELECT position FROM dropped WHERE tenant = $tenant AND run_id = coalesce($run, run_id)
    )
"""


CHOSEN = "SELECT run_id FROM erasing_runs WHERE chosen"
_CHOSEN_ANEW = f"{CHOSEN} AND NOT erased"


def needed_by_open_runs(connection: Connection, tenant: str) -> dict[str, set[str]]:
    """Each such run, with the open runs that need it."""
    holders = defaultdict(set)
    for pairs in (events.cited_by_open_runs, sessions.read_by_open_runs):
        for run_id, holder in pairs(connection, tenant):
            holders[run_id].add(holder)
    return holders


@contextmanager
def planned(
    connection: Connection,
    tenant: str,
    scope: ErasureScope | Archived,
    running: Collection[str],
    backlog: Backlog,
) -> Iterator[ErasureReport]:
    """What erasing would do, sparing the runs in `backlog`. The tables last as long as the block.

    The report's `archives` are all that may have copies. Only a look at them can tell which do.
    """
    try:
        needed = needed_by_open_runs(connection, tenant)
        connection.execute(_RUNS, {"tenant": tenant, "running": [*running, *needed]})
        _keep_for_notices(connection, tenant, backlog)
        left_open = _mark(connection, tenant, scope)
        values = {"tenant": tenant, "all": isinstance(scope, EveryRun)}
        values["session"] = scope.session if isinstance(scope, OneSession) else ""
        connection.execute(_SIGNALS, {**values, "drops": isinstance(scope, Archived)})
        connection.execute(_LET_SIGNALS_GO)
        for statement in (_WANTED, _ROWS):
            connection.execute(statement, {"tenant": tenant})
        connection.execute(_REFS)
        [(payloads, size, shared)] = connection.execute(_FIGURES, {"tenant": tenant}).fetchall()
        anew = "true" if isinstance(scope, Archived) else "NOT erased"
        query = f"SELECT run_id FROM erasing_runs WHERE chosen AND {anew} ORDER BY position"
        runs = tuple(run_id for (run_id,) in connection.execute(query).fetchall())
        archives, left = _archives(connection, tenant, scope), _left(connection, scope, needed)
        yield ErasureReport(runs, payloads, size, shared, left_open, archives, left)
    finally:
        for table in ("runs", "signals", "wanted", "rows", "refs"):
            connection.execute(f"DROP TABLE IF EXISTS temp.erasing_{table}")


def _keep_for_notices(connection: Connection, tenant: str, backlog: Backlog) -> None:
    failed = payloads.among("position", backlog.failed) if backlog.failed else "false"
    query = f"""
        UPDATE erasing_runs SET busy = true WHERE run_id IN (
            SELECT run_id FROM events WHERE tenant = ? AND (position > ? OR {failed})
        )
    """
    connection.execute(query, [tenant, backlog.after])


def _mark(connection: Connection, tenant: str, scope: ErasureScope | Archived) -> int:
    """Sets `chosen`, and returns how many runs it had to pass over."""
    connection.execute("""
        UPDATE erasing_runs SET busy = true
        WHERE run_id IN (SELECT source FROM erasing_runs WHERE busy)
    """)
    values: list[object]
    match scope:
        case Archived():
            return _mark_archived(connection, tenant, scope)
        case OneRun(run_id):
            _check_named(connection, tenant, scope)
            meant, values = "run_id = ?", [run_id]
        case SealedBefore(at_us):
            meant, values = "source IS NULL AND coalesce(sealed_us, started_us) < ?", [at_us]
        case OneSession(session):
            meant, values = "source IS NULL AND session = ?", [session]
        case WithLabels(labels):
            meant, values = f"source IS NULL AND {has_labels(labels, 'labels')}", []
        case EveryRun():
            meant, values = "source IS NULL", []
        case _:
            assert_never(scope)
    marks = "asked = true, chosen = sealed_us IS NOT NULL AND NOT busy"
    connection.execute(f"UPDATE erasing_runs SET {marks} WHERE {meant}", values)
    # A replay that was interrupted is never resumed, so it goes too.
    connection.execute("""
        UPDATE erasing_runs SET chosen = true
        WHERE source IN (SELECT run_id FROM erasing_runs WHERE chosen)
    """)
    query = "SELECT count(*) FROM erasing_runs WHERE asked AND NOT chosen AND NOT erased"
    [(left_open,)] = connection.execute(query).fetchall()
    return int(left_open)


def _left(
    connection: Connection, scope: ErasureScope | Archived, needed: dict[str, set[str]]
) -> tuple[LeftRun, ...]:
    """An open run was not sealed before any time, however long ago it began."""
    rows = connection.execute(_LEFT, {"open_too": not isinstance(scope, SealedBefore)}).fetchall()
    return tuple(
        LeftRun(run_id, is_open, tuple(sorted({*needed.get(run_id, ()), *replays} - {run_id})))
        for run_id, is_open, replays in rows
    )


def _mark_archived(connection: Connection, tenant: str, scope: Archived) -> int:
    """Gives how many must stay: the busy, and any that a run which stays links to."""
    hashes = ",".join(scope.last_hashes)
    connection.execute(
        _MARK, {"tenant": tenant, "before": scope.sealed_before_us, "hashes": hashes}
    )
    [(spared,)] = connection.execute(_SPARE, {"tenant": tenant}).fetchall()
    return int(spared)


def _archives(
    connection: Connection, tenant: str, scope: ErasureScope | Archived
) -> tuple[str, ...]:
    """The archives that may have a chosen run. For a dropped one, any since it began."""
    named = scope.run_id if isinstance(scope, OneRun) else None
    [(first,)] = connection.execute(_FIRST, {"tenant": tenant, "run": named}).fetchall()
    return () if first is None else erasures.archives_since(connection, tenant, first)


def _check_named(connection: Connection, tenant: str, scope: OneRun) -> None:
    run_id = scope.run_id
    if erasures.is_dropped(connection, tenant, run_id):
        if scope.may_be_dropped:
            return
        places = " or ".join(_archives(connection, tenant, scope))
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
                f"Run {run_id} is being replayed, or an open run cites it or has read its items. "
                "Erase it afterwards.",
            )


def rows_to_delete(connection: Connection) -> int:
    [(rows,)] = connection.execute("SELECT count(*) FROM erasing_rows").fetchall()
    return int(rows)


def signals(connection: Connection) -> list[str]:
    """The ids of the signals that the erasure's event must name, so that none is received later."""
    query = "SELECT id FROM erasing_signals WHERE discarded ORDER BY id"
    return [signal for (signal,) in connection.execute(query).fetchall()]


def changes_anything(connection: Connection, report: ErasureReport) -> bool:
    return bool(report.runs or rows_to_delete(connection) or signals(connection))


def refs_to_delete(connection: Connection) -> Iterator[Ref]:
    query = "SELECT ref FROM payloads SEMI JOIN erasing_rows USING (position)"
    yield from (ref for (ref,) in connection.execute(query).fetchall())


def is_wrong_payload_store(
    connection: Connection, external: PayloadStore | None, tenant: str
) -> bool:
    """With the wrong one, an erasure would be recorded and remove nothing."""
    away = payloads.external(connection, tenant)
    return bool(away) and (external is None or away.isdisjoint(external.list(tenant)))


def wrong_payload_store(tenant: str) -> Refusal:
    return Refusal(
        "payload.missing",
        f"Nothing was erased, because the payload store has none of the blobs that tenant "
        f"{tenant!r} put there. Open the store with the payload_store that it was written "
        "with, or audit it.",
    )


def begin(folder: Folder, external: PayloadStore, tenant: str) -> None:
    folder.disk.replace(folder.erasing, f"{kind_of(external)}\n{tenant}".encode())


def entry_for(connection: Connection, erasure: Erasure, report: ErasureReport) -> Entry:
    tenant = erasure.tenant
    archive = erasure.scope.location if isinstance(erasure.scope, Archived) else None
    refs = connection.execute("SELECT ref FROM erasing_refs ORDER BY ref")
    tombstones = erasures.tombstones_hash(
        ref for rows in iter(lambda: refs.fetchmany(2048), []) for (ref,) in rows
    )
    return erasures.next_erasure(
        connection,
        tenant,
        at_us=erasure.at_us,
        by=erasure.by,
        runs=report.runs,
        rows=rows_to_delete(connection),
        tombstones=tombstones,
        payloads=report.payloads,
        archive=archive,
        secrets=events.secret_names(connection, tenant) if archive else (),
        signals=signals(connection),
        appends=sessions.removals_of(connection, tenant, CHOSEN if archive else _CHOSEN_ANEW),
    )


def leaving(erasure: Erasure) -> str:
    """SQL for whether an event is dropped."""
    chosen = f"tenant = {literal(erasure.tenant)} AND {erasures.OWNING_RUN} IN ({CHOSEN})"
    return chosen if isinstance(erasure.scope, Archived) else "false"


def write_draft(
    folder: Folder, connection: Connection, tip: Tip, erasure: Erasure, report: ErasureReport
) -> None:
    """Write the database as it will be, with the erasure as its next commit."""
    entry, dropped = entry_for(connection, erasure, report), leaving(erasure)
    number, position = tip.commit + 1, tip.events + 1
    commit = [number, position, members([entry]), commit_hash(tip.hash, number, [entry.hash])]
    folder.remove_draft()
    try:
        with attached(connection, folder.draft):
            staying = "position NOT IN (SELECT position FROM erasing_rows)"
            undropped = f"started NOT IN (SELECT position FROM events WHERE seq = 1 AND {dropped})"
            of_runs = dict.fromkeys(summaries.STORED, undropped)
            copy_database(connection, payloads=staying, events=f"NOT ({dropped})", **of_runs)
            connection.execute(f"""
                INSERT INTO draft.dropped
                SELECT position, commit_number, tenant, run_id, seq, hash FROM events
                WHERE {dropped} ORDER BY position
            """)
            connection.execute(
                "INSERT INTO draft.events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [position, number, *entry],
            )
            connection.execute("INSERT INTO draft.commits VALUES (?, ?, ?, ?)", commit)
            connection.execute(
                "INSERT INTO draft.tombstones SELECT ?, ?, ref FROM erasing_refs",
                [entry.tenant, entry.seq],
            )
    except failures.FAULTS:
        with suppress(OSError):
            folder.remove_draft()
        raise


def swap(folder: Folder) -> None:
    """Put the draft in place. The database must be checkpointed and closed, the journal empty."""
    disk = folder.disk
    disk.remove(folder.write_ahead_log)
    if disk.exists(folder.spill):
        for name in disk.names(folder.spill):
            disk.remove(folder.spill / name)
    # The old write-ahead log must not come back beside the new database.
    disk.sync_folder(folder.path)
    disk.rename(folder.draft, folder.database)


def finish(folder: Folder, connection: Connection, external: PayloadStore) -> None:
    """Clean up after an erasure, swapped or not. The journal must have been flushed."""
    if folder.disk.exists(half_written := folder.erasing.with_suffix(".new")):
        folder.disk.remove(half_written)
    if not folder.disk.exists(folder.erasing):
        return
    folder.remove_draft()
    kind, _, tenant = folder.disk.read(folder.erasing).decode(errors="replace").partition("\n")
    # The command line can open a store without the payload store that its host gives it.
    if kind == kind_of(external):
        sweep(connection, external, tenant)
        folder.disk.sync_folder(folder.path)
        folder.disk.remove(folder.erasing)


def sweep(connection: Connection, external: PayloadStore, tenant: str) -> None:
    """Delete the blobs that have no row, including any whose commit was lost in a crash."""
    external.delete(tenant, set(external.list(tenant)) - payloads.external(connection, tenant))
