"""Copying sealed runs to an archive, and dropping them from the store."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import anyio

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.system import System
from affidavit.buckets import Location, bucket_at
from affidavit.contracts.options import microseconds
from affidavit.contracts.refusals import Refusal
from affidavit.running.interface.base import RuntimeBase
from affidavit.storage.archive.contents import checked_contents
from affidavit.storage.archive.ledger import Batch, Ledger, reaching
from affidavit.storage.archive.publishing import publish
from affidavit.storage.archive.spans import Holdings, Span
from affidavit.storage.keeping.orders import Archived, Erasure
from affidavit.storage.keeping.results import ArchiveReport, ErasureReport

T = TypeVar("T")


class Archiving(RuntimeBase):
    async def archive(
        self,
        location: Location,
        *,
        drop: bool = False,
        drop_before: datetime | None = None,
        by: str | None = None,
        tenant: str | None = None,
    ) -> ArchiveReport:
        """Add the sealed runs that it lacks to the archive in a folder or under `s3://...`.

        With `drop`, the store then lets go of the runs that the archive is seen to hold whole, or
        with `drop_before` of those sealed before a time. `by` says who dropped them.
        """
        system, order = self._system, None
        name = self._reader(tenant, to_write=True).tenant
        if type(drop) is not bool or (drop and drop_before is not None):
            raise Refusal("option.invalid", "Give drop=True or drop_before=, or neither.")
        if drop or drop_before is not None:
            before_us = 2**62 if drop else microseconds("drop_before", drop_before)
            order = before_us, system.settings.vault.name("the name of who drops runs (by=)", by)
        store_id = (await _holdings(system, name, 0)).store_id
        archiver = _Archiver(system, Ledger(bucket_at(location), name, store_id))
        last = await archiver.catch_up()
        erased = await archiver.drop(last, *order) if order and last else None
        return ArchiveReport(
            location=archiver.ledger.bucket.location,
            runs=archiver.runs,
            batches=archiver.batches,
            head=last.head if last else None,
            dropped=len(erased.runs) if erased else 0,
            spared=erased.left_open if erased else 0,
        )


async def _holdings(system: System, tenant: str, after: int) -> Holdings:
    return await system.ask(system.inboxes.store, partial(sm.FindSealed, tenant, after))


class _Archiver:
    def __init__(self, system: System, ledger: Ledger) -> None:
        self._system = system
        self.ledger = ledger
        self.runs = self.batches = 0

    async def catch_up(self) -> Batch | None:
        """Gives the last batch. Runs that are sealed meanwhile may be left for the next time."""
        system, ledger = self._system, self.ledger
        began_us = system.settings.now_us()
        previous = await self._in_thread(self._last)
        while True:
            number = previous.number + 1 if previous else 1
            claimed = await self._in_thread(partial(ledger.claimed, number))
            with TemporaryDirectory(
                prefix="affidavit-archive-", ignore_cleanup_errors=True
            ) as name:
                scratch, earlier = Path(name), previous.span if previous else None
                ask = partial(sm.ExtractSealed, ledger.tenant, earlier, claimed, scratch)
                span: Span = await system.ask(system.inboxes.store, ask)
                if span.last == span.after:
                    return previous
                added = await self._in_thread(partial(publish, ledger, previous, span, scratch))
            if added:
                self.runs, self.batches = self.runs + len(added.runs), self.batches + 1
            previous = added or await self._in_thread(self._last)
            waiting = await _holdings(system, ledger.tenant, previous.span.last if previous else 0)
            if waiting.next_sealed is None or waiting.sealed_us > began_us:
                return previous

    async def drop(self, last: Batch, before_us: int, by: str) -> ErasureReport:
        """Reads back each batch of which the store still has a run."""
        system, ledger = self._system, self.ledger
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
        choice = Archived(ledger.bucket.location, tuple(hashes), before_us)
        erasure = Erasure(ledger.tenant, choice, by, system.settings.now_us())
        return await system.ask(system.inboxes.store, partial(sm.Erase, erasure))

    def _last(self) -> Batch | None:
        return self.ledger.batch(length) if (length := self.ledger.length()) else None

    def _find(self, position: int, first: int, last: int) -> int:
        numbers = range(first, last)
        return first + bisect_left(numbers, position, key=lambda n: self.ledger.batch(n).span.last)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with reaching(self.ledger.bucket):
            return await anyio.to_thread.run_sync(work)
