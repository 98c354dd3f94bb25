"""What has been used of quotas, and the runs that are parked on them."""

from collections.abc import Sequence
from typing import Any

from affidavit.contracts.labels import Labels
from affidavit.contracts.quotas.rules import (
    DIMENSIONS,
    Standing,
    listed_allowances,
    period_around,
    standing_from,
)
from affidavit.contracts.quotas.tally import NOTHING, Charge, Tally
from affidavit.contracts.record.quota_lines import NO_LINE, start_of_names
from affidavit.contracts.values.jsontext import loads
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.queries import Conditions, label_text
from affidavit.storage.protocols import LineHead, Parked, ParkedSelection, QuotaListing

CHARGE_COLUMNS = ", ".join(Charge._fields)
_CHARGES = """(
    SELECT jsonb_agg(jsonb_build_array(
        tenant, run_id, call, at_us, tokens::text, usd::text, drawn_on,
        in_flight AND EXISTS (
            SELECT FROM affidavit.open_runs AS run JOIN affidavit.hosts ON id = host
            WHERE (run.tenant, run.run_id) = (charge.tenant, charge.run_id) AND NOT lapsed
        ),
        request
    )) FROM affidavit.quota_charges AS charge
)"""
"""A reservation with no live owner counts as spent."""
_STATE = f"""
    SELECT (
        SELECT jsonb_agg(jsonb_build_array(tenant, id, first_us, revision, terms)
            ORDER BY tenant, first_us, id)
        FROM affidavit.quotas
    ), {_CHARGES}
"""
_USE = f"""
    SELECT (
        SELECT jsonb_agg((
            SELECT ARRAY[calls, tokens, usd]::text[] FROM affidavit.quota_use
            WHERE (quota, value, start_us, end_us) = (w.quota, w.value, w.start_us, w.end_us)
        ) ORDER BY n)
        FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[])
            WITH ORDINALITY AS w(quota, value, start_us, end_us, n)
    ), {_CHARGES}
"""
_PRUNE = """
    DELETE FROM affidavit.quota_use WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM affidavit.quota_use,
            least($1, (extract(epoch FROM now()) * 1e6)::bigint) AS now_us
        WHERE quota NOT IN (SELECT id FROM affidavit.quotas) OR (
            start_us > 0 AND start_us < now_us AND end_us + 2 * (end_us - start_us) < now_us
        )
        LIMIT $2 FOR UPDATE OF quota_use SKIP LOCKED
    )) RETURNING 1
"""
_PRUNED_AT_ONCE = 20_000


def charge_from(row: Sequence[Any]) -> Charge:
    charge = Charge._make(row)
    drawn_on = tuple(map(tuple, loads(row[6])))
    return charge._replace(tokens=int(row[4]), usd=int(row[5]), drawn_on=drawn_on)


def prune(link: Link, host_us: int) -> bool:
    """Forget some periods that have long ended, and removed quotas. True if more remain.

    The server's clock must agree, or a host whose own is ahead would refill every quota.
    """
    return len(link.rows(_PRUNE, host_us, _PRUNED_AT_ONCE)) == _PRUNED_AT_ONCE


