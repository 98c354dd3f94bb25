"""A batch's runs and payloads, read back and checked."""

from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import duckdb
from attrs import frozen

from affidavit.contracts.payloads import Ref, ref_of, refs_in
from affidavit.contracts.record.chain import Entry, link_problem
from affidavit.contracts.record.events import RunSealed
from affidavit.storage.archive import parquet
from affidavit.storage.archive.ledger import Batch, Ledger, damaged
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

    def problems(self, tenant: str) -> Iterator[str]:
        checked = set(self.erased)
        for run_id, entries in self.runs.items():
            yield from filter(None, map(link_problem, [None, *entries[:-1]], entries))
            if entries[-1].kind != RunSealed.kind or any(e.tenant != tenant for e in entries):
                yield f"run {run_id} is not a sealed run of this tenant"
            for ref in {ref for entry in entries for ref in refs_in(entry.body)} - checked:
                checked.add(ref)
                if self.payload(ref) is None:
                    yield f"payload {ref} of run {run_id} is missing or doesn't match its hash"


def checked_contents(ledger: Ledger, batch: Batch) -> Contents:
    """Refuses at the first thing that is wrong with any of the batch's files."""
    place = f"batch {batch.number} of store {ledger.store}"
    with TemporaryDirectory(prefix="affidavit-archive-") as folder:
        for table in {*parquet.RECORD, *batch.files}:
            name = ledger.file_name(table, batch.number, batch.span.day)
            if (data := ledger.bucket.read(name)) is None:
                raise damaged(f"{name} is missing")
            if sha256(data).hexdigest() != batch.files.get(table):
                raise damaged(f"{name} no longer matches its hash")
            parquet.file_of(Path(folder), table).write_bytes(data)
        try:
            contents = Contents.in_folder(Path(folder))
            problem = next(contents.problems(ledger.tenant), None)
        except (duckdb.Error, TypeError):
            raise damaged(f"the files of {place} can't be read") from None
    if problem:
        raise damaged(f"in {place}, {problem}")
    if contents.last_hashes != batch.runs:
        raise damaged(f"the runs of {place} are not those that it lists")
    return contents
