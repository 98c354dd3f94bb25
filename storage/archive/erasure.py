"""Erasing the payloads of one store's runs in an archive."""

from collections.abc import Iterator, Set
from hashlib import sha256

from affidavit.storage.archive import parquet
from affidavit.storage.archive.batches import Amendment, Amendments, Contents, checked_record, fetch
from affidavit.storage.archive.index import FORMAT, ArchiveIndex, Batch, Damaged
from affidavit.storage.archive.parquet import scratch_folder
from affidavit.storage.maintenance import (
    ErasureReport,
    ErasureScope,
    EveryRun,
    OneRun,
    OneSession,
    SealedBefore,
    WithLabels,
    combined,
)


def erase(
    index: ArchiveIndex, scope: ErasureScope, spared: Set[str], by: str, at_us: int
) -> ErasureReport:
    """Erase in every batch. A damaged one is refused, once the others are done."""
    reports, chooser, damage = [], _Chooser(index, scope), None
    for number in range(1, index.length() + 1):
        try:
            batch = index.batch(number)
            reports.append(erase_runs(index, batch, chooser.runs_in(batch) - spared, by, at_us))
        except Damaged as found:
            damage = damage or found
    if damage:
        raise damage
    return combined(reports)


def may_hold(index: ArchiveIndex, scope: ErasureScope) -> bool:
    """False only if the archive is there, and has none of those runs or has erased them."""
    length, chooser = index.length(), _Chooser(index, scope)
    if not length or index.claimed(length + 1):
        return True
    for batch in map(index.batch, range(1, length + 1)):
        if chosen := chooser.runs_in(batch):
            amendments = Amendments.of(index, batch)
            if chosen - amendments.runs(amendments.entered):
                return True
    return False


def erase_runs(
    index: ArchiveIndex, batch: Batch, run_ids: set[str], by: str | None, at_us: int
) -> ErasureReport:
    """It also finishes any erasure that was begun in the batch, and tries again if overtaken."""
    name = index.file_name("payloads", batch.number, batch.span.day)
    while run_ids:
        amendments = Amendments.of(index, batch)
        if not (anew := run_ids - amendments.runs(amendments.entered)):
            break
        runs = (run_ids | amendments.runs(amendments.claimed)) & batch.runs.keys()
        with scratch_folder() as scratch:
            before = checked_record(index, batch, scratch)
            after, file = before.without_payloads_of(runs), parquet.file_of(scratch, "payloads")
            old = file.read_bytes()
            if len(after.blobs) < len(before.blobs):
                after.write_payloads(index, scratch)
            new = file.read_bytes()
        amendment = Amendment(
            format=FORMAT,
            by=by,
            at_us=at_us,
            runs=tuple(sorted(runs)),
            payloads=sha256(new).hexdigest(),
        )
        if amendments.claim_next(amendment) and index.bucket.exchange(name, old, new):
            amendments.enter_next(amendment)
            return _report(before, after, anew)
    return combined([])


def _report(before: Contents, after: Contents, run_ids: set[str]) -> ErasureReport:
    gone = [before.blobs[ref] for ref in before.blobs.keys() - after.blobs.keys()]
    return ErasureReport(
        runs=tuple(sorted(run_ids, key=lambda run_id: before.runs[run_id][0].at_us)),
        payloads=len(set(after.erased) - set(before.erased)),
        bytes=sum(blob.size for blob in gone if not blob.parts),
        shared=len(after.refs_of(run_ids) & after.blobs.keys()),
        left_open=0,
    )


class _Chooser:
    """Picks the runs to erase. Give it the batches in order, since replays go with their runs."""

    def __init__(self, index: ArchiveIndex, scope: ErasureScope) -> None:
        self._index = index
        self._wish = scope
        self._sources = {scope.run_id} if isinstance(scope, OneRun) else set()

    def runs_in(self, batch: Batch) -> set[str]:
        return set(batch.runs if isinstance(self._wish, EveryRun) else self._chosen(batch))

    def _chosen(self, batch: Batch) -> Iterator[str]:
        with scratch_folder() as scratch:
            for table in ("runs", "replays"):
                fetch(self._index, batch, table, scratch)
            endings = parquet.read_endings(scratch)
            if isinstance(self._wish, OneSession | WithLabels):
                fetch(self._index, batch, "events", scratch)
                self._sources.update(parquet.read_run_ids(scratch, self._wish))
        for run_id, sealed_us, source in endings:
            if isinstance(self._wish, SealedBefore) and sealed_us < self._wish.at_us:
                self._sources.add(run_id)
            if run_id in self._sources or source in self._sources:
                yield run_id
