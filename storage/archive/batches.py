"""Putting one batch into an archive, so that a kill at any point repeats no run."""

from collections.abc import Collection
from hashlib import sha256
from pathlib import Path

from affidavit.contracts.refusals import Refusal
from affidavit.storage.archive import parquet
from affidavit.storage.archive.contents import Contents, checked_contents
from affidavit.storage.archive.index import FORMAT, Batch, Ledger
from affidavit.storage.orders import Span


def claim(ledger: Ledger, number: int, span: Span, scratch: Path) -> Contents | None:
    """What the store left in `scratch`. `None` if another process claimed other runs first."""
    contents = Contents.in_folder(scratch)
    if problem := next(contents.problems(ledger.tenant), None):
        raise Refusal("record.tampered", f"Archiving stopped, because {problem}. Audit the store.")
    return contents if ledger.claim(number, span) or ledger.claimed(number) == span else None


def publish(
    ledger: Ledger,
    previous: Batch | None,
    span: Span,
    contents: Contents,
    erased: Collection[str],
    scratch: Path,
) -> Batch | None:
    """Without the payloads of the `erased` runs. `None` if another process had its turn first."""
    number = previous.number + 1 if previous else 1
    if erased:
        contents.without_payloads_of(erased).write_payloads(ledger, scratch)
    parquet.write_views(scratch, ledger.store)
    files, adopted = {}, False
    for table in (*parquet.RECORD, *parquet.VIEWS):
        name = ledger.file_name(table, number, span.day)
        data = parquet.file_of(scratch, table).read_bytes()
        if not ledger.bucket.create(name, data):
            data, adopted = ledger.bucket.read(name) or b"", True
        files[table] = sha256(data).hexdigest()
    batch = Batch(
        format=FORMAT,
        store=ledger.store,
        tenant=ledger.tenant,
        number=number,
        previous=previous.hash if previous else "",
        span=span,
        runs=contents.last_hashes,
        files=files,
    )
    if adopted:
        checked_contents(ledger, batch)
    return batch if ledger.enter(batch) else None
