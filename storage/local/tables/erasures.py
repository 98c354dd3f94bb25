"""The store's own record of erasures and archiving, with the tables `tombstones` and `dropped`.

Each tenant has one chain of such events, kept in `events` as if it were a run.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import sha256

from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry, entry_hash
from affidavit.contracts.record.conditions import WITHHELD_CHAIN
from affidavit.storage.buckets import without_credentials
from affidavit.storage.maintenance import ERASED_KIND, ERASURE_CHAIN, SealRange
from affidavit.storage.sql import Connection, literal

CHAIN, ERASED = ERASURE_CHAIN, ERASED_KIND
OWNING_RUN = f"regexp_replace(run_id, '^{WITHHELD_CHAIN}(.*):[0-9]+$', '\\1')"
"""SQL for the run that an event is dropped with. The refusal of an intent goes with its run."""
ARCHIVED = "store.archived"
ERASED_RUNS = f"""
    SELECT tenant, unnest(try(body ->> '$.runs[*]')) AS run_id FROM events
    WHERE run_id = '{CHAIN}' AND kind = '{ERASED}'
"""
"""SQL for the runs that an erasure or a drop has taken."""


class ErasedRuns:
    """Erasures' events are read once, since the next erasure makes a new database."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_any: bool | None = None

    def __contains__(self, key: RunKey) -> bool:
        execute = self._connection.execute
        if self._has_any is None:
            execute(f"""
                CREATE TEMP TABLE erased_runs AS {ERASED_RUNS};
                CREATE INDEX erased_runs_by_id ON erased_runs (run_id)
            """)
            self._has_any = bool(execute("FROM erased_runs LIMIT 1").fetchall())
        query = f"FROM erased_runs WHERE run_id = {literal(key[1])}"
        return self._has_any and key in execute(query).fetchall()


def tombstones_hash(refs: Iterable[Ref]) -> str:
    """The hash of an erasure's sorted tombstones, which its event records."""
    hasher = sha256()
    for ref in refs:
        hasher.update(f"{ref}\n".encode())
    return hasher.hexdigest()


def next_erasure(
    connection: Connection,
    tenant: str,
    *,
    at_us: int,
    by: str,
    runs: Sequence[str],
    rows: int,
    tombstones: str,
    payloads: int,
    archive: str | None,
    secrets: Sequence[str],
    signals: Sequence[str],
    appends: Sequence[Mapping[str, object]],
) -> Entry:
    """An erasure's event. `rows` counts those it deletes, so an audit can explain the gaps."""
    fields = {"by": by, "runs": runs, "payloads": payloads, "rows": rows, "tombstones": tombstones}
    fields |= {} if archive is None else {"archive": archive}
    fields |= {"secrets": secrets} if secrets else {}
    fields |= {"signals": signals} if signals else {}
    fields |= {"appends": appends} if appends else {}
    return _entry_after(tenant, _last(connection, tenant), at_us, ERASED, fields)


def _last(connection: Connection, tenant: str) -> tuple[int, str]:
    query = "SELECT seq, hash FROM events WHERE run_id = ? AND tenant = ? ORDER BY seq DESC LIMIT 1"
    [(last, previous)] = connection.execute(query, [CHAIN, tenant]).fetchall() or [(0, "")]
    return last, previous


def _entry_after(
    tenant: str, last: tuple[int, str], at_us: int, kind: str, fields: Mapping[str, object]
) -> Entry:
    """`last` is the `seq` and hash of the chain's last event."""
    columns = tenant, CHAIN, last[0] + 1, at_us, kind, json.dumps(fields, separators=(",", ":"))
    return Entry(*columns, entry_hash(last[1], *columns))


def tombstones(connection: Connection, tenant: str, refs: Collection[Ref]) -> dict[Ref, int]:
    """For those that have a tombstone, the `seq` of the last erasure that left one."""
    if not refs:
        return {}
    query = """
        SELECT ref, max(erasure) FROM tombstones
        WHERE tenant = ? AND ref IN (SELECT unnest(string_split(?, ','))) GROUP BY ref
    """
    return dict(connection.execute(query, [tenant, ",".join(refs)]).fetchall())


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
        AND run_id IN (SELECT run_id FROM ({ERASED_RUNS}) WHERE tenant = $tenant)
"""


def archives_since(connection: Connection, tenant: str, position: int) -> tuple[str, ...]:
    """The archives that may have a run which was sealed at `position` or later."""
    rows = connection.execute(_REACHED, [tenant, position]).fetchall()
    return tuple(dict.fromkeys(without_credentials(location) for (location,) in rows))


def next_note(
    connection: Connection, tenant: str, location: str, span: SealRange, at_us: int
) -> Entry | None:
    """The event that says how far an archive reaches. `None` if the record says so already."""
    if connection.execute(_NOTED, [tenant, location, span.last]).fetchall():
        return None
    return note_after(tenant, _last(connection, tenant), location, span, at_us)


def note_after(
    tenant: str, last: tuple[int, str], location: str, span: SealRange, at_us: int
) -> Entry:
    return _entry_after(tenant, last, at_us, ARCHIVED, {"archive": location, "through": span.last})


def erased_in(connection: Connection, tenant: str, span: SealRange) -> tuple[str, ...]:
    values = {"tenant": tenant, "after": span.after, "last": span.last}
    return tuple(run_id for (run_id,) in connection.execute(_ERASED, values).fetchall())


def is_dropped(connection: Connection, tenant: str, run_id: str) -> bool:
    query = "SELECT 1 FROM dropped WHERE run_id = ? AND tenant = ? LIMIT 1"
    return bool(connection.execute(query, [run_id, tenant]).fetchall())
