"""The store's part in archiving: copying a range of sealed runs into Parquet files."""

from collections.abc import Collection, Sequence
from pathlib import Path

from affidavit.contracts.payloads import Ref
from affidavit.contracts.refusals import Refusal
from affidavit.storage.archive import parquet
from affidavit.storage.blobs import Blob, Form, with_parts
from affidavit.storage.local.tables import erasures, payloads
from affidavit.storage.local.tables.commits import commit_hashes
from affidavit.storage.local.tables.events import REFS_IN_BODY
from affidavit.storage.maintenance import NextSeal, SealRange
from affidavit.storage.protocols import PayloadStore
from affidavit.storage.sql import EVENT_COLUMNS, Connection, literal

BATCH_EVENTS = 100_000
BATCH_PAYLOAD_BYTES = 64 << 20
"""A batch is larger than these only if it has just one run."""

_SEALS = """
    SELECT position, seq, make_timestamp(at_us)::DATE::VARCHAR, commit_number FROM events
    WHERE kind = 'run.sealed' AND tenant = ? AND position > ? AND position <= ?
    ORDER BY position LIMIT ?
"""


def next_seal(connection: Connection, store_id: str, tenant: str, after: int) -> NextSeal:
    query = """
        SELECT min(position), coalesce(arg_min(at_us, position), 0) FROM events
        WHERE kind = 'run.sealed' AND tenant = ? AND position > ?
    """
    return NextSeal(store_id, *connection.execute(query, [tenant, after]).fetchall()[0])


def export(
    connection: Connection,
    external: PayloadStore,
    tenant: str,
    earlier: SealRange | None,
    claimed: SealRange | None,
    scratch: Path,
) -> SealRange:
    """Writes the files `events` and `payloads`, unless the range that it gives is empty."""
    for span in filter(None, (earlier, claimed)):
        if span.commit_hash not in commit_hashes(connection, span.commit):
            raise _conflict(f"commit {span.commit} is not the one that was archived")
    after = earlier.last if earlier else 0
    last = claimed.last if claimed else 2**62
    seals = connection.execute(_SEALS, [tenant, after, last, BATCH_EVENTS]).fetchall()
    if claimed and (not seals or seals[-1][0] != last):
        raise _conflict("it has dropped runs that were on their way there")
    if not seals:
        return SealRange(after, after, "", 0, "")
    count = len(seals) if claimed else _fitting(seals)
    while True:
        last, _, day, commit = seals[count - 1]
        rows = _rows_of(tenant, after, last)
        blobs, erased = _blobs(connection, tenant, rows)
        size = sum(blob.size for blob in blobs if not blob.parts)
        if claimed or count == 1 or size <= BATCH_PAYLOAD_BYTES:
            break
        count //= 2
    [(store_id,)] = connection.execute("SELECT id FROM store").fetchall()
    query = f"SELECT {literal(store_id)} AS store, {EVENT_COLUMNS} {rows} ORDER BY run_id, seq"
    parquet.write(connection, query, scratch, "events")
    away = external.get(tenant, [blob.ref for blob in blobs if blob.form is Form.EXTERNAL])
    parquet.write_payloads(scratch, store_id, tenant, blobs, erased, away)
    return SealRange(after, last, day, commit, commit_hashes(connection, commit)[0])


def _fitting(seals: Sequence[tuple[int, int, str, int]]) -> int:
    """How many of the runs fit in one batch, which has those of one day only."""
    events = 0
    for count, (_, length, day, _) in enumerate(seals):
        events += length
        if count and (events > BATCH_EVENTS or day != seals[0][2]):
            return count
    return len(seals)


def _rows_of(tenant: str, after: int, last: int) -> str:
    return f"""
        FROM events WHERE tenant = {literal(tenant)} AND position <= {last} AND run_id IN (
            SELECT run_id FROM events
            WHERE kind = 'run.sealed' AND tenant = {literal(tenant)}
                AND position > {after} AND position <= {last}
        )
    """


def _blobs(connection: Connection, tenant: str, rows: str) -> tuple[list[Blob], Collection[Ref]]:
    """All the blobs that those events need, and the references that were erased."""
    query = f"SELECT DISTINCT unnest({REFS_IN_BODY}) {rows}"
    refs = {ref for (ref,) in connection.execute(query).fetchall()}
    seen: dict[Ref, Blob] = {}
    finder = payloads.Finder(connection)

    def find(wanted: set[Ref]) -> dict[Ref, Blob]:
        seen.update(finder.find(tenant, wanted - seen.keys()))
        return {ref: seen[ref] for ref in wanted if ref in seen}

    needed = with_parts(refs, find)
    erased = erasures.tombstones(connection, tenant, refs - needed.keys())
    return [needed[ref] for ref in sorted(needed)], erased


def _conflict(why: str) -> Refusal:
    return Refusal(
        "archive.conflict",
        f"This store can't add to that archive, because {why}. It may have been restored from a "
        "backup. Archive it to another place.",
    )
