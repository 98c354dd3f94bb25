"""Keeping the tables that runs are listed from and their spending is added up from.

A flush adds to them in the transaction that adds its events. Each names a run by `started`, the
position of its first event. `unsettled_calls` has what `charged` needs to go on with an open run.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from affidavit.contracts.names import RunKey
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import RunSealed, RunStarted
from affidavit.contracts.record.indexes import read_field, run_start
from affidavit.contracts.summaries import charges
from affidavit.storage.local.journal import JournalCommit
from affidavit.storage.local.tables.indexes import Placed, placed
from affidavit.storage.local.tables.payloads import among
from affidavit.storage.migrations import runner
from affidavit.storage.sql import EVENT_COLUMNS, Connection, append_rows, one_of

SUMS = ", ".join(f"sum({amount}) AS {amount}" for amount in charges.AMOUNTS)
_OF_RUNS = frozenset({RunStarted.kind, RunSealed.kind})
_KINDS = _OF_RUNS | charges.KINDS
_EVENTS_AT_ONCE = 20_000
_Open: TypeAlias = dict[RunKey, tuple[int, str | None]]
"""Each open run's `started`, and its `unsettled`."""


class Tables(NamedTuple):
    starts: str
    seals: str
    charges: str


STORED = Tables("run_starts", "run_seals", "run_charges")
_SCRATCH = Tables(*(f"scratch_{table}" for table in STORED))


def keep(connection: Connection, commits: Sequence[JournalCommit], after: int) -> None:
    """Add the commits that follow position `after`, which `open_runs` must not have yet."""
    events = placed(commits, after, _KINDS)
    new = {entry[:2] for _, entry in events if entry.kind == RunStarted.kind}
    before = _load(connection, {entry[:2] for _, entry in events} - new)
    runs = dict(before)
    _add(connection, STORED, events, runs)
    if gone := {run[0] for key, run in before.items() if run[1] and run != runs.get(key)}:
        connection.execute(f"DELETE FROM unsettled_calls WHERE {among('started', gone)}")
    changed = [run for key, run in runs.items() if run[1] and run != before.get(key)]
    append_rows(connection, "unsettled_calls", changed)


def _load(connection: Connection, keys: Collection[RunKey]) -> _Open:
    if not keys:
        return {}
    query = """
        SELECT tenant, run_id, started, unsettled
        FROM open_runs LEFT JOIN unsettled_calls USING (started)
        WHERE run_id IN (SELECT unnest(string_split(?, chr(10)))) AND started IS NOT NULL
    """
    rows = connection.execute(query, ["\n".join(key[1] for key in keys)]).fetchall()
    return {row[:2]: row[2:] for row in rows if row[:2] in keys}


def _add(connection: Connection, tables: Tables, events: Iterable[Placed], runs: _Open) -> None:
    """It brings `runs` up to date too."""
    starts, seals = [], {}
    shown: dict[RunKey, list[Entry]] = {}
    for position, entry in events:
        key = entry[:2]
        if key not in runs and entry.kind == RunStarted.kind:
            mode, flow, session, labels = run_start(entry)
            about = mode, flow, session, [*labels], [*labels.values()]
            starts.append((position, *key, entry.at_us, *about))
            runs[key] = position, None
        if key not in runs or key in seals:
            continue
        if entry.kind == RunSealed.kind:
            seals[key] = runs[key][0], read_field(entry, str, "status")
        else:
            shown.setdefault(key, []).append(entry)
    rows: list[tuple[Any, ...]] = []
    for key, entries in shown.items():
        started, unsettled = runs[key]
        added, unsettled = charges.charged(unsettled, entries)
        rows += [(started, *charge) for charge in added]
        runs[key] = started, unsettled
    for key in seals:
        del runs[key]
    append_rows(connection, tables.starts, starts)
    append_rows(connection, tables.seals, [*seals.values()])
    append_rows(connection, tables.charges, rows)


def fill(connection: Connection) -> None:
    """Give the empty tables the rows of all earlier events."""
    runs = _add_stored(connection, STORED, _KINDS)
    append_rows(connection, "unsettled_calls", [run for run in runs.values() if run[1]])


def _add_stored(connection: Connection, tables: Tables, kinds: Collection[str]) -> _Open:
    runs: _Open = {}
    query = f"""
        SELECT position, {EVENT_COLUMNS} FROM events
        WHERE position BETWEEN ? AND ? AND {one_of("kind", kinds)} ORDER BY position
    """
    [(low,)] = connection.execute("SELECT min(position) FROM events").fetchall()
    while low is not None:
        high = min(low + _EVENTS_AT_ONCE, 2**63 - 1)
        rows = connection.execute(query, [low, high]).fetchall()
        _add(connection, tables, [(row[0], Entry._make(row[1:])) for row in rows], runs)
        following = "SELECT min(position) FROM events WHERE position > ?"
        [(low,)] = connection.execute(following, [high]).fetchall()
    return runs


def from_scratch(connection: Connection, *, with_charges: bool) -> Tables:
    """Temporary tables that have what the stored ones should. They replace any earlier ones."""
    for table, scratch in zip(STORED, _SCRATCH, strict=True):
        connection.execute(f"CREATE OR REPLACE TEMP TABLE {scratch} {runner.columns_of(table)}")
    _add_stored(connection, _SCRATCH, _KINDS if with_charges else _OF_RUNS)
    return _SCRATCH


@contextmanager
def recorded(connection: Connection) -> Iterator[Tables]:
    """As `from_scratch`, for an audit."""
    try:
        yield from_scratch(connection, with_charges=True)
    finally:
        connection.execute(";".join(f"DROP TABLE IF EXISTS temp.{table}" for table in _SCRATCH))


def missummed(connection: Connection) -> list[tuple[str, str]]:
    """Each tenant and table whose rows aren't those of its events."""
    with recorded(connection) as right:
        starts = f"FROM {STORED.starts} UNION ALL FROM {right.starts}"
        amounts = ", ".join(f"sign * {amount} AS {amount}" for amount in charges.AMOUNTS)
        # Flushes divide a run's events, so only the sums for each try must be the same.
        wrong_sums = f"""
            FROM (
                SELECT started, sent_us, tool, model, unread, {SUMS} FROM (
                    SELECT started, sent_us, tool, model, unread, {amounts} FROM (
                        SELECT *, 1::HUGEINT AS sign FROM {STORED.charges}
                        UNION ALL SELECT *, -1 FROM {right.charges}
                    )
                ) GROUP BY ALL
            ) WHERE {" OR ".join(f"{amount} <> 0" for amount in charges.AMOUNTS)}
        """
        wrong = differing(STORED.starts, right.starts), differing(STORED.seals, right.seals)
        found = []
        for table, rows in zip(STORED, (*wrong, wrong_sums), strict=True):
            query = f"""
                SELECT DISTINCT tenant, '{table}' FROM ({starts})
                WHERE started IN (SELECT started FROM ({rows})) ORDER BY ALL
            """
            found += connection.execute(query).fetchall()
        return found


def differing(one: str, other: str) -> str:
    """SQL for the rows that two tables don't share."""
    return f"(FROM {one} EXCEPT ALL FROM {other}) UNION ALL (FROM {other} EXCEPT ALL FROM {one})"
