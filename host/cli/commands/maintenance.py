"""`erase`, `archive`, `backup`, `confirm-restore`, `move` and `sql`, and their reports."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import click
from rich.text import Text

import affidavit as af
from affidavit.cli.exits import exit_if
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.terminal import line, spaced, table
from affidavit.contracts.phrases import counted, exact, listed
from affidavit.contracts.values.codec import readable
from affidavit.storage.maintenance import (
    ArchiveReport,
    BackupReport,
    ErasureReport,
    LeftRun,
    MoveReport,
    QueryResult,
)

_RUNS_SHOWN = 10


def erasure_view(report: ErasureReport) -> Iterator[Text]:
    if report.runs or report.bytes:
        counts = {"run": len(report.runs), "payload": report.payloads, "byte": report.bytes}
        sizes = " · ".join(counted(number, noun) for noun, number in counts.items())
        done = Text("✓ erased", "bold green") if report.complete else Text("erased only", "yellow")
        yield spaced(done, Text(sizes, "dim"))
    elif report.left:
        yield Text("Nothing was erased.")
    else:
        yield Text(f"There was nothing to erase{' here' if report.archives else ''}.")
    if report.shared:
        yield Text(f"  Kept {counted(report.shared, 'payload')} that other runs need.")
    if report.left:
        yield from _left_view(report.left)
    elif report.left_open:
        yield Text(f"  Left {counted(report.left_open, 'open run')} alone.")
    for place in report.archives:
        yield spaced(Text("✗ not erased in the archive", "bold red"), line(place))
    if report.archives:
        yield Text("  To erase the copies there, run this again with --archive PLACE.")


def _left_view(left: Sequence[LeftRun]) -> Iterator[Text]:
    yield spaced(Text("✗ not erased", "bold red"), Text(counted(len(left), "run")))
    for run in sorted(left, key=lambda run: not run.is_open)[:_RUNS_SHOWN]:
        if run.is_open:
            yield line(f"  {run.run_id} is open")
        elif run.held_by:
            yield line(f"  {run.run_id} is needed by {listed(run.held_by, most=3)}")
        else:
            yield line(f"  {run.run_id} was just ending")
    if len(left) > _RUNS_SHOWN:
        yield Text(f"  … and {len(left) - _RUNS_SHOWN:,} more, which --json lists")
    yield Text("  Let the open runs end, or cancel them. Then erase again.")


def archive_view(report: ArchiveReport, *, dropping: bool) -> Iterator[Text]:
    added = Text(f"{counted(report.runs, 'new run')} in", "dim")
    yield spaced(Text("✓ archived", "bold green"), added, line(report.location))
    if dropping:
        yield Text(f"  Dropped {counted(report.dropped, 'run')} from the store.")
    if report.spared:
        yield Text(f"  Kept {counted(report.spared, 'run')} that other runs or notices need.")
    if report.head:
        yield Text("  Keep this head somewhere else, for `audit --archive PLACE --anchor HEAD`:")
        yield line(f"  {report.head}", "cyan")


def backup_view(report: BackupReport) -> Iterator[Text]:
    yield spaced(Text("✓ backed up", "bold green"), line(str(report.path)))
    yield Text("  In this copy, an open run doubts each new write until `confirm-restore`.")


def move_view(report: MoveReport) -> Iterator[Text]:
    yield spaced(Text("✓ moved to", "bold green"), line(report.store))
    yield Text("  Open that store from now on. The old one can only be read, and may be deleted.")


def query_view(result: QueryResult) -> Iterator[Text]:
    rows = [[line(name, "bold") for name in result.columns]]
    rows += [list(map(_cell, row)) for row in result.rows]
    yield from table(rows)
    yield Text(counted(len(result.rows), "row"), "dim")


def _cell(value: object) -> Text:
    if value is None:
        return Text("NULL", "dim")
    plain = readable(value)
    return line(plain if isinstance(plain, str) else exact(value))


async def erase(
    invocation: Invocation,
    run: str | None,
    session: str | None,
    labels: dict[str, str] | None,
    before: datetime | None,
    aged: datetime | None,
    everything: bool,
    archive: str | None,
    by: str,
) -> Outcome:
    if sum(given is not None for given in (run, session, labels, before, aged)) + everything != 1:
        raise click.UsageError(
            "Say what to erase with one of RUN, --session, --label, --before, --older-than "
            "and --all."
        )
    if run is not None:
        async with invocation.run_to_change(run) as (runtime, run_id):
            report = await runtime.erase(run_id=run_id, by=by, archive=archive)
    else:
        async with invocation.runtime() as runtime:
            report = await runtime.erase(
                session=session,
                labels=labels,
                before=before or aged,
                everything=everything,
                by=by,
                archive=archive,
            )
    return Outcome(report, erasure_view(report), exit_if(ok=report.complete))


async def archive(
    invocation: Invocation, out: str, drop: bool, before: datetime | None, by: str
) -> Outcome:
    if before is not None and not drop:
        raise click.UsageError("--older-than says which runs to drop, so it needs --drop.")
    async with invocation.runtime() as runtime:
        report = await runtime.archive(out, drop=drop and not before, drop_before=before, by=by)
    return Outcome(report, archive_view(report, dropping=drop))


async def backup(invocation: Invocation, out: str) -> Outcome:
    async with invocation.runtime() as runtime:
        report = await runtime.backup(out)
    return Outcome(report, backup_view(report))


async def confirm_restore(invocation: Invocation, by: str) -> Outcome:
    async with invocation.runtime() as runtime:
        confirmed = await runtime.confirm_restore(by=by)
    said = (
        "Confirmed. The tenant's open runs send their writes again."
        if confirmed
        else "Nothing to confirm."
    )
    return Outcome({"confirmed": confirmed}, [said])


def move(invocation: Invocation, to: str) -> Outcome:
    report = af.move_store(invocation.store, to=to, payload_store=invocation.payload_store())
    return Outcome(report, move_view(report))


async def sql(invocation: Invocation, query: str, max_rows: int, timeout: float) -> Outcome:
    async with invocation.runtime() as runtime:
        result = await runtime.sql(query, max_rows=max_rows, timeout_seconds=timeout)
    return Outcome(result, query_view(result))