class QuotaQueries:
    _link: Link
    _follower: Follower
    _last_state: tuple[list[tuple[str, Standing]], list[Charge]] = [], []

    def quota_state(self) -> tuple[list[tuple[str, Standing]], list[Charge]]:
        [(quotas, charges)] = self._link.rows(_STATE)
        standing = [(tenant, standing_from(*row)) for tenant, *row in quotas or ()]
        self._last_state = standing, list(map(charge_from, charges or ()))
        return self._last_state

    def quota_use(self, wanted: Sequence[tuple[str, str, int, int]]) -> list[tuple[int, ...]]:
        """It leaves out reservations made since `quota_state`, which would be taken for spent."""
        [(counts, charges)] = self._link.rows(_USE, *map(list, zip(*wanted, strict=True)))
        standing, earlier = self._last_state
        known = {charge[:4] for charge in earlier}
        later = [charge_from(row) for row in charges or () if tuple(row[:4]) not in known]
        held = Tally(standing, later).in_flight
        return [
            tuple(
                int(count) - part
                for count, part in zip(used or NOTHING, held.get(place[:3], NOTHING), strict=True)
            )
            for place, used in zip(wanted, counts, strict=True)
        ]

    def may_have_use(self, quota_id: str, value: str) -> bool:
        return True

    def quota_lines(self, wanted: ParkedSelection) -> list[tuple[str, int, int]]:
        where = Conditions()
        query = f"""
            SELECT line, min(need), max(need) FROM {self._parked(where, wanted)}
            GROUP BY line ORDER BY line COLLATE "C"
        """
        return [(line, int(a), int(b)) for line, a, b in self._link.rows(query, *where.values)]

    def first_in_lines(self, wanted: ParkedSelection, heads: Sequence[LineHead]) -> list[Parked]:
        where = Conditions()
        parked = self._parked(where, wanted)
        lines, *numbers = (where.bound([*map(str, column)]) for column in zip(*heads, strict=True))
        query = f"""
            SELECT tenant, run_id, line, need FROM (
                SELECT *, row_number() OVER (PARTITION BY line ORDER BY started, need) AS place
                FROM {parked} JOIN unnest(
                    {lines}::text[], {", ".join(f"{each}::numeric[]" for each in numbers)}
                ) AS heads(line, room, whole, most) USING (line)
                WHERE need <= room OR need > whole
            ) AS ranked WHERE place <= most ORDER BY started, line COLLATE "C", need
        """
        rows = self._link.rows(query, *where.values)
        return [(tenant, run_id, line, int(need)) for tenant, run_id, line, need in rows]

    def _parked(self, where: Conditions, wanted: ParkedSelection) -> str:
        unbound = ["false"]
        for _, quota in self._follower.quotas:
            lacks = [
                f"strpos(coalesce(labels, ''), {where.bound(label_text(pair))}) = 0"
                for pair in quota.terms.where
            ]
            if lacks:
                start = where.bound(start_of_names(quota.id))
                unbound.append(f"starts_with(quota, {start}) AND ({' OR '.join(lacks)})")
        where.add("coalesce(due_us > {}, true)", wanted.now_us)
        where.one_of("tenant", wanted.tenants)
        where.one_of("flow", wanted.flows)
        return f"""(
            SELECT tenant, run_id, started, need::numeric,
                CASE WHEN {" OR ".join(unbound)} THEN '{NO_LINE}' ELSE quota END AS line
            FROM affidavit.open_requests JOIN affidavit.open_runs USING (tenant, run_id)
            WHERE quota IS NOT NULL AND paused AND {where}
        ) AS parked"""

    def quota_listing(
        self, tenant: str, now_us: int, labels: Labels | None, limit: int
    ) -> tuple[QuotaListing, ...]:
        own = [quota for its_tenant, quota in self._follower.quotas if its_tenant == tenant]
        listed = []
        for quota, value in listed_allowances(own, labels):
            rows = self._most_used(quota, now_us, value, limit)
            used = tuple((row[0], int(row[1]), int(row[2]), int(row[3])) for row in rows)
            unused = () if value is None else ((value, 0, 0, 0),)
            listed.append((quota.terms, quota.first_us, rows[0][4] if rows else 0, used or unused))
        return tuple(listed)

    def _most_used(
        self, quota: Standing, now_us: int, value: str | None, limit: int
    ) -> list[tuple[Any, ...]]:
        where = Conditions()
        start_us, end_us = period_around(quota.terms.period, now_us)
        where.add("quota = {}", quota.id)
        where.add("start_us = {}", start_us)
        where.add("end_us = {}", end_us)
        where.add("value = {}", value)
        shares = [
            f"{dimension} / {where.bound(max(most, 1))}"
            for dimension, most in zip(DIMENSIONS, quota.limits, strict=True)
            if most is not None
        ]
        query = f"""
            SELECT value, calls, tokens, usd, count(*) OVER () FROM affidavit.quota_use
            WHERE {where} AND calls > 0
            ORDER BY greatest({", ".join(shares)}) DESC, value LIMIT {where.bound(limit)}
        """
        return self._link.rows(query, *where.values)
