"""Erasing the payloads of one store's runs in an archive."""

from collections.abc import Iterator, Set
from hashlib import sha256

from affidavit.storage.archive import parquet
from affidavit.storage.archive.contents import (
    Amendment,
    Amendments,
    Contents,
    checked_record,
    fetch,
)
from affidavit.storage.archive.index import FORMAT, Batch, Damaged, Ledger
from affidavit.storage.archive.parquet import scratch_folder
from affidavit.storage.orders import ErasureReport, EveryRun, OneRun, SealedBefore, Wish, combined


def erase(ledger: Ledger, wish: Wish, spared: Set[str], by: str, at_us: int) -> ErasureReport:
    """A damaged batch is refused, once the others have been erased."""
    reports, chooser, damage = [], _Chooser(ledger, wish), None
    for number in range(1, ledger.length() + 1):
        try:
            batch = ledger.batch(number)
            reports.append(erase_runs(ledger, batch, chooser.runs_in(batch) - spared, by, at_us))
        except Damaged as found:
            damage = damage or found
    if damage:
        raise damage
    return combined(reports)


def may_hold(ledger: Ledger, wish: Wish) -> bool:
    """False only if the archive is there, and is seen to have none of those runs unerased."""
    length, chooser = ledger.length(), _Chooser(ledger, wish)
    if not length or ledger.claimed(length + 1):
        return True
    for batch in map(ledger.batch, range(1, length + 1)):
        if chosen := chooser.runs_in(batch):
            amendments = Amendments.of(ledger, batch)
            if chosen - amendments.runs(amendments.entered):
                return True
    return False


def erase_runs(
    ledger: Ledger, batch: Batch, run_ids: set[str], by: str | None, at_us: int
) -> ErasureReport:
    """It also finishes any erasure that was begun in the batch, and tries again if overtaken."""
    name = ledger.file_name("payloads", batch.number, batch.span.day)
    while run_ids:
        amendments = Amendments.of(ledger, batch)
        if not (anew := run_ids - amendments.runs(amendments.entered)):
            break
        runs = (run_ids | amendments.runs(amendments.claimed)) & batch.runs.keys()
        with scratch_folder() as scratch:
            before = checked_record(ledger, batch, scratch)
            after, file = before.without_payloads_of(runs), parquet.file_of(scratch, "payloads")
            old = file.read_bytes()
            if len(after.blobs) < len(before.blobs):
                after.write_payloads(ledger, scratch)
            new = file.read_bytes()
        amendment = Amendment(
            format=FORMAT,
            by=by,
            at_us=at_us,
            runs=tuple(sorted(runs)),
            payloads=sha256(new).hexdigest(),
        )
        if amendments.claim_next(amendment) and ledger.bucket.exchange(name, old, new):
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
    """Is shown the batches in order, since a replay goes with a run of an earlier one."""

    def __init__(self, ledger: Ledger, wish: Wish) -> None:
        self._ledger = ledger
        self._wish = wish
        self._sources = {wish.run_id} if isinstance(wish, OneRun) else set()

    def runs_in(self, batch: Batch) -> set[str]:
        return set(batch.runs if isinstance(self._wish, EveryRun) else self._chosen(batch))

    def _chosen(self, batch: Batch) -> Iterator[str]:
        with scratch_folder() as scratch:
            for table in ("runs", "replays"):
                fetch(self._ledger, batch, table, scratch)
            endings = parquet.read_endings(scratch)
        for run_id, sealed_us, source in endings:
            if isinstance(self._wish, SealedBefore) and sealed_us < self._wish.at_us:
                self._sources.add(run_id)
            if run_id in self._sources or source in self._sources:
                yield run_id
