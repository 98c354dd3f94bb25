"""A `NoticeProgress` in two tables, and the turns that hosts take to send notices."""

from attrs import astuple

from affidavit.storage.notices import (
    MOST_NEW,
    MOST_RETRIES,
    NOTICE_KINDS,
    NoticeProgress,
    Owed,
    OwedBatch,
    Tenants,
)
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link, Rows

_AGAIN_US = 250_000
"""How soon a host asks again, when it was another's turn."""
_STRETCH_EVENTS = 100_000
_OURS = "($1::text[] IS NULL OR tenant = ANY($1))"
_BEGIN = """
    INSERT INTO affidavit.notice_positions
    SELECT unnest($1::text[]), coalesce(
        (SELECT position FROM affidavit.notice_positions WHERE tenant = ''), $2
    ) ON CONFLICT DO NOTHING RETURNING affidavit.be_durable()
"""
# The latest ones too, since `NoticeProgress` tries those at once if the clock has gone back.
_FAILED = f"""
    (SELECT * FROM affidavit.failed_notices WHERE {_OURS} ORDER BY retry_us LIMIT $2) UNION
    (SELECT * FROM affidavit.failed_notices WHERE {_OURS} ORDER BY retry_us DESC LIMIT $2)
"""
_UNTRIED = """
    SELECT position, tenant, run_id, seq FROM affidavit.events
    WHERE position > $1 AND position <= $2 AND kind = ANY($3::text[]) AND position > coalesce(
        ($5::bigint[])[array_position($4::text[], tenant)], $6
    )
    ORDER BY position LIMIT $7
"""
_ADVANCE = f"UPDATE affidavit.notice_positions SET position = $2 WHERE {_OURS} AND position < $2"
_UNHURRIED = "RETURNING set_config('synchronous_commit', 'off', true)"
"""If it is lost in a crash, a notice is sent again."""
_FAIL = f"""
    WITH advanced AS ({_ADVANCE} AND $6 = 1)
    INSERT INTO affidavit.failed_notices VALUES ($2, $3, $4, $5, $6, $7)
    ON CONFLICT (position) DO UPDATE SET failures = $6, retry_us = $7
    RETURNING affidavit.be_durable()
"""


class NoticeTables:
    """A store's `Notices`."""

    _link: Link
    _follower: Follower
    _has_turn = False

    def begin_notices(self, tenants: Tenants) -> None:
        self._link.rows(_BEGIN, [""] if tenants is None else [*tenants], self._follower.position)

    def owed_notices(self, tenants: Tenants, now_us: int) -> OwedBatch:
        link, host = self._link, self._follower.host
        if self._has_turn or (batch := self._batch(tenants, now_us)).owed:
            turn = "SELECT affidavit.take_turn($1, $2)"
            self._has_turn = link.value(turn, host, _listed(tenants))
            batch = (
                self._batch(tenants, now_us)
                if self._has_turn
                else OwedBatch((), now_us + _AGAIN_US)
            )
        if self._has_turn and not batch.owed:
            link.rows(f"DELETE FROM affidavit.notifiers WHERE host = $1 {_UNHURRIED}", host)
            self._has_turn = False
        return batch

    def settle_notice(self, tenants: Tenants, owed: Owed, failed_us: int | None) -> None:
        progress = NoticeProgress()
        progress.settle(tenants, owed, failed_us)
        if failed := progress.failed.get(owed.position):
            self._link.rows(_FAIL, _listed(tenants), *astuple(failed))
        elif owed.failures:
            query = f"DELETE FROM affidavit.failed_notices WHERE position = $1 {_UNHURRIED}"
            self._link.rows(query, owed.position)
        else:
            self._link.rows(f"{_ADVANCE} {_UNHURRIED}", _listed(tenants), owed.position)

    def _batch(self, tenants: Tenants, now_us: int) -> OwedBatch:
        link, ours, end = self._link, _listed(tenants), self._follower.position
        assert end is not None
        query = f"SELECT * FROM affidavit.notice_positions WHERE {_OURS}"
        after: dict[str, int] = dict(link.rows(query, ours))
        first, new = min(after.values(), default=end), Rows()
        while first < end and not new:
            last = min(first + _STRETCH_EVENTS, end)
            places = [*after], [*after.values()], after.get("", end)
            new = link.rows(_UNTRIED, first, last, [*NOTICE_KINDS], *places, MOST_NEW)
            if not new:
                link.rows(f"{_ADVANCE} {_UNHURRIED}", ours, first := last)
        failed = {row[0]: Owed(*row) for row in link.rows(_FAILED, ours, MOST_RETRIES)}
        return NoticeProgress(after, failed).batch(tenants, [Owed(*row) for row in new], now_us)


def _listed(tenants: Tenants) -> list[str] | None:
    return None if tenants is None else [*tenants]
