"""Work that takes both the store and an archive: adding runs, dropping them and erasing them."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import anyio

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.system import System
from affidavit.buckets import Location, bucket_at
from affidavit.contracts.refusals import Refusal
from affidavit.storage.archive import batches
from affidavit.storage.archive import erasure as erasing
from affidavit.storage.archive.audit import ledgers_in
from affidavit.storage.archive.contents import checked_contents
from affidavit.storage.archive.index import Batch, Ledger, reaching
from affidavit.storage.archive.parquet import remove_abandoned, scratch_folder
from affidavit.storage.orders import (
    Archived,
    Erasure,
    ErasureReport,
    Holdings,
    Span,
    Wish,
    combined,
)

T = TypeVar("T")


class Archiver:
    def __init__(self, system: System, ledger: Ledger) -> None:
        self._system = system
        self._ledger = ledger
        self.location = system.settings.vault.redactor.redact_text(ledger.bucket.location)[0]
        """As it is recorded and reported."""
        self.runs = self.batches = 0

    @classmethod
    async def at(cls, system: System, tenant: str, location: Location) -> Self:
        store_id = (await _holdings(system, tenant, 0)).store_id
        await anyio.to_thread.run_sync(remove_abandoned)
        return cls(system, Ledger(bucket_at(location), tenant, store_id))

    async def catch_up(self) -> Batch | None:
        """Gives the last batch. Runs that are sealed meanwhile may be left for the next time."""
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
        """Whether there was anything to add. Another process may have been first to add it."""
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
        """An erasure before the note is heeded here. One after it finds the archive's claim."""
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
        """Reads back each batch of which the store still has a run."""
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
        """Whether this store has begun to add to it. Refuses unless some store has, readably."""
        ledger = self._ledger
        last = await self._in_thread(ledger.last)
        claimed = await self._claimed_after(last)
        if last:
            await self._note(last.span)
        else:
            await self._in_thread(partial(ledgers_in, ledger.bucket, ledger.tenant))
        return bool(last or claimed)

    async def erase(self, wish: Wish, by: str, at_us: int) -> ErasureReport:
        """A batch that is only claimed may have files, and is finished so that it can be erased."""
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
        system, tenant = self._system, self._ledger.tenant
        ask = partial(sm.NoteArchive, tenant, self.location, span, system.settings.now_us())
        return await system.ask(system.inboxes.store, ask)

    async def _claimed_after(self, previous: Batch | None) -> Span | None:
        return await self._in_thread(partial(self._ledger.claimed, _number_after(previous)))

    def _find(self, position: int, first: int, last: int) -> int:
        numbers = range(first, last)
        return first + bisect_left(numbers, position, key=lambda n: self._ledger.batch(n).span.last)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with reaching(self._ledger.bucket):
            return await anyio.to_thread.run_sync(work)


async def may_hold(system: System, tenant: str, location: str, wish: Wish) -> bool:
    """Whether the archive has copies of those runs, or can't be seen not to."""
    try:
        return await (await Archiver.at(system, tenant, location)).may_hold(wish)
    except Refusal:
        return True


def _number_after(previous: Batch | None) -> int:
    return previous.number + 1 if previous else 1


async def _holdings(system: System, tenant: str, after: int) -> Holdings:
    return await system.ask(system.inboxes.store, partial(sm.FindSealed, tenant, after))
