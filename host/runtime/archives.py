"""Work that takes both the store and an archive: adding runs, dropping them and erasing them."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import anyio

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.system import System
from affidavit.buckets import Location, bucket_at
from affidavit.contracts.limits import microseconds
from affidavit.contracts.refusals import Refusal
from affidavit.storage.archive import batches
from affidavit.storage.archive import erasure as erasing
from affidavit.storage.archive.audit import ledgers_in
from affidavit.storage.archive.contents import checked_contents
from affidavit.storage.archive.index import Batch, Ledger, reaching
from affidavit.storage.archive.parquet import remove_abandoned, scratch_folder
from affidavit.storage.orders import (
    Archived,
    ArchiveReport,
    Erasure,
    ErasureReport,
    Holdings,
    Span,
    Wish,
    combined,
)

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
        order = before_us, system.settings.vault.name("the name of who drops runs (by=)", by)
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

    def __init__(self, system: System, ledger: Ledger) -> None:
        self._system = system
        self._ledger = ledger
        self.location = system.settings.vault.redactor.redact_text(ledger.bucket.location)[0]
        """Redacted, as it is recorded and reported."""
        self.runs = self.batches = 0

    @classmethod
    async def at(cls, system: System, tenant: str, location: Location) -> Self:
        store_id = (await _holdings(system, tenant, 0)).store_id
        await anyio.to_thread.run_sync(remove_abandoned)
        return cls(system, Ledger(bucket_at(location), tenant, store_id))

    async def catch_up(self) -> Batch | None:
        """Add sealed runs in batches, and give the last. Runs sealed meanwhile may be left out."""
        system, ledger = self._system, self._ledger
        began_us = system.settings.now_us()
        last = await self._in_thread(ledger.last)
        while await self._add_after(last):
            last = await self._in_thread(ledger.last)
            waiting = await _holdings(system, ledger.tenant, last.span.last if last else 0)
            if waiting.next_sealed is None or waiting.sealed_us > began_us:
                break
        if last:  # The archive may have been moved here, or begun in format 1.
            await self._note(last.span)
        return last

    async def _add_after(self, previous: Batch | None) -> bool:
        """Add the next batch, unless another process does so first. `False` if there is none."""
        system, ledger = self._system, self._ledger
        claimed = await self._claimed_after(previous)
        with scratch_folder() as scratch:
            earlier = previous.span if previous else None
            ask = partial(sm.ExtractSealed, ledger.tenant, earlier, claimed, scratch)
            span: Span = await system.ask(system.inboxes.store, ask)
            if span.last == span.after:
                return False
            await self._publish(previous, span, scratch)
        return True

    async def _publish(self, previous: Batch | None, span: Span, scratch: Path) -> None:
        """Claim a batch's number, note the archive in the store, and then write the batch.

        A run that was erased before the note is erased from the batch here. A later erasure learns
        of the archive from the note, and finds the claim there.
        """
        ledger = self._ledger
        claim = partial(batches.claim, ledger, _number_after(previous), span, scratch)
        if (contents := await self._in_thread(claim)) is None:
            return
        erased = contents.runs.keys() & await self._note(span)
        publish = partial(batches.publish, ledger, previous, span, contents, erased, scratch)
        if batch := await self._in_thread(publish):
            self.runs, self.batches = self.runs + len(batch.runs), self.batches + 1
            now_us = self._system.settings.now_us()
            await self._in_thread(partial(erasing.erase_runs, ledger, batch, erased, None, now_us))

    async def drop(self, last: Batch, before_us: int, by: str) -> ErasureReport:
        """Drop archived runs from the store, after reading back each batch that holds one."""
        system, ledger = self._system, self._ledger
        hashes: list[str] = []
        number, held = 1, await _holdings(system, ledger.tenant, 0)
        while (
            held.next_sealed and held.next_sealed <= last.span.last and held.sealed_us < before_us
        ):
            number = await self._in_thread(
                partial(self._find, held.next_sealed, number, last.number)
            )
            batch = await self._in_thread(partial(ledger.batch, number))
            await self._in_thread(partial(checked_contents, ledger, batch))
            hashes += batch.runs.values()
            held = await _holdings(system, ledger.tenant, max(batch.span.last, held.next_sealed))
        choice = Archived(self.location, tuple(hashes), before_us)
        erasure = Erasure(ledger.tenant, choice, by, system.settings.now_us())
        return await system.ask(system.inboxes.store, partial(sm.Erase, erasure))

    async def check(self) -> bool:
        """Whether this store has begun to add to the archive. Refuses if it is no archive."""
        ledger = self._ledger
        last = await self._in_thread(ledger.last)
        claimed = await self._claimed_after(last)
        if last:
            await self._note(last.span)
        else:
            await self._in_thread(partial(ledgers_in, ledger.bucket, ledger.tenant))
        return bool(last or claimed)

    async def erase(self, wish: Wish, by: str, at_us: int) -> ErasureReport:
        """Erase in the archive. A claimed batch may have files, so it is finished and erased."""
        store, tenant = self._system.inboxes.store, self._ledger.tenant
        cited: tuple[str, ...] = await self._system.ask(store, partial(sm.ListCited, tenant))
        erase = partial(erasing.erase, self._ledger, wish, set(cited), by, at_us)
        last = await self._in_thread(self._ledger.last)
        claimed = await self._claimed_after(last)
        report = await self._in_thread(erase)
        if claimed and await self._add_after(last):
            return combined([report, await self._in_thread(erase)])
        return report

    async def may_hold(self, wish: Wish) -> bool:
        return await self._in_thread(partial(erasing.may_hold, self._ledger, wish))

    async def _note(self, span: Span) -> tuple[str, ...]:
        """Record in the store that the archive has `span`. Gives its runs that are erased."""
        system, tenant = self._system, self._ledger.tenant
        ask = partial(sm.NoteArchive, tenant, self.location, span, system.settings.now_us())
        return await system.ask(system.inboxes.store, ask)

    async def _claimed_after(self, previous: Batch | None) -> Span | None:
        return await self._in_thread(partial(self._ledger.claimed, _number_after(previous)))

    def _find(self, position: int, first: int, last: int) -> int:
        """The number of the batch that holds the run sealed at `position`."""
        numbers = range(first, last)
        return first + bisect_left(numbers, position, key=lambda n: self._ledger.batch(n).span.last)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with reaching(self._ledger.bucket):
            return await anyio.to_thread.run_sync(work)


async def may_hold(system: System, tenant: str, location: str, wish: Wish) -> bool:
    """Whether the archive has copies of those runs. `True` too if it can't be read."""
    try:
        return await (await Archiver.at(system, tenant, location)).may_hold(wish)
    except Refusal:
        return True


def _number_after(previous: Batch | None) -> int:
    return previous.number + 1 if previous else 1


async def _holdings(system: System, tenant: str, after: int) -> Holdings:
    return await system.ask(system.inboxes.store, partial(sm.FindSealed, tenant, after))
