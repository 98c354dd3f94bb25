"""Reading the events that spending is added up from, a stretch at a time."""

from collections.abc import Collection

from affidavit.contracts.record.chain import Entry
from affidavit.contracts.summaries.spending import KINDS, Stretch
from affidavit.storage.local.tables import erasures
from affidavit.storage.local.tables.payloads import among
from affidavit.storage.sql import EVENT_COLUMNS, Connection, one_of

STRETCH_EVENTS = 2_000


def stretch(
    connection: Connection, tenant: str, after: int, end: int, period_us: tuple[int, int] | None
) -> Stretch:
    if period_us is not None:
        query = """
            SELECT position FROM events
            WHERE position > ? AND position <= ? AND at_us >= ? AND at_us < ?
                AND tenant = ? AND kind = 'call.intent'
            ORDER BY position LIMIT 1
        """
        found = connection.execute(query, [after, end, *period_us, tenant]).fetchall()
        if not found:
            return Stretch((), end)
        # Whole stretches are skipped, so that the starts of most runs are still met on the way.
        after += (found[0][0] - 1 - after) // STRETCH_EVENTS * STRETCH_EVENTS
    last = min(after + STRETCH_EVENTS, end)
    query = f"""
        SELECT {EVENT_COLUMNS} FROM events
        WHERE position > ? AND position <= ? AND tenant = ? AND {one_of("kind", KINDS)}
        ORDER BY position
    """
    rows = connection.execute(query, [after, last, tenant]).fetchall()
    return Stretch(tuple(map(Entry._make, rows)), last)


def starts(connection: Connection, tenant: str, run_ids: Collection[str]) -> tuple[Entry, ...]:
    # Positions first, so that no other run's body is decompressed.
    query = """
        SELECT position FROM events
        WHERE seq = 1 AND tenant = ? AND run_id IN (SELECT unnest(string_split(?, chr(10))))
    """
    found = connection.execute(query, [tenant, "\n".join(run_ids)]).fetchall()
    if not found:
        return ()
    query = f"SELECT {EVENT_COLUMNS} FROM events WHERE {among('position', {p for (p,) in found})}"
    return tuple(map(Entry._make, connection.execute(query).fetchall()))


def dropped_since(connection: Connection, tenant: str, since_us: int) -> int:
    query = """
        SELECT coalesce(sum(try(json_array_length(body, 'runs'))), 0) FROM events
        WHERE run_id = ? AND kind = ? AND tenant = ? AND at_us >= ?
            AND try(body ->> 'archive') IS NOT NULL
    """
    values = [erasures.CHAIN, erasures.ERASED, tenant, since_us]
    [(count,)] = connection.execute(query, values).fetchall()
    return int(count)
