"""Looking after a store: audit, erasure, backup and SQL."""

import os
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import anyio.from_thread
from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.redaction import public_name
from affidavit.actors.system import System
from affidavit.buckets import Location
from affidavit.contracts.budgets import checked_seconds
from affidavit.contracts.labels import checked_labels
from affidavit.contracts.limits import checked_count, microseconds
from affidavit.contracts.names import checked_name
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.runtime.archives import Archiver, may_hold
from affidavit.runtime.reader import Reader
from affidavit.storage.addresses import path_of
from affidavit.storage.failures import side_work
from affidavit.storage.maintenance import (
    BackupReport,
    Erasure,
    ErasureReport,
    ErasureScope,
    EveryRun,
    OneRun,
    OneSession,
    QueryResult,
    SealedBefore,
    WithLabels,
    combined,
)
from affidavit.storage.protocols import Maintenance
from affidavit.storage.user_sql import run_query


async def audit(system: System, tenant: str | None, anchor: str | None) -> AuditReport:
    """With no `tenant`, the whole store is audited."""
    return await system.query(Maintenance.audit, tenant, anchor)


async def erase(
    system: System,
    reader: Reader,
    run_id: str | None,
    session: str | None,
    labels: Mapping[str, str] | None,
    before: datetime | None,
    everything: bool,
    by: str,
    archive: Location | None,
) -> ErasureReport:
    named = None if run_id is None else OneRun(reader.checked_id(run_id), archive is not None)
    scope = _what_to_erase(named, session, labels, before, everything)
    who = public_name(system.redactor(), "the name of who erases", by)
    erasure = Erasure(reader.tenant, scope, who, system.settings.now_us())
    archiver = None if archive is None else await Archiver.at(system, reader.tenant, archive)
    reached = archiver.location if archiver and await archiver.check() else None
    report: ErasureReport = await system.ask_store(partial(sm.Erase, erasure))
    places = [place for place in report.archives if place != reached]
    if archiver:
        try:
            report = combined([report, await archiver.erase(scope, who, erasure.at_us)])
        except Refusal as refusal:
            message = f"The runs are erased in the store, but not in the archive. {refusal}"
            raise Refusal(refusal.code, message) from refusal
    left = [place for place in places if await may_hold(system, reader.tenant, place, scope)]
    return evolve(report, archives=tuple(left))


def _what_to_erase(
    named: OneRun | None, session: object, labels: object, before: object, everything: object
) -> ErasureScope:
    match named, session, labels, before, everything:
        case OneRun() as run, None, None, None, False:
            return run
        case None, given, None, None, False if given is not None:
            return OneSession(checked_name("a session", given))
        case None, None, given, None, False if pairs := checked_labels(given):
            return WithLabels(pairs)
        case None, None, None, None, True:
            return EveryRun()
        case None, None, None, given, False if given is not None:
            return SealedBefore(microseconds("before", given))
        case _:
            raise Refusal(
                "option.invalid",
                "Say what to erase with one of run_id, session, labels, before "
                "and everything=True.",
            )


async def back_up(system: System, path: str | os.PathLike[str]) -> BackupReport:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not (isinstance(text, str) and text and text.isprintable()):
        raise Refusal("option.invalid", f"{path!r:.80} is no path. Name a new folder.")
    return await system.query(Maintenance.backup, path_of(text))


async def confirm_restore(system: System, tenant: str, by: str) -> bool:
    """An empty `tenant` stands for all of them."""
    who = public_name(system.redactor(), "the name of who confirms", by)
    return await system.query(Maintenance.confirm_restore, tenant, who)


async def sql(
    system: System, tenant: str, query: str, max_rows: int, timeout_seconds: float
) -> QueryResult:
    if not isinstance(query, str) or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in query):
        raise Refusal("sql.invalid", f"{query!r:.80} is not a query. Give SQL as text.")
    checked_count("max_rows", max_rows, most=2**31 - 1)
    seconds = checked_seconds("timeout_seconds", timeout_seconds)
    with side_work("sql.io", "No temporary folder could be made for the query"):
        temporary = TemporaryDirectory(prefix="affidavit-sql-", ignore_cleanup_errors=True)
    with temporary as folder:
        scratch = Path(folder)
        await system.query(Maintenance.copy_events, tenant, scratch)
        return await anyio.to_thread.run_sync(
            run_query, scratch, query, max_rows, seconds, anyio.from_thread.check_cancelled
        )
