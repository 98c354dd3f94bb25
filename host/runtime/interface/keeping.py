"""Keeping a store: erasure, backup and SQL."""

import os
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import anyio.from_thread
from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.system import System
from affidavit.buckets import Location
from affidavit.contracts.budgets import checked_seconds
from affidavit.contracts.limits import checked_count, microseconds
from affidavit.contracts.refusals import Refusal
from affidavit.runtime.archives import Archiver, may_hold
from affidavit.runtime.interface.base import RuntimeBase
from affidavit.storage.local.maintenance.user_sql import run_query
from affidavit.storage.orders import (
    BackupReport,
    Erasure,
    ErasureReport,
    EveryRun,
    OneRun,
    QueryResult,
    SealedBefore,
    Wish,
    combined,
)

MAX_ROWS = 100_000
TIMEOUT_SECONDS = 30.0


class Keeping(RuntimeBase):
    async def erase(
        self,
        *,
        run_id: str | None = None,
        before: datetime | None = None,
        everything: bool = False,
        by: str,
        archive: Location | None = None,
        tenant: str | None = None,
    ) -> ErasureReport:
        """Erase the payloads of one sealed run, of those sealed `before` a time, or of all.

        Their replays go with them. Events stay, as does whatever a run that is kept needs. With
        `archive` they are erased there too, dropped runs included. The report's `archives` names
        any that still have copies.

        This can't be undone. Cancelling the await doesn't stop it in the store, but may leave the
        archive for a second try.
        """
        reader, system = self._reader(tenant, to_write=True), self._system
        named = None if run_id is None else OneRun(reader.checked(run_id), archive is not None)
        wish = _wish(named, before, everything)
        who = system.settings.vault.name("the name of who erases", by)
        erasure = Erasure(reader.tenant, wish, who, system.settings.now_us())
        archiver = None if archive is None else await Archiver.at(system, reader.tenant, archive)
        reached = archiver.location if archiver and await archiver.check() else None
        report: ErasureReport = await system.ask(system.inboxes.store, partial(sm.Erase, erasure))
        places = [place for place in report.archives if place != reached]
        if archiver:
            try:
                report = combined([report, await archiver.erase(wish, who, erasure.at_us)])
            except Refusal as refusal:
                message = f"The runs are erased in the store, but not in the archive. {refusal}"
                raise Refusal(refusal.code, message) from refusal
        left = [place for place in places if await may_hold(system, reader.tenant, place, wish)]
        return evolve(report, archives=tuple(left))

    async def backup(self, path: str | os.PathLike[str]) -> BackupReport:
        """Copy the whole store to a new folder, which appears complete or not at all.

        In the copy, an open run takes each new write for an unknown outcome until
        `confirm_restore`. Cancelling the await doesn't stop the copy.
        """
        system = self._for_every_tenant()
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        if not (isinstance(text, str) and text and text.isprintable()):
            raise Refusal("option.invalid", f"{path!r:.80} is no path. Name a new folder.")
        target = Path(os.path.expanduser(text)).absolute()
        return await system.ask(system.inboxes.store, lambda r: sm.BackUp(target, r))

    async def confirm_restore(self, *, by: str, tenant: str | None = None) -> bool:
        """Say that the tenant's open runs in this backup sent no write after it was made.

        With no tenant here or in the runtime, it says so of all. `False` if the store is no
        backup, or if that has been said.
        """
        is_for_all = tenant is None and self._tenant is None
        system = self._for_every_tenant() if is_for_all else self._system
        whose = "" if is_for_all else self._reader(tenant).tenant
        who = system.settings.vault.name("the name of who confirms", by)
        return await system.ask(system.inboxes.store, partial(sm.ConfirmRestore, whose, who))

    def _for_every_tenant(self) -> System:
        if self._system.settings.grant.tenants is not None:
            raise Refusal(
                "grant.tenant",
                "A backup holds every tenant, and this runtime's grant covers only some. "
                "Use a runtime without that limit.",
            )
        return self._system

    async def sql(
        self,
        query: str,
        *,
        max_rows: int = MAX_ROWS,
        timeout_seconds: float = TIMEOUT_SECONDS,
        tenant: str | None = None,
    ) -> QueryResult:
        """Run one SELECT on a copy of the tenant's `events` and of the views over them.

        A query that passes either limit is refused, never cut short. Cancelling stops it.
        """
        name, system = self._reader(tenant).tenant, self._system
        if not isinstance(query, str) or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in query):
            raise Refusal("sql.invalid", f"{query!r:.80} is not a query. Give SQL as text.")
        checked_count("max_rows", max_rows, most=2**31 - 1)
        seconds = checked_seconds("timeout_seconds", timeout_seconds)
        with TemporaryDirectory(prefix="affidavit-sql-", ignore_cleanup_errors=True) as folder:
            scratch: Path = await system.ask(
                system.inboxes.store, lambda r: sm.Extract(name, Path(folder), r)
            )
            return await anyio.to_thread.run_sync(
                run_query, scratch, query, max_rows, seconds, anyio.from_thread.check_cancelled
            )


def _wish(named: OneRun | None, before: object, everything: object) -> Wish:
    match named, before, everything:
        case OneRun() as run, None, False:
            return run
        case None, None, True:
            return EveryRun()
        case None, given, False if given is not None:
            return SealedBefore(microseconds("before", given))
        case _:
            raise Refusal(
                "option.invalid",
                "Say what to erase with one of run_id, before and everything=True.",
            )
