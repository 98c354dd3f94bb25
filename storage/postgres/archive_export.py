"""The store's part in archiving. A batch reads only its own runs."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from affidavit.contracts.payloads import Ref
from affidavit.storage.blobs import Blob
from affidavit.storage.failures import side_work
from affidavit.storage.fleet import Draft
from affidavit.storage.local import archive_export
from affidavit.storage.local.archive_export import Seal, SealedRuns
from affidavit.storage.local.tables import erasures
from affidavit.storage.maintenance import ERASED_KIND, ERASURE_CHAIN, NextSeal, SealRange
from affidavit.storage.payload_stores import refusing_outage
from affidavit.storage.postgres.committer import Committer
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.mirror import scratch_events
from affidavit.storage.postgres.payloads import stored_blobs
from affidavit.storage.protocols import PayloadStore
from affidavit.storage.sql import Connection, append_rows

_RUNS_AT_ONCE, _BLOBS_AT_ONCE = 512, 1024
_SEALS = """
    SELECT position, seq, to_char(date '1970-01-01' + floor(at_us / 86400e6)::int, 'YYYY-MM-DD'),
        commit_number
    FROM (
        SELECT sealed FROM affidavit.runs WHERE tenant = $1 AND sealed > $2 AND sealed <= $3
        ORDER BY sealed LIMIT $4
    ) AS found JOIN affidavit.events ON position = sealed ORDER BY position
"""
_EVENTS = """
    SELECT found.* FROM affidavit.runs, LATERAL (
        SELECT * FROM affidavit.events WHERE tenant = $1 AND run_id = runs.run_id ORDER BY seq
    ) AS found
    WHERE runs.tenant = $1 AND sealed > $2 AND sealed <= $3
"""
_OF_CHAIN = f"FROM affidavit.events WHERE tenant = $1 AND run_id = '{ERASURE_CHAIN}'"
_LAST_ERASURE = f"SELECT seq {_OF_CHAIN} AND kind = '{ERASED_KIND}' ORDER BY seq DESC LIMIT 1"
_NOTED = f"""
    SELECT 1 {_OF_CHAIN} AND CASE kind WHEN '{erasures.ARCHIVED}'
        THEN body::json ->> 'archive' = $2 AND (body::json ->> 'through')::bigint >= $3
    END
    ORDER BY seq DESC LIMIT 1
"""
_ERASED = """
    SELECT run_id FROM affidavit.runs JOIN affidavit.erased_runs USING (tenant, run_id)
    WHERE tenant = $1 AND sealed > $2 AND sealed <= $3 ORDER BY sealed
"""


class _RemoteRuns(SealedRuns):
    """Its connection is to a scratch database, which gets the events that are asked for."""

    def __init__(
        self, link: Link, connection: Connection, external: PayloadStore | None, tenant: str
    ) -> None:
        super().__init__(connection, external, tenant)
        self._link = link
        self._seals: list[Seal] = []
        self._is_copied = False

    def commit_hashes(self, number: int) -> Sequence[str]:
        return self._link.column("SELECT hash FROM affidavit.commits WHERE number = $1", number)

    def seals(self, after: int, last: int) -> Sequence[Seal]:
        seals, events, is_claimed = self._seals, 0, last < archive_export.NO_END
        while page := self._link.rows(_SEALS, self.tenant, after, last, _RUNS_AT_ONCE):
            seals += page
            after, events = page[-1][0], events + sum(seal[1] for seal in page)
            is_full = events > archive_export.BATCH_EVENTS or seals[-1][2] != seals[0][2]
            if is_full and not is_claimed:
                break
        return seals

    def rows(self, after: int, last: int) -> str:
        """Each range is a part of the one before."""
        if not self._is_copied:
            ends = [seal[0] for seal in self._seals[_RUNS_AT_ONCE::_RUNS_AT_ONCE] if seal[0] < last]
            for span in pairwise([after, *ends, last]):
                append_rows(self.connection, "events", self._link.rows(_EVENTS, self.tenant, *span))
            self._is_copied = True
        return super().rows(after, last)

    def blobs(self, refs: Collection[Ref]) -> Mapping[Ref, Blob]:
        wanted, found = [*refs], list[Blob]()
        for start in range(0, len(wanted), _BLOBS_AT_ONCE):
            found += stored_blobs(self._link, self.tenant, wanted[start : start + _BLOBS_AT_ONCE])
        return {blob.ref: blob for blob in found}

    def erased(self, refs: Collection[Ref]) -> Collection[Ref]:
        query = "SELECT ref FROM affidavit.tombstones WHERE tenant = $1 AND ref = ANY($2::text[])"
        return set(self._link.column(query, self.tenant, [*refs]))

    def fetch(self, refs: Collection[Ref]) -> Mapping[Ref, bytes]:
        with refusing_outage():
            return super().fetch(refs)


class Archiving:
    """The part of `Maintenance` that archives need."""

    _link: Link
    _follower: Follower
    _committer: Committer

    @abstractmethod
    def _check_writable(self) -> None: ...

    def next_seal(self, tenant: str, after: int) -> NextSeal:
        query = """
            SELECT sealed, sealed_us FROM affidavit.runs WHERE tenant = $1 AND sealed > $2
            ORDER BY sealed LIMIT 1
        """
        [found] = self._link.rows(query, tenant, after) or [(None, 0)]
        return NextSeal(self._follower.head["store"], *found)

    def export_sealed(
        self, tenant: str, earlier: SealRange | None, claimed: SealRange | None, scratch: Path
    ) -> SealRange:
        """It starts again after an erasure, which may have taken a part of what it was reading."""
        self._check_writable()
        link, store_id = self._link, self._follower.head["store"]
        while True:
            erasure = link.rows(_LAST_ERASURE, tenant)
            with (
                side_work("archive.io", "Runs could not be copied for the archive"),
                scratch_events() as connection,
            ):
                runs = _RemoteRuns(link, connection, self._committer.external, tenant)
                span = archive_export.export(runs, store_id, earlier, claimed, scratch)
            if link.rows(_LAST_ERASURE, tenant) == erasure:
                return span

    def note_archive(
        self, tenant: str, location: str, span: SealRange, at_us: int
    ) -> tuple[str, ...]:
        """An erasure either comes before the note, and is seen here, or is planned knowing it."""
        link, query = self._link, f"SELECT seq, hash {_OF_CHAIN} ORDER BY seq DESC LIMIT 1"
        while not link.rows(_NOTED, tenant, location, span.last):
            self._check_writable()
            [last] = link.rows(query, tenant) or [(0, "")]
            note = erasures.note_after(tenant, last, location, span, at_us)
            self._committer.commit(Draft([note], (), {}))
        return link.column(_ERASED, tenant, span.after, span.last)
