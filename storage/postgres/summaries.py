"""Adding up what runs spent, from the totals in `runs` and the finer rows of `run_charges`.

Those lack the last few events of a running run, so a reader works their rows out and adds them.
"""

from collections.abc import Callable, Collection
from itertools import groupby
from typing import Any, TypeAlias, TypeVar

from affidavit.contracts.record.chain import Entry
from affidavit.contracts.summaries.charges import AMOUNTS, KINDS, charged, unread_event
from affidavit.contracts.summaries.listings import (
    Count,
    Counted,
    Selection,
    period_us,
)
from affidavit.contracts.summaries.spending import LABEL, Spending, SpendingSelection, spending_of
from affidavit.storage.conditions import Conditions
from affidavit.storage.postgres.derived import charge_rows, json_text
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.queries import selected_runs, with_labels
from affidavit.storage.sql import EVENT_COLUMNS

T = TypeVar("T")
_Recent: TypeAlias = list[dict[str, Any]]
"""The rows that `run_charges` is yet to be given."""

# Compiling takes longer than it saves, and a sum for each of many labels shouldn't go to disk.
_SNAPSHOT = """
    SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY;
    SET LOCAL jit = off; SET LOCAL work_mem = '64MB'
"""
# A sum for each of many runs takes half as long in their order as in a hash table, or in parts.
_RUN_BY_RUN = "SET LOCAL enable_hashagg = off; SET LOCAL max_parallel_workers_per_gather = 0"
_UNCHARGED = f"""
    SELECT started, flow, mode, unsettled, found.* FROM affidavit.open_runs AS run, LATERAL (
        SELECT {EVENT_COLUMNS} FROM affidavit.events
        WHERE tenant = run.tenant AND run_id = run.run_id AND seq > charged
            AND kind = ANY($2::text[]) ORDER BY seq
    ) AS found
    WHERE runnable AND NOT paused AND run.tenant = $1 ORDER BY started, seq
"""
_AMOUNTS = ", ".join(AMOUNTS)
_SUMS = """
    sum(calls)::bigint AS calls, sum(tokens) AS tokens, sum(usd) AS usd,
    sum(estimated_calls)::bigint AS estimated_calls,
    sum(estimated_usd) FILTER (WHERE estimated_usd IS NOT NULL) AS estimated_usd
"""
_ORDER = "usd DESC, tokens DESC, calls DESC, key NULLS FIRST"
_OF_CALLS = {"tool", "model"}


