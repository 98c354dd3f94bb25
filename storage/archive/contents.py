"""A batch's runs and payloads, read back and checked."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Self

import duckdb
from attrs import frozen

from affidavit.contracts.payloads import Ref, ref_of, refs_in
from affidavit.contracts.record.chain import Entry, link_problem
from affidavit.contracts.record.events import RunSealed
from affidavit.storage.archive import parquet
from affidavit.storage.archive.amendments import Amendments
from affidavit.storage.archive.ledger import Batch, Ledger, damaged
from affidavit.storage.archive.scratch import scratch_folder
from affidavit.storage.payloads.blobs import Blob
from affidavit.storage.payloads.custody import assemble


@frozen
class Contents:
    runs: Mapping[str, list[Entry]]
    blobs: Mapping[Ref, Blob]
    erased: Collection[Ref]

    @classmethod
    def in_folder(cls, scratch: Path) -> Self:
        return cls(parquet.read_runs(scratch), *parquet.read_payloads(scratch))

    @property
    def last_hashes(self) -> dict[str, str]:
        return {run_id: entries[-1].hash for run_id, entries in self.runs.items()}

    def payload(self, ref: Ref) -> bytes | None:
        data = assemble(ref, self.blobs)
        return data if data is not None and ref_of(data) == ref else None

    def refs_of(self, run_ids: Iterable[str]) -> set[Ref]:
        return {ref for run in run_ids for entry in self.runs[run] for ref in refs_in(entry.body)}

    def without_payloads_of(self, run_ids: Collection[str]) -> Self:
        """What the batch's other runs need stays."""
        needed: dict[Ref, Blob] = {}
        wanted = self.refs_of(self.runs.keys() - set(run_ids))
        while wanted:
            level = {ref: self.blobs[ref] for ref in wanted if ref in self.blobs}
            needed |= level
            wanted = {part for blob in level.values() for part in blob.parts if part not in needed}
        return type(self)(self.runs, needed, self.refs_of(self.runs) - needed.keys())

    def write_payloads(self, ledger: Ledger, scratch: Path) -> None:
        blobs = [self.blobs[ref] for ref in sorted(self.blobs)]
        parquet.write_payloads(scratch, ledger.store, ledger.tenant, blobs, self.erased, {})

    def problems(self, tenant: str) -> Iterator[str]:
        checked = set(self.erased)
        for run_id, entries in self.runs.items():
            yield from filter(None, map(link_problem, [None, *entries[:-1]], entries))
            if entries[-1].kind != RunSealed.kind or any(e.tenant != tenant for e in entries):
                yield f"run {run_id} is not a sealed run of this tenant"
            for ref in self.refs_of([run_id]) - checked:
                checked.add(ref)
                if self.payload(ref) is None:
                    yield f"payload {ref} of run {run_id} is missing or doesn't match its hash"


def fetch(ledger: Ledger, batch: Batch, table: str, scratch: Path) -> None:
    """One of the batch's files, checked against its hash."""
    name = ledger.file_name(table, batch.number, batch.span.day)
    # Listed first, so that an erasure which is made meanwhile doesn't look like damage.
    amendments = Amendments.of(ledger, batch) if table == "payloads" else None
    if (data := ledger.bucket.read(name)) is None:
        raise damaged(f"{name} is missing")
    found = sha256(data).hexdigest()
    if not (amendments.allow(found) if amendments else found == batch.files.get(table)):
        raise damaged(f"{name} no longer matches its hash")
    parquet.file_of(scratch, table).write_bytes(data)


def checked_contents(ledger: Ledger, batch: Batch) -> Contents:
    """Refuses at the first thing that is wrong with any of the batch's files."""
    with scratch_folder() as scratch:
        for table in batch.files.keys() - set(parquet.RECORD):
            fetch(ledger, batch, table, scratch)
        return checked_record(ledger, batch, scratch)


def checked_record(ledger: Ledger, batch: Batch, scratch: Path) -> Contents:
    """As `checked_contents`, of the events and payloads alone. Their files stay in `scratch`."""
    place = f"batch {batch.number} of store {ledger.store}"
    for table in parquet.RECORD:
        fetch(ledger, batch, table, scratch)
    try:
        contents = Contents.in_folder(scratch)
        problem = next(contents.problems(ledger.tenant), None)
    except (duckdb.Error, TypeError):
        raise damaged(f"the files of {place} can't be read") from None
    if problem:
        raise damaged(f"in {place}, {problem}")
    if contents.last_hashes != batch.runs:
        raise damaged(f"the runs of {place} are not those that it lists")
    return contents
