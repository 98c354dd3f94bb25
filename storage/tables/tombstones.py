"""The record of erasures: a chain of events for each tenant, and the tombstones of each event."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import sha256

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry, entry_hash
from affidavit.storage.disk import Connection

CHAIN = "~erasures"
"""In place of a run id, which can't hold a `~`."""
KIND = "store.erased"


def seal_of(refs: Iterable[Ref]) -> str:
    """What an erasure's event says of its tombstones, which come here in order."""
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
    seal: str,
    payloads: int,
    archive: str | None,
    secrets: Sequence[str],
) -> Entry:
    """`rows` counts those that leave `payloads`, so that an audit can account for the gaps."""
    fields = {"by": by, "runs": runs, "payloads": payloads, "rows": rows, "tombstones": seal}
    fields |= {} if archive is None else {"archive": archive}
    fields |= {"secrets": secrets} if secrets else {}
    return next_entry(connection, tenant, at_us, KIND, fields)


def next_entry(
    connection: Connection, tenant: str, at_us: int, kind: str, fields: Mapping[str, object]
) -> Entry:
    query = "SELECT seq, hash FROM events WHERE run_id = ? AND tenant = ? ORDER BY seq DESC LIMIT 1"
    [(last, previous)] = connection.execute(query, [CHAIN, tenant]).fetchall() or [(0, "")]
    columns = tenant, CHAIN, last + 1, at_us, kind, json.dumps(fields, separators=(",", ":"))
    return Entry(*columns, entry_hash(previous, *columns))


def latest(connection: Connection, tenant: str, refs: Collection[Ref]) -> dict[Ref, int]:
    """For those that have a tombstone, the `seq` of the last erasure that left one."""
    if not refs:
        return {}
    query = """
        SELECT ref, max(erasure) FROM tombstones
        WHERE tenant = ? AND ref IN (SELECT unnest(string_split(?, ','))) GROUP BY ref
    """
    return dict(connection.execute(query, [tenant, ",".join(refs)]).fetchall())
