"""Writing a batch into an archive, and reading its runs and payloads back, checked.

A batch is first claimed and then published, so that a kill at any point repeats no run.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Self

import duckdb
from attrs import frozen

from affidavit.contracts.payloads import Ref, ref_of, refs_in
from affidavit.contracts.record.chain import Entry, link_problem
from affidavit.contracts.record.events import RunSealed
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.jsontext import dumps
from affidavit.storage.archive import parquet
from affidavit.storage.archive.index import FORMAT, ArchiveIndex, Batch, damaged, tenant_folder
from affidavit.storage.archive.parquet import scratch_folder
from affidavit.storage.blobs import Blob, assemble, with_parts
from affidavit.storage.maintenance import SealRange

_NAME = re.compile(r".*/([0-9]{10})\.(json|claim)")


@frozen(kw_only=True)
class Amendment:
    """The record of an erasure that replaced a batch's file of payloads."""

    format: int
    by: str | None
    """`None` for runs that the store had erased before it archived them."""
    at_us: int
    runs: tuple[str, ...]
    """With those of the amendments before it."""
    payloads: str
    """The hash of the new file."""


@frozen
class Amendments:
    """One batch's amendments, numbered from 1, as they were when they were listed.

    An amendment is claimed before the file is replaced, and entered afterwards. So at any moment
    the file is one that the record allows, and an older one can't be put back unnoticed.
    """

    index: ArchiveIndex
    batch: Batch
    claimed: int
    entered: int
    """The highest numbers. An earlier claim that was never entered has been overtaken."""

    @classmethod
    def of(cls, index: ArchiveIndex, batch: Batch) -> Self:
        names = index.bucket.names(_folder(index, batch))
        found = [(int(match[1]), match[2]) for match in map(_NAME.fullmatch, names) if match]
        claimed = max((number for number, _ in found), default=0)
        entered = max((number for number, suffix in found if suffix == "json"), default=0)
        return cls(index, batch, claimed, entered)

    def runs(self, number: int) -> set[str]:
        return set(self._read(number).runs) if number else set()

    def allow(self, payloads_hash: str) -> bool:
        """Whether the file of payloads may have had this hash at any time since the listing."""
        if not self.entered and payloads_hash == self.batch.files.get("payloads"):
            return True
        numbers = range(self.entered or 1, self.of(self.index, self.batch).claimed + 1)
        return any(self._read(number).payloads == payloads_hash for number in numbers)

    def check(self) -> None:
        for number in range(1, self.claimed + 1):
            self._read(number)

    def claim_next(self, amendment: Amendment) -> bool:
        return self._create_next("claim", amendment)

    def enter_next(self, amendment: Amendment) -> None:
        self._create_next("json", amendment)

    def _create_next(self, suffix: str, amendment: Amendment) -> bool:
        name = self._name(self.claimed + 1, suffix)
        return self.index.bucket.create(name, dumps(unstructure(amendment)))

    def _read(self, number: int) -> Amendment:
        claim, entry = self._name(number, "claim"), self._name(number, "json")
        amendment: Amendment | None = self.index.read(claim, Amendment)
        if amendment is None:
            raise damaged(f"{claim} is missing")
        if self.index.read(entry, Amendment) not in (None, amendment):
            raise damaged(f"{entry} doesn't match its claim")
        return amendment

    def _name(self, number: int, suffix: str) -> str:
        return f"{_folder(self.index, self.batch)}/{number:010}.{suffix}"


def _folder(index: ArchiveIndex, batch: Batch) -> str:
    return f"{tenant_folder(index.tenant)}/erasures/{index.store}/{batch.number:010}"


@frozen
class Contents:
    """A batch's events by run, its blobs, and the references that were erased."""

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
        """Keeps the blobs that the batch's other runs need."""
        needed = with_parts(
            self.refs_of(self.runs.keys() - set(run_ids)),
            lambda refs: {ref: self.blobs[ref] for ref in refs if ref in self.blobs},
        )
        return type(self)(self.runs, needed, self.refs_of(self.runs) - needed.keys())

    def write_payloads(self, index: ArchiveIndex, scratch: Path) -> None:
        blobs = [self.blobs[ref] for ref in sorted(self.blobs)]
        parquet.write_payloads(scratch, index.store, index.tenant, blobs, self.erased, {})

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


def fetch(index: ArchiveIndex, batch: Batch, table: str, scratch: Path) -> None:
    """Download one of the batch's files into `scratch`, checked against its hash."""
    name = index.file_name(table, batch.number, batch.span.day)
    # Listed first, so that an erasure which is made meanwhile doesn't look like damage.
    amendments = Amendments.of(index, batch) if table == "payloads" else None
    if (data := index.bucket.read(name)) is None:
        raise damaged(f"{name} is missing")
    found = sha256(data).hexdigest()
    if not (amendments.allow(found) if amendments else found == batch.files.get(table)):
        raise damaged(f"{name} no longer matches its hash")
    parquet.file_of(scratch, table).write_bytes(data)


def checked_contents(index: ArchiveIndex, batch: Batch) -> Contents:
    """Refuses at the first thing that is wrong with any of the batch's files."""
    with scratch_folder() as scratch:
        for table in batch.files.keys() - set(parquet.RECORD):
            fetch(index, batch, table, scratch)
        return checked_record(index, batch, scratch)


def checked_record(index: ArchiveIndex, batch: Batch, scratch: Path) -> Contents:
    """As `checked_contents`, of the events and payloads alone. Their files stay in `scratch`."""
    place = f"batch {batch.number} of store {index.store}"
    for table in parquet.RECORD:
        fetch(index, batch, table, scratch)
    try:
        contents = Contents.in_folder(scratch)
        problem = next(contents.problems(index.tenant), None)
    except (duckdb.Error, TypeError):
        raise damaged(f"the files of {place} can't be read") from None
    if problem:
        raise damaged(f"in {place}, {problem}")
    if contents.last_hashes != batch.runs:
        raise damaged(f"the runs of {place} are not those that it lists")
    return contents


def claim(index: ArchiveIndex, number: int, span: SealRange, scratch: Path) -> Contents | None:
    """Check and claim the runs in `scratch`. `None` if another process claimed others first."""
    contents = Contents.in_folder(scratch)
    if problem := next(contents.problems(index.tenant), None):
        raise Refusal("record.tampered", f"Archiving stopped, because {problem}. Audit the store.")
    return contents if index.claim(number, span) or index.claimed(number) == span else None


def publish(
    index: ArchiveIndex,
    previous: Batch | None,
    span: SealRange,
    contents: Contents,
    erased: Collection[str],
    scratch: Path,
) -> Batch | None:
    """Write a claimed batch, less the `erased` runs' payloads. `None` if another process has."""
    number = previous.number + 1 if previous else 1
    if erased:
        contents.without_payloads_of(erased).write_payloads(index, scratch)
    parquet.write_views(scratch, index.store)
    files, adopted = {}, False
    for table in (*parquet.RECORD, *parquet.VIEWS):
        name = index.file_name(table, number, span.day)
        data = parquet.file_of(scratch, table).read_bytes()
        if not index.bucket.create(name, data):
            data, adopted = index.bucket.read(name) or b"", True
        files[table] = sha256(data).hexdigest()
    batch = Batch(
        format=FORMAT,
        store=index.store,
        tenant=index.tenant,
        number=number,
        previous=previous.hash if previous else "",
        span=span,
        runs=contents.last_hashes,
        files=files,
    )
    if adopted:
        checked_contents(index, batch)
    return batch if index.enter(batch) else None
