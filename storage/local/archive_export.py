"""The store's part in archiving: copying a range of sealed runs into Parquet files."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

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
NO_END = 2**62

Seal: TypeAlias = tuple[int, int, str, int]
"""The position, `seq`, day and commit of a run's last event."""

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


class SealedRuns:
    """Where a batch of one tenant's is read from."""

    def __init__(self, connection: Connection, external: PayloadStore | None, tenant: str) -> None:
        self.connection, self.tenant = connection, tenant
        self._external = external
        self._finder = payloads.Finder(connection)

    def commit_hashes(self, number: int) -> Sequence[str]:
        return commit_hashes(self.connection, number)

    def seals(self, after: int, last: int) -> Sequence[Seal]:
        """The first ones in that range: at least as many as fit in a batch."""
        return self.connection.execute(_SEALS, [self.tenant, after, last, BATCH_EVENTS]).fetchall()

    def rows(self, after: int, last: int) -> str:
        """The end of a query of `connection`, for the events of the runs sealed in that range."""
        return f"""
            FROM events WHERE tenant = {literal(self.tenant)} AND position <= {last} AND run_id IN (
                SELECT run_id FROM events
                WHERE kind = 'run.sealed' AND tenant = {literal(self.tenant)}
                    AND position > {after} AND position <= {last}
            )
        """

    def blobs(self, refs: Collection[Ref]) -> Mapping[Ref, Blob]:
        """It may give others too."""
        return self._finder.find(self.tenant, refs)

    def erased(self, refs: Collection[Ref]) -> Collection[Ref]:
        return erasures.tombstones(self.connection, self.tenant, refs)

    def fetch(self, refs: Collection[Ref]) -> Mapping[Ref, bytes]:
        return {} if self._external is None else self._external.get(self.tenant, refs)


def export(
    runs: SealedRuns,
    store_id: str,
    earlier: SealRange | None,
    claimed: SealRange | None,
    scratch: Path,
) -> SealRange:
    """Writes the files `events` and `payloads`, unless the range that it gives is empty."""
    for span in filter(None, (earlier, claimed)):
        if span.commit_hash not in runs.commit_hashes(span.commit):
            raise _conflict(f"commit {span.commit} is not the one that was archived")
    after = earlier.last if earlier else 0
    last = claimed.last if claimed else NO_END
    seals = runs.seals(after, last)
    if claimed and (not seals or seals[-1][0] != last):
        raise _conflict("it has dropped runs that were on their way there")
    if not seals:
        return SealRange(after, after, "", 0, "")
    count = len(seals) if claimed else _fitting(seals)
    while True:
        last, _, day, commit = seals[count - 1]
        rows = runs.rows(after, last)
        blobs, erased = _blobs(runs, rows)
        size = sum(blob.size for blob in blobs if not blob.parts)
        if claimed or count == 1 or size <= BATCH_PAYLOAD_BYTES:
            break
        count //= 2
    query = f"SELECT {literal(store_id)} AS store, {EVENT_COLUMNS} {rows} ORDER BY run_id, seq"
    parquet.write(runs.connection, query, scratch, "events")
    away = runs.fetch([blob.ref for blob in blobs if blob.form is Form.EXTERNAL])
    parquet.write_payloads(scratch, store_id, runs.tenant, blobs, erased, away)
    return SealRange(after, last, day, commit, runs.commit_hashes(commit)[0])


def _fitting(seals: Sequence[Seal]) -> int:
    """How many of the runs fit in one batch, which has those of one day only."""
    events = 0
    for count, (_, length, day, _) in enumerate(seals):
        events += length
        if count and (events > BATCH_EVENTS or day != seals[0][2]):
            return count
    return len(seals)


def _blobs(runs: SealedRuns, rows: str) -> tuple[list[Blob], Collection[Ref]]:
    """All the blobs that those events need, and the references that were erased."""
    query = f"SELECT DISTINCT unnest({REFS_IN_BODY}) {rows}"
    refs = {ref for (ref,) in runs.connection.execute(query).fetchall()}
    seen: dict[Ref, Blob] = {}

    def find(wanted: set[Ref]) -> dict[Ref, Blob]:
        seen.update(runs.blobs(wanted - seen.keys()))
        return {ref: seen[ref] for ref in wanted if ref in seen}

    needed = with_parts(refs, find)
    erased = runs.erased(refs - needed.keys())
    return [needed[ref] for ref in sorted(needed)], erased


def _conflict(why: str) -> Refusal:
    return Refusal(
        "archive.conflict",
        f"This store can't add to that archive, because {why}. It may have been restored from a "
        "backup. Archive it to another place.",
    )