class SummaryQueries:
    _link: Link
    _follower: Follower

    def count(self, tenant: str, selection: Selection, *, running: Collection[str]) -> Counted:
        def selected(where: Conditions, *, with_status: bool) -> str:
            where.add("position <= {}", self._follower.position)
            return selected_runs(where, tenant, selection, running, with_status=with_status)

        def count_all(recent: _Recent) -> Counted:
            where = Conditions()
            runs = selected(where, with_status=False)
            query = f"SELECT min(at_us), max(at_us) FROM {runs} WHERE {where}"
            [(first_us, last_us)] = self._link.once(query, *where.values)
            length_us, where = period_us((last_us or 0) - (first_us or 0)), Conditions()
            runs = selected(where, with_status=True)
            group = f"at_us / {length_us} * {length_us}, flow, status"
            query = f"SELECT {group}, count(*), {_SUMS} FROM {runs} WHERE {where} GROUP BY 1, 2, 3"
            if recent:
                query += f"""
                    UNION ALL SELECT {group}, 0, {_SUMS}
                    FROM (
                        SELECT started AS its_run, {_AMOUNTS} FROM {_as_rows(where, recent)}
                    ) AS charge, LATERAL (
                        SELECT at_us, flow, status FROM {runs}
                        WHERE {where} AND position = its_run OFFSET 0
                    ) AS run GROUP BY 1, 2, 3
                """
            return Counted(length_us, tuple(map(Count.of, self._link.once(query, *where.values))))

        return self._in_snapshot(tenant, count_all)

    def spending(self, tenant: str, wanted: SpendingSelection) -> Spending:
        def add_up(recent: _Recent) -> Spending:
            link, where = self._link, Conditions()
            self._check_all_read(tenant, wanted, recent)
            groupings = {wanted.by, *(wanted.within or ())[:1]}
            if groupings & _OF_CALLS:
                rows = _of_calls(where, tenant, wanted, recent)
            else:
                rows = _of_runs(where, tenant, wanted, recent)
            key, name = _column(where, wanted.by), "key"
            groups = f"SELECT {key} AS key, {_SUMS} FROM ({rows}) AS charge GROUP BY 1"
            if wanted.by == "run":  # Equal ones come newest first.
                own = f"tenant = {where.bound(tenant)} AND position = -key"
                name = f"(SELECT run_id FROM affidavit.runs WHERE {own})"
                if groupings & _OF_CALLS:
                    link.once(_RUN_BY_RUN)
                    groups = f"""
                        SELECT -started AS key, {_SUMS} FROM ({rows}) AS charge
                        GROUP BY started ORDER BY started DESC
                    """
                else:
                    groups = f"SELECT -started AS key, {_AMOUNTS} FROM ({rows}) AS run"
            query = f"""
                WITH groups AS MATERIALIZED (SELECT * FROM ({groups}) AS found WHERE calls > 0)
                SELECT count(*), NULL AS key, NULL AS name, {_SUMS} FROM groups
                UNION ALL SELECT NULL, key, {name}, {_AMOUNTS} FROM (
                    SELECT * FROM groups ORDER BY {_ORDER}
                    LIMIT {where.bound(wanted.limit)} OFFSET {where.bound(wanted.offset)}
                ) AS page
                ORDER BY count NULLS LAST, {_ORDER}
            """
            total, *page = link.once(query, *where.values)
            query = """
                SELECT count(*) FROM affidavit.erased_runs WHERE tenant = $1 AND dropped_us >= $2
            """
            [(dropped,)] = link.once(query, tenant, wanted.period_us[0])
            return spending_of(wanted.by, (total[0], *total[3:]), (r[2:] for r in page), dropped)

        return self._in_snapshot(tenant, add_up)

    def _check_all_read(self, tenant: str, wanted: SpendingSelection, recent: _Recent) -> None:
        where = Conditions()
        where.add("tenant = {}", tenant)
        _in_period(where, wanted)
        charges = _charges(where, [row for row in recent if "unread" in row])
        query = f"""
            SELECT (
                SELECT run_id FROM affidavit.runs
                WHERE tenant = charge.tenant AND position = started
            ), unread
            FROM {charges} WHERE unread IS NOT NULL AND {where} ORDER BY 1, 2 LIMIT 1
        """
        for run_id, seq in self._link.once(query, *where.values):
            raise unread_event(run_id, seq)

    def _in_snapshot(self, tenant: str, work: Callable[[_Recent], T]) -> T:
        link = self._link

        def in_one_transaction() -> T:
            with link.connection.transaction():
                link.once(_SNAPSHOT)
                recent: _Recent = []
                found = link.once(_UNCHARGED, tenant, [*KINDS])
                for (*run, unsettled), rows in groupby(found, lambda row: row[:4]):
                    charges, _ = charged(unsettled, (Entry._make(row[4:]) for row in rows))
                    recent += charge_rows(tenant, run[0], run[1], run[2], charges)
                return work(recent)

        return link.retrying(in_one_transaction)


def _as_rows(where: Conditions, recent: _Recent) -> str:
    rows = where.bound(json_text(recent))
    return f"jsonb_populate_recordset(NULL::affidavit.run_charges, {rows}::jsonb)"


def _charges(where: Conditions, recent: _Recent) -> str:
    if not recent:
        return "affidavit.run_charges AS charge"
    return f"""(
        SELECT * FROM affidavit.run_charges UNION ALL SELECT * FROM {_as_rows(where, recent)}
    ) AS charge"""


def _in_period(where: Conditions, wanted: SpendingSelection) -> None:
    """That a row has a try in the period."""
    where.add("last_us >= {}", wanted.since_us)
    where.add("first_us < {}", wanted.until_us)


