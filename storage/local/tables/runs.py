"""Listing runs, newest first, and counting them."""

from collections.abc import Collection

from attrs import frozen

from affidavit.contracts.summaries.listings import (
    MOST_NAMES,
    Count,
    Counted,
    Names,
    Selection,
    period_us,
    unknown_start,
)
from affidavit.contracts.vocabulary import LINKED_MODES
from affidavit.storage.local.tables.summaries import SUMS, Tables
from affidavit.storage.sql import Connection, literal, one_of


@frozen
class RunFilter:
    tenant: str
    selection: Selection
    running: Collection[str]
    tables: Tables
    open_runs: str
    """SQL for the rows of that index."""

    def as_sql(self, *, with_status: bool) -> str:
        """The selected rows of `run_starts`, to follow a FROM."""
        wanted, runs = self.selection, self.tables.starts
        conditions = [
            f"tenant = {literal(self.tenant)}",
            one_of("mode", wanted.modes) if wanted.modes else f"NOT {one_of('mode', LINKED_MODES)}",
            *(f"{label_value(key)} = {literal(value)}" for key, value in wanted.labels),
        ]
        optional = {
            "starts_with(run_id, {})": wanted.prefix or None,
            "flow = {}": wanted.flow,
            "session = {}": wanted.session,
            "at_us >= {}": wanted.since_us,
            "at_us < {}": wanted.until_us,
        }
        conditions += [test.format(literal(to)) for test, to in optional.items() if to is not None]
        if wanted.due_by_us is not None:
            due = f"SELECT started FROM {self.open_runs} WHERE due_us <= {wanted.due_by_us:d}"
            conditions.append(f"started IN ({due})")
        if with_status or wanted.statuses:
            conditions.append(one_of("status", wanted.statuses or None))
            running = literal("\n".join(self.running))
            runs = f"""(
                SELECT run.*, coalesce(seal.status, open.status, if(
                    run_id IN (SELECT unnest(string_split({running}, chr(10)))),
                    'running', 'interrupted'
                )) AS status
                FROM {runs} AS run LEFT JOIN {self.tables.seals} AS seal USING (started)
                LEFT JOIN (SELECT started, status FROM {self.open_runs}) AS open USING (started)
            )"""
        return f"(FROM {runs} WHERE {' AND '.join(conditions)})"


def label_value(key: str) -> str:
    return f"label_values[list_position(label_keys, {literal(key)})]"


def run_ids(
    connection: Connection, wanted: RunFilter, before: str | None, limit: int | None
) -> list[str]:
    earlier = "true" if before is None else f"started < {_start_of(connection, wanted, before)}"
    query = f"""
        SELECT run_id FROM {wanted.as_sql(with_status=False)} WHERE {earlier}
        ORDER BY started DESC {"" if limit is None else f"LIMIT {min(limit, 2**60):d}"}
    """
    return [run_id for (run_id,) in connection.execute(query).fetchall()]


def _start_of(connection: Connection, runs: RunFilter, run_id: str) -> int:
    query = f"SELECT started FROM {runs.tables.starts} WHERE run_id = ? AND tenant = ?"
    for (started,) in connection.execute(query, [run_id, runs.tenant]).fetchall():
        return int(started)
    raise unknown_start(run_id)


def count(connection: Connection, wanted: RunFilter) -> Counted:
    query = f"SELECT min(at_us), max(at_us) FROM {wanted.as_sql(with_status=False)}"
    [(first_us, last_us)] = connection.execute(query).fetchall()
    length_us = period_us((last_us or 0) - (first_us or 0))
    query = f"""
        WITH runs AS MATERIALIZED (
            SELECT started, at_us // {length_us} * {length_us} AS start_us, flow, status
            FROM {wanted.as_sql(with_status=True)}
        )
        SELECT start_us, flow, status, count(*), {SUMS} FROM runs LEFT JOIN (
            SELECT started, {SUMS} FROM {wanted.tables.charges} SEMI JOIN runs USING (started)
            GROUP BY started
        ) USING (started) GROUP BY start_us, flow, status
    """
    return Counted(length_us, tuple(map(Count.of, connection.execute(query).fetchall())))


def names(connection: Connection, tables: Tables, tenant: str) -> Names:
    def distinct(name: str) -> tuple[str, ...]:
        query = f"""
            SELECT DISTINCT name FROM (SELECT {name} AS name FROM {tables.starts} WHERE tenant = ?)
            WHERE name IS NOT NULL ORDER BY name LIMIT {MOST_NAMES}
        """
        return tuple(found for (found,) in connection.execute(query, [tenant]).fetchall())

    return Names(flows=distinct("flow"), label_keys=distinct("unnest(label_keys)"))
