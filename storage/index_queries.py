"""The questions about open runs, their requests and quotas that both stores answer in one SQL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from affidavit.contracts.labels import Labels
from affidavit.contracts.names import RunKey
from affidavit.contracts.once.table import Holder
from affidavit.contracts.quotas.rules import DIMENSIONS, Standing, listed_allowances, period_around
from affidavit.contracts.record.indexes import OPEN_REQUESTS, OPEN_RUNS, UNWOKEN_MODES, Index
from affidavit.contracts.record.quota_lines import NO_LINE, start_of_names
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.listings import (
    PERSONS_KINDS,
    DueRun,
    DueSelection,
    RequestSelection,
    RunnableRun,
)
from affidavit.contracts.vocabulary import LINKED_MODES
from affidavit.storage.conditions import Conditions
from affidavit.storage.protocols import LineHead, Parked, ParkedSelection, QuotaListing


class IndexQueries(ABC):
    """A part of `Queries` and of `Quotas`, whose docstrings say what each method gives."""

    unwritable: Refusal | None

    @abstractmethod
    def _rows(self, query: str, where: Conditions) -> Sequence[Any]: ...

    @abstractmethod
    def _indexed(self, index: Index[Any], wanted: Callable[[Any], bool] | None = None) -> str:
        """SQL for an index's rows, to follow a FROM. It may lack those that aren't `wanted`."""

    @abstractmethod
    def _amount(self, text: str) -> str:
        """SQL for the whole number in this text, which may pass 64 bits."""

    @abstractmethod
    def _standing(self) -> Sequence[tuple[str, Standing]]:
        """The quotas in force, each with its tenant."""

    @abstractmethod
    def _use_in(
        self, where: Conditions, quota_id: str, period_us: tuple[int, int], value: str | None
    ) -> str:
        """A query of `value` and `DIMENSIONS`, with a row for each allowance or for that one."""

    @abstractmethod
    def _last_position(self) -> int: ...

    @abstractmethod
    def holders(self, keys: Collection[tuple[str, str]]) -> Mapping[tuple[str, str], Holder]: ...

    def unpaused_runs(self) -> tuple[RunKey, ...]:
        query = f"""
            SELECT tenant, run_id FROM {self._indexed(OPEN_RUNS)}
            WHERE runnable AND NOT paused ORDER BY position
        """
        return tuple(self._rows(query, Conditions()))

    def due_runs(
        self, wanted: DueSelection, after: tuple[int, int], limit: int
    ) -> tuple[int, tuple[DueRun, ...]]:
        where = _wakeable(wanted.tenants, wanted.flows)
        (where.none_of if wanted.other_plans else where.one_of)("fingerprint", wanted.plans)
        due, position, seen_position, seen_us, most = map(
            where.bound, (*after, wanted.seen_position, wanted.seen_us, limit)
        )
        query = f"""
            SELECT due_us, position, tenant, run_id
            FROM {self._indexed(OPEN_RUNS, lambda run: run.due_us is not None)}
            WHERE {where} AND due_us >= {due} AND (due_us, position) > ({due}, {position})
                AND (position > {seen_position} OR due_us > {seen_us})
            ORDER BY due_us, position LIMIT {most}
        """
        return self._last_position(), tuple(self._rows(query, where))

    def runnable_runs(
        self, tenants: tuple[str, ...] | None, flows: tuple[str, ...], seen_position: int
    ) -> tuple[int, tuple[RunnableRun, ...]]:
        where, end = _wakeable(tenants, flows), self._last_position()
        where.add("(NOT paused OR position > {})", seen_position)
        where.add("position <= {}", end)  # Another host's later change is left to the next call.
        query = f"""
            SELECT tenant, run_id, position, paused, session, fingerprint
            FROM {self._indexed(OPEN_RUNS, lambda run: run.runnable)}
            WHERE runnable AND {where} ORDER BY started
        """
        return end, tuple(self._rows(query, where))

    def open_requests(
        self, tenant: str, wanted: RequestSelection, limit: int, offset: int
    ) -> tuple[tuple[int, str, str], ...]:
        where = _selected_requests(tenant, wanted)
        query = f"""
            SELECT request.position, run_id, id FROM {self._requests()} WHERE {where}
            ORDER BY request.position LIMIT {where.bound(limit)} OFFSET {where.bound(offset)}
        """
        return tuple(self._rows(query, where))

    def request_count(self, tenant: str, wanted: RequestSelection) -> int:
        where = _selected_requests(tenant, wanted)
        [(count,)] = self._rows(f"SELECT count(*) FROM {self._requests()} WHERE {where}", where)
        return int(count)

    def unblocked_runs(self, tenants: tuple[str, ...] | None, now_us: int) -> tuple[RunKey, ...]:
        if not self._may_wake_on("once_key"):
            return ()
        where = _not_due(tenants, now_us)
        query = f"""
            SELECT tenant, run_id, once_key
            FROM {self._requests(lambda row: row.once_key is not None)}
            WHERE {where} AND once_key IS NOT NULL ORDER BY request.position
        """
        waits = self._rows(query, where)
        holders = self.holders({(tenant, key) for tenant, _, key in waits})
        free = ((tenant, run) for tenant, run, key in waits if not holders[tenant, key].is_busy)
        return tuple(dict.fromkeys(free))

    def quota_lines(self, wanted: ParkedSelection) -> list[tuple[str, int, int]]:
        if not self._may_wake_on("quota"):
            return []
        parked, where = self._parked(wanted)
        query = f"SELECT line, min(need), max(need) FROM {parked} GROUP BY line"
        return sorted((line, int(a), int(b)) for line, a, b in self._rows(query, where))

    def first_in_lines(self, wanted: ParkedSelection, heads: Sequence[LineHead]) -> list[Parked]:
        parked, where = self._parked(wanted)
        columns = (
            f"unnest({where.texts(column)}) AS {name}"
            for name, column in zip(LineHead._fields, zip(*heads, strict=True), strict=True)
        )
        query = f"""
            SELECT tenant, run_id, line, need FROM (
                SELECT *, row_number() OVER (PARTITION BY line ORDER BY started, need) AS place
                FROM {parked} JOIN (SELECT {", ".join(columns)}) AS heads USING (line)
                WHERE need <= {self._amount("room")} OR need > {self._amount("whole")}
            ) AS ranked WHERE place <= most::bigint ORDER BY started, line COLLATE "C", need
        """
        rows = self._rows(query, where)
        return [(tenant, run_id, line, int(need)) for tenant, run_id, line, need in rows]

    def quota_listing(
        self, tenant: str, now_us: int, labels: Labels | None, limit: int
    ) -> tuple[QuotaListing, ...]:
        own = [quota for its_tenant, quota in self._standing() if its_tenant == tenant]
        listed = []
        for quota, value in listed_allowances(own, labels):
            rows = self._most_used(quota, now_us, value, limit)
            used = tuple((row[0], int(row[1]), int(row[2]), int(row[3])) for row in rows)
            unused = () if value is None else ((value, 0, 0, 0),)
            listed.append((quota.terms, quota.first_us, rows[0][4] if rows else 0, used or unused))
        return tuple(listed)

    def _most_used(
        self, quota: Standing, now_us: int, value: str | None, limit: int
    ) -> Sequence[Any]:
        """The counts of the allowances nearest a limit, each with how many were used in all."""
        where = Conditions()
        use = self._use_in(where, quota.id, period_around(quota.terms.period, now_us), value)
        shares = [
            f"{dimension} / {max(most, 1):d}"
            for dimension, most in zip(DIMENSIONS, quota.limits, strict=True)
            if most is not None
        ]
        query = f"""
            SELECT value, calls, tokens, usd, count(*) OVER () FROM ({use}) AS used WHERE calls > 0
            ORDER BY greatest({", ".join(shares)}) DESC, value LIMIT {where.bound(limit)}
        """
        return self._rows(query, where)

    def _may_wake_on(self, column: str) -> bool:
        """Whether any request has this column. Mostly none has, and a join would cost more."""
        if self.unwritable:
            return False
        requests = self._indexed(OPEN_REQUESTS, lambda row: getattr(row, column) is not None)
        query = f"SELECT 1 FROM {requests} WHERE {column} IS NOT NULL LIMIT 1"
        return bool(self._rows(query, Conditions()))

    def _requests(self, wanted: Callable[[Any], bool] | None = None) -> str:
        requests, runs = self._indexed(OPEN_REQUESTS, wanted), self._indexed(OPEN_RUNS)
        return f"{requests} AS request JOIN {runs} AS run USING (tenant, run_id)"

    def _parked(self, wanted: ParkedSelection) -> tuple[str, Conditions]:
        """A table of the runs' places in lines. One that its quota no longer binds is in none."""
        where = _not_due(wanted.tenants, wanted.now_us)
        where.one_of("flow", wanted.flows)
        unbound = [
            f"starts_with(quota, {where.bound(start_of_names(quota.id))})"
            f" AND NOT ({where.having_labels(quota.terms.where)})"
            for _, quota in self._standing()
            if quota.terms.where
        ]
        table = f"""(
            SELECT tenant, run_id, started, {self._amount("need")} AS need,
                CASE WHEN {" OR ".join(unbound) or "false"} THEN '{NO_LINE}' ELSE quota END AS line
            FROM {self._requests(lambda row: row.quota is not None)}
            WHERE quota IS NOT NULL AND paused AND {where}
        ) AS parked"""
        return table, where


def _wakeable(tenants: tuple[str, ...] | None, flows: tuple[str, ...]) -> Conditions:
    where = Conditions()
    where.one_of("tenant", tenants)
    where.one_of("flow", flows)
    where.none_of("mode", UNWOKEN_MODES)
    return where


def _not_due(tenants: tuple[str, ...] | None, now_us: int) -> Conditions:
    where = Conditions()
    where.one_of("tenant", tenants)
    where.add("coalesce(due_us > {}, true)", now_us)
    return where


def _selected_requests(tenant: str, wanted: RequestSelection) -> Conditions:
    where = Conditions()
    where.add("tenant = {}", tenant)
    where.add("id IS NOT NULL AND request.position > {}", wanted.after)
    where.one_of("kind", wanted.kinds or None)
    persons = where.among("kind", PERSONS_KINDS)
    where.add(f"({persons} AND expires_us <= {{}}) IS NOT TRUE", wanted.now_us)
    where.add("session = {}", wanted.session)
    where.none_of("mode", LINKED_MODES)
    where.require(where.having_labels(wanted.labels))
    return where
