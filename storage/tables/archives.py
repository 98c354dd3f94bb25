"""Where a tenant's runs were archived, which its chain of erasures records."""

from affidavit.contracts.record.chain import Entry
from affidavit.storage.archive.spans import Span
from affidavit.storage.buckets.locations import without_credentials
from affidavit.storage.disk import Connection
from affidavit.storage.tables.tombstones import CHAIN, next_entry

KIND = "store.archived"

# Format 1 recorded only drops.
_REACHED = f"""
    SELECT try(body ->> 'archive') AS location FROM events
    WHERE run_id = '{CHAIN}' AND tenant = ? AND location IS NOT NULL
    GROUP BY location
    HAVING max(coalesce((body ->> 'through')::BIGINT, position)) >= ?
    ORDER BY min(position)
"""

_NOTED = f"""
    SELECT 1 FROM events
    WHERE run_id = '{CHAIN}' AND tenant = ?
        AND try(body ->> 'archive') = ? AND try((body ->> 'through')::BIGINT) >= ?
"""

_ERASED = f"""
    SELECT run_id FROM events
    WHERE kind = 'run.sealed' AND tenant = $tenant AND position > $after AND position <= $last
        AND run_id IN (
            SELECT unnest(body ->> '$.runs[*]') FROM events
            WHERE run_id = '{CHAIN}' AND tenant = $tenant
        )
"""


def reaching(connection: Connection, tenant: str, position: int) -> tuple[str, ...]:
    """Those that may have a run which was sealed at `position` or later."""
    rows = connection.execute(_REACHED, [tenant, position]).fetchall()
    return tuple(dict.fromkeys(without_credentials(location) for (location,) in rows))


def next_note(
    connection: Connection, tenant: str, location: str, span: Span, at_us: int
) -> Entry | None:
    """`None` if the record already says that the archive reaches that far."""
    if connection.execute(_NOTED, [tenant, location, span.last]).fetchall():
        return None
    return next_entry(connection, tenant, at_us, KIND, {"archive": location, "through": span.last})


def erased_in(connection: Connection, tenant: str, span: Span) -> tuple[str, ...]:
    values = {"tenant": tenant, "after": span.after, "last": span.last}
    return tuple(run_id for (run_id,) in connection.execute(_ERASED, values).fetchall())
