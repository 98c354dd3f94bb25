"""Work that takes both the store and an archive: adding runs, dropping them and erasing them."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import anyio

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.redaction import public_name
from affidavit.actors.system import System
from affidavit.buckets import Location, bucket_at
from affidavit.contracts.limits import microseconds
from affidavit.contracts.refusals import Refusal
from affidavit.storage.archive import batches
from affidavit.storage.archive import erasure as erasing
from affidavit.storage.archive.audit import indexes_in
from affidavit.storage.archive.batches import checked_contents
from affidavit.storage.archive.index import ArchiveIndex, Batch, reaching
from affidavit.storage.archive.parquet import remove_abandoned, scratch_folder
from affidavit.storage.maintenance import (
    Archived,
    ArchiveReport,
    Erasure,
    ErasureReport,
    ErasureScope,
    SealRange,
    combined,
)
from affidavit.storage.protocols import Maintenance, Queries

T = TypeVar("T")


async def archive(
    system: System,
    tenant: str,
    location: Location,
    drop: bool,
    drop_before: datetime | None,
    by: str | None,
) -> ArchiveReport:
    order = None
    if type(drop) is not bool or (drop and drop_before is not None):
        raise Refusal("option.invalid", "Give drop=True or drop_before=, or neither.")
    if drop or drop_before is not None:
        before_us = 2**62 if drop else microseconds("drop_before", drop_before)
        order = before_us, public_name(system.redactor(), "the name of who drops runs (by=)", by)
    archiver = await Archiver.at(system, tenant, location)
    last = await archiver.catch_up()
    erased = await archiver.drop(last, *order) if order and last else None
    return ArchiveReport(
        location=archiver.location,
        runs=archiver.runs,
        batches=archiver.batches,
        head=last.head if last else None,
        dropped=len(erased.runs) if erased else 0,
        spared=erased.left_open if erased else 0,
    )


class Archiver:
    """One tenant's archive, with the store that fills it. It counts what it adds."""

    def __init__(self, system: System, index: ArchiveIndex) -> None:
        self._system = system
        self._index = index
        self.location = system.redactor().redact_text(index.bucket.location)[0]
        """Redacted, as it is recorded and reported."""
        self.runs = self.batches = 0

    @classmethod
    async def at(cls, system: System, tenant: str, location: Location) -> Self:
        store_id = (await system.query(Maintenance.next_seal, tenant, 0)).store_id
        await anyio.to_thread.run_sync(remove_abandoned)
        return cls(system, ArchiveIndex(bucket_at(location), tenant, store_id))

    async def catch_up(self) -> Batch | None:
        """Add sealed runs in batches, and give the last. Runs sealed meanwhile may be left out."""
        system, index = self._system, self._index
        began_us = system.settings.now_us()
        last = await self._in_thread(index.last)
        while await self._add_after(last):
            last = await self._in_thread(index.last)
            waiting = await system.query(
                Maintenance.next_seal, index.tenant, last.span.last if last else 0
            )
            if waiting.position is None or waiting.sealed_us > began_us:
                break
        if last:  # The archive may have been moved here, or begun in format 1.
            await self._note(last.span)
        return last

    async def _add_after(self, previous: Batch | None) -> bool:
        """Add the next batch, unless another process does so first. `False` if there is none."""
        system, index = self._system, self._index
        claimed = await self._claimed_after(previous)
        with scratch_folder() as scratch:
            earlier = previous.span if previous else None
            span = await system.query(
                Maintenance.export_sealed, index.tenant, earlier, claimed, scratch
            )
            if span.last == span.after:
                return False
            await self._publish(previous, span, scratch)
        return True

    async def _publish(self, previous: Batch | None, span: SealRange, scratch: Path) -> None:
        """Claim a batch's number, note the archive in the store, and then write the batch.

        A run that was erased before the note is erased from the batch here. A later erasure learns
        of the archive from the note, and finds the claim there.
        """
        index = self._index
        claim = partial(batches.claim, index, _number_after(previous), span, scratch)
        if (contents := await self._in_thread(claim)) is None:
            return
        erased = contents.runs.keys() & await self._note(span)
        publish = partial(batches.publish, index, previous, span, contents, erased, scratch)
        if batch := await self._in_thread(publish):
            self.runs, self.batches = self.runs + len(batch.runs), self.batches + 1
            now_us = self._system.settings.now_us()
            await self._in_thread(partial(erasing.erase_runs, index, batch, erased, None, now_us))

    async def drop(self, last: Batch, before_us: int, by: str) -> ErasureReport:
        """Drop archived runs from the store, after reading back each batch that holds one."""
        system, index = self._system, self._index
        hashes: list[str] = []
        number, held = 1, await system.query(Maintenance.next_seal, index.tenant, 0)
        while held.position and held.position <= last.span.last and held.sealed_us < before_us:
            number = await self._in_thread(partial(self._find, held.position, number, last.number))
            batch = await self._in_thread(partial(index.batch, number))
            await self._in_thread(partial(checked_contents, index, batch))
            hashes += batch.runs.values()
            held = await system.query(
                Maintenance.next_seal, index.tenant, max(batch.span.last, held.position)
            )
        scope = Archived(self.location, tuple(hashes), before_us)
        erasure = Erasure(index.tenant, scope, by, system.settings.now_us())
        return await system.ask_store(partial(sm.Erase, erasure))

    async def check(self) -> bool:
        """Whether this store has begun to add to the archive. Refuses if it is no archive."""
        index = self._index
        last = await self._in_thread(index.last)
        claimed = await self._claimed_after(last)
        if last:
            await self._note(last.span)
        else:
            await self._in_thread(partial(indexes_in, index.bucket, index.tenant))
        return bool(last or claimed)

    async def erase(self, scope: ErasureScope, by: str, at_us: int) -> ErasureReport:
        """Erase in the archive. A claimed batch may have files, so it is finished and erased."""
        cited = await self._system.query(Queries.cited_by_open_runs, self._index.tenant)
        erase = partial(erasing.erase, self._index, scope, set(cited), by, at_us)
        last = await self._in_thread(self._index.last)
        claimed = await self._claimed_after(last)
        report = await self._in_thread(erase)
        if claimed and await self._add_after(last):
            return combined([report, await self._in_thread(erase)])
        return report

    async def may_hold(self, scope: ErasureScope) -> bool:
        return await self._in_thread(partial(erasing.may_hold, self._index, scope))

    async def _note(self, span: SealRange) -> tuple[str, ...]:
        """Record in the store that the archive has `span`. Gives its runs that are erased."""
        system, tenant = self._system, self._index.tenant
        now_us = system.settings.now_us()
        return await system.query(Maintenance.note_archive, tenant, self.location, span, now_us)

    async def _claimed_after(self, previous: Batch | None) -> SealRange | None:
        return await self._in_thread(partial(self._index.claimed, _number_after(previous)))

    def _find(self, position: int, first: int, last: int) -> int:
        """The number of the batch that holds the run sealed at `position`."""
        numbers = range(first, last)
        return first + bisect_left(numbers, position, key=lambda n: self._index.batch(n).span.last)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with reaching(self._index.bucket):
            return await anyio.to_thread.run_sync(work)


async def may_hold(system: System, tenant: str, location: str, scope: ErasureScope) -> bool:
    """Whether the archive has copies of those runs. `True` too if it can't be read."""
    try:
        return await (await Archiver.at(system, tenant, location)).may_hold(scope)
    except Refusal:
        return True


def _number_after(previous: Batch | None) -> int:
    return previous.number + 1 if previous else 1