def _is_whole(wanted: SpendingSelection) -> str:
    """That all of a row's tries are in the period."""
    return "first_us >= {:d} AND last_us < {:d}".format(*wanted.period_us)


def _parts(wanted: SpendingSelection) -> str:
    """The amounts of a row of `run_charges` that fall in the period."""
    if (wanted.since_us, wanted.until_us) == (None, None):
        return _AMOUNTS
    period = "{:d}, {:d}".format(*wanted.period_us)
    return ", ".join(
        f"""CASE WHEN {_is_whole(wanted)} THEN {amount}
        ELSE affidavit.part(tries, {place}, {period}){"" if "usd" in amount else "::bigint"}
        END AS {amount}"""
        for place, amount in enumerate(AMOUNTS, 1)
    )


def _column(where: Conditions, by: str) -> str:
    if by.startswith(LABEL):
        return f'(labels ->> {where.bound(by.removeprefix(LABEL))}::text) COLLATE "C"'
    return {"flow": "flow", "tool": "tool", "model": "model", "run": "started"}[by]


def _choose(where: Conditions, tenant: str, wanted: SpendingSelection) -> None:
    where.add("tenant = {}", tenant)
    where.one_of("mode", wanted.modes)
    where.add("flow = {}", wanted.runs.flow)
    with_labels(where, wanted.runs.labels)
    if wanted.within is None:
        return
    by, key = wanted.within
    if key is None:
        where.require(f"{_column(where, by)} IS NULL")
    elif by == "run":
        first = f"tenant = {where.bound(tenant)} AND run_id = {{}} AND seq = 1"
        where.add(f"started = (SELECT position FROM affidavit.events WHERE {first})", key)
    else:
        where.add(f"{_column(where, by)} = {{}}", key)


def _of_calls(where: Conditions, tenant: str, wanted: SpendingSelection, recent: _Recent) -> str:
    """The chosen rows of `run_charges`. The planner leaves out the join if no label is needed."""
    _choose(where, tenant, wanted)
    _in_period(where, wanted)
    return f"""
        SELECT started, flow, labels, tool, model, {_parts(wanted)}
        FROM {_charges(where, recent)} LEFT JOIN (
            SELECT tenant, position AS started, labels FROM affidavit.runs
        ) AS run USING (tenant, started)
        WHERE {where}
    """


def _of_runs(where: Conditions, tenant: str, wanted: SpendingSelection, recent: _Recent) -> str:
    """A row for each chosen run: its totals if those will do, or else the sum of its finer rows."""
    _choose(where, tenant, wanted)
    runs = "(SELECT position AS started, * FROM affidavit.runs) AS run"
    totals = f"SELECT started, flow, labels, {_AMOUNTS} FROM {runs} WHERE {where}"
    totals += f" AND {_is_whole(wanted)}"
    overlaps = "last_us >= {:d} AND first_us < {:d}".format(*wanted.period_us)
    finer = []
    if (wanted.since_us, wanted.until_us) != (None, None):
        finer.append(f"{overlaps} AND NOT ({_is_whole(wanted)})")
    parts = f"SELECT started AS its_run, {_parts(wanted)} FROM {{}} WHERE {overlaps}"
    chosen = f"SELECT started, flow, labels FROM {runs} WHERE {where}"
    latest = ""
    # With OFFSET, each side is looked up by its index, whatever the planner guesses of the other.
    if recent:
        running = where.bound([*{row["started"] for row in recent}])
        finer.append(f"started = ANY({running}::bigint[])")
        totals += f" AND NOT {finer[-1]}"
        latest = f"""
            UNION ALL SELECT run.*, part.* FROM ({parts.format(_as_rows(where, recent))}) AS part,
                LATERAL ({chosen} AND started = its_run OFFSET 0) AS run
        """
    if not finer:
        return totals
    return f"""
        {totals} UNION ALL SELECT started, flow, labels, {_SUMS} FROM (
            SELECT run.*, part.* FROM ({chosen} AND ({" OR ".join(finer)})) AS run, LATERAL (
                {parts.format("affidavit.run_charges")} AND started = run.started OFFSET 0
            ) AS part {latest}
        ) AS parts GROUP BY started, flow, labels
    """
