"""Reading an archive, with no store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio

from affidavit.buckets import Location, bucket_at
from affidavit.contracts.artifacts.records import split_id
from affidavit.contracts.names import checked_name
from affidavit.contracts.payloads import Ref
from affidavit.contracts.results import AuditReport
from affidavit.copies.opening import open_copy, read_elsewhere
from affidavit.packets.dossier import Chain, Dossier, refs_of
from affidavit.running.runtime import Runtime
from affidavit.storage.archive import auditing
from affidavit.storage.archive.contents import Contents, checked_contents
from affidavit.storage.archive.finding import batch_with, find
from affidavit.storage.archive.ledger import reaching
from affidavit.storage.buckets.protocol import Bucket


def audit_archive(
    location: Location, *, tenant: str = "default", anchor: str | None = None
) -> AuditReport:
    """Check every file, run and payload that the archive has for a tenant. It blocks.

    `anchor` is the `head` of an earlier audit or archiving, or several with spaces between.
    """
    return auditing.audit_archive(bucket_at(location), checked_name("a tenant", tenant), anchor)


@asynccontextmanager
async def open_archived(
    location: Location, run_id: str, *, tenant: str = "default", **options: Any
) -> AsyncIterator[tuple[Runtime, str]]:
    """A runtime that can read and replay an archived run, and that run's id.

    Give `STORE_ID~RUN` if several stores had that id. `options` are those of `open_runtime`.
    However the block ends, the temporary store is removed.
    """
    arguments = bucket_at(location), checked_name("a tenant", tenant), str(run_id)
    dossier, erased = await anyio.to_thread.run_sync(_fetch, *arguments)
    async with open_copy(dossier, (), erased, options) as runtime:
        yield runtime, dossier.run.run_id


def _fetch(bucket: Bucket, tenant: str, name: str) -> tuple[Dossier, set[Ref]]:
    """With the runs whose artifacts its steps read."""
    chains: list[Chain] = []
    payloads: dict[Ref, bytes] = {}

    def take(contents: Contents, run_id: str) -> None:
        chains.append(Chain.of(contents.runs[run_id]))
        for ref in refs_of(chains[-1:]):
            if (data := contents.payload(ref)) is not None:
                payloads[ref] = data

    with reaching(bucket):
        ledger, batch, run_id = find(bucket, tenant, name)
        take(checked_contents(ledger, batch), run_id)
        for cited in {split_id(source)[0] for source in read_elsewhere(chains[0])}:
            if other := batch_with(ledger, cited, ledger.length()):
                take(checked_contents(ledger, other), cited)
    return Dossier(tuple(chains), payloads), set(refs_of(chains)) - payloads.keys()
