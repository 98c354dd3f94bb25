"""Copying sealed runs to an archive, and dropping them from the store."""

from datetime import datetime

from affidavit.buckets import Location
from affidavit.contracts.limits import microseconds
from affidavit.contracts.refusals import Refusal
from affidavit.runtime.archives import Archiver
from affidavit.runtime.interface.base import RuntimeBase
from affidavit.storage.orders import ArchiveReport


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
        archiver = await Archiver.at(system, name, location)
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
