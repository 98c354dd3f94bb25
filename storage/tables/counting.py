"""Counting sealed runs, a stretch of the table at a time, so that no writer waits for long."""

from typing import Any

from affidavit.contracts.reading.activity import Count, Counted, period_us
from affidavit.contracts.reading.selection import Selection
from affidavit.storage.disk import Connection

STRETCH_EVENTS = 100_000


def count(connection: Connection, tenant: str, wanted: Selection, after: int, end: int) -> Counted:
    values: dict[str, Any] = {
        "tenant": tenant,
        "low": after,
        "high": after + STRETCH_EVENTS,
        "since": -(2**63) if wanted.since_us is None else wanted.since_us,
        "until": 2**63 - 1 if wanted.until_us is None else wanted.until_us,
    }
    position = values["high"] if values["high"] < end else None
    [times] = connection.execute(f"SELECT min(at_us), max(at_us) {_SEALED}", values).fetchall()
    if times[0] is None:
        return Counted((), (), position)
    values |= {
        "length": period_us(times[1] - times[0]),
        "flow": wanted.flow,
        "modes": list(wanted.modes),
        "statuses": list(wanted.statuses),
    }
    rows = connection.execute(_COUNTS, values).fetchall()
    return Counted(tuple(map(Count._make, rows)), tuple(times), position)


_SEALED = """
    FROM events WHERE kind = 'run.sealed' AND tenant = $tenant
        AND position > $low AND position <= $high AND at_us >= $since AND at_us < $until
"""

_COUNTS = f"""
    WITH sealed AS (
        SELECT at_us, try(body ->> [
            '$.status', '$.totals.flow', '$.totals.mode', '$.totals.tokens', '$.totals.usd'
        ]) AS said
        {_SEALED}
    )
    SELECT
        at_us // $length * $length, said[2], said[1], count(*),
        coalesce(sum(try_cast(said[4] AS HUGEINT)), 0),
        coalesce(sum(try_cast(
            replace(try_cast(said[5] AS DECIMAL(38, 18))::VARCHAR, '.', '') AS HUGEINT
        )), 0)
    FROM sealed
    WHERE said[2] = coalesce($flow::VARCHAR, said[2])
        AND if($modes::VARCHAR[] = [], said[3] <> 'replay', list_contains($modes, said[3]))
        AND ($statuses::VARCHAR[] = [] OR list_contains($statuses, said[1]))
    GROUP BY ALL
"""
