"""The quotas in force, and what has been used of them."""

from collections.abc import Sequence

from affidavit.contracts.quotas.rules import (
    Standing,
    standing_from,
)
from affidavit.contracts.quotas.tally import NOTHING, Charge, Tally
from affidavit.storage.conditions import Conditions
from affidavit.storage.local.tables.quotas import charge_from
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link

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

    def _standing(self) -> list[tuple[str, Standing]]:
        return self._follower.quotas

    def _use_in(
        self, where: Conditions, quota_id: str, period_us: tuple[int, int], value: str | None
    ) -> str:
        where.add("quota = {}", quota_id)
        where.add("start_us = {}", period_us[0])
        where.add("end_us = {}", period_us[1])
        where.add("value = {}", value)
        return f"SELECT value, calls, tokens, usd FROM affidavit.quota_use WHERE {where}"
