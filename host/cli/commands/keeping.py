"""`erase`, `archive`, `backup` and `sql`."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import click
from rich.text import Text

from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.options import by_option
from affidavit.cli.views.words import line, spaced
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import readable
from affidavit.contracts.values.wording import counted, exact
from affidavit.running.interface.keeping import MAX_ROWS, TIMEOUT_SECONDS
from affidavit.storage.keeping.results import ArchiveReport, ErasureReport, QueryResult

_UNITS = {"s": "seconds", "h": "hours", "d": "days", "w": "weeks"}
_AGE = re.compile(rf"([0-9]+) ?([{''.join(_UNITS)}])")


@command("erase")
@click.argument("run", metavar="[RUN]", required=False)
@click.option(
    "--before",
    metavar="TIME",
    help="Runs sealed before this, such as 2025-01-31 or 2025-01-31T09:00Z. Local unless zoned.",
)
@click.option("--older-than", "age", metavar="AGE", help="Runs sealed longer ago, such as 30d.")
@click.option("--all", "everything", is_flag=True, help="Every sealed run of the tenant.")
@by_option
async def erase(
    invocation: Invocation,
    run: str | None,
    before: str | None,
    age: str | None,
    everything: bool,
    by: str,
) -> Outcome:
    """Erase the payloads of sealed runs, for good. Their events stay."""
    if sum(given is not None for given in (run, before, age)) + everything != 1:
        raise Refusal(
            "option.invalid", "Say what to erase with one of RUN, --before, --older-than and --all."
        )
    if run is not None:
        async with invocation.run_named(run) as (runtime, run_id):
            report = await runtime.erase(run_id=run_id, by=by)
    else:
        cutoff = _moment(before) if before is not None else None if age is None else _ago(age)
        async with invocation.runtime() as runtime:
            report = await runtime.erase(before=cutoff, everything=everything, by=by)
    return Outcome(report, _erasure_view(report))


@command("archive")
@click.option("--out", metavar="PLACE", required=True, help="A folder, or s3://BUCKET/PREFIX.")
@click.option("--drop", is_flag=True, help="Then drop the archived runs from the store.")
@click.option("--older-than", "age", metavar="AGE", help="Drop only those this old, such as 30d.")
@by_option
async def archive(
    invocation: Invocation, out: str, drop: bool, age: str | None, by: str
) -> Outcome:
    """Add the tenant's sealed runs to a Parquet archive, which many stores can share."""
    if age is not None and not drop:
        raise Refusal("option.invalid", "--older-than says which runs to drop, so it needs --drop.")
    before = None if age is None else _ago(age)
    async with invocation.runtime() as runtime:
        report = await runtime.archive(out, drop=drop and not before, drop_before=before, by=by)
    return Outcome(report, _archive_view(report, dropping=drop))


@command("backup")
@click.option("--out", metavar="DIR", required=True, help="A folder that doesn't exist yet.")
async def backup(invocation: Invocation, out: str) -> Outcome:
    """Copy the whole store, with every tenant, to a new folder."""
    async with invocation.runtime() as runtime:
        report = await runtime.backup(out)
    view = [
        spaced(Text("✓ backed up", "bold green"), line(str(report.path))),
        Text("  A run resumed from this copy repeats any write that it makes from now on."),
    ]
    return Outcome(report, view)


@command("sql")
@click.argument("query")
@click.option("--max-rows", type=int, metavar="N", default=MAX_ROWS, help=f"Default: {MAX_ROWS:,}.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    default=TIMEOUT_SECONDS,
    help=f"Default: {TIMEOUT_SECONDS:g}.",
)
async def sql(invocation: Invocation, query: str, max_rows: int, timeout: float) -> Outcome:
    """Query a copy of the tenant's record. SHOW TABLES lists what is there."""
    async with invocation.runtime() as runtime:
        result = await runtime.sql(query, max_rows=max_rows, timeout_seconds=timeout)
    return Outcome(result, _table(result))


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise Refusal(
            "option.invalid",
            f"--before {text!r:.80} is not a time. Write it as 2025-01-31 or 2025-01-31T09:00Z.",
        ) from None


def _ago(text: str) -> datetime:
    # There is no `m`: whoever meant months would lose all but the last few minutes.
    if not (age := _AGE.fullmatch(text.strip())):
        raise Refusal(
            "option.invalid",
            f"--older-than {text!r:.80} is not an age. Give whole seconds, hours, days or weeks, "
            "such as 90s, 12h, 30d or 8w.",
        )
    try:
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
    except (OverflowError, ValueError):
        raise Refusal(
            "option.invalid", f"--older-than {text!r:.80} is before year 1. Give a smaller age."
        ) from None


def _erasure_view(report: ErasureReport) -> Iterator[Text]:
    if report.runs or report.bytes:
        counts = {"run": len(report.runs), "payload": report.payloads, "byte": report.bytes}
        sizes = " · ".join(counted(number, noun) for noun, number in counts.items())
        yield spaced(Text("✓ erased", "bold green"), Text(sizes, "dim"))
    else:
        yield Text("There was nothing to erase.")
    if report.shared:
        yield Text(f"  Kept {counted(report.shared, 'payload')} that other runs need.")
    if report.left_open:
        yield Text(f"  Left {counted(report.left_open, 'open run')} alone.")


def _archive_view(report: ArchiveReport, *, dropping: bool) -> Iterator[Text]:
    added = Text(f"{counted(report.runs, 'new run')} in", "dim")
    yield spaced(Text("✓ archived", "bold green"), added, line(report.location))
    if dropping:
        yield Text(f"  Dropped {counted(report.dropped, 'run')} from the store.")
    if report.spared:
        yield Text(f"  Kept {counted(report.spared, 'run')} that others here link to.")
    if report.head:
        yield Text("  Keep this head somewhere else, for `audit --archive PLACE --anchor HEAD`:")
        yield line(f"  {report.head}", "cyan")


def _table(result: QueryResult) -> Iterator[Text]:
    rows = [[line(name, "bold") for name in result.columns]]
    rows += [list(map(_cell, row)) for row in result.rows]
    for column in list(zip(*rows, strict=True))[:-1]:
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left", width)
    for row in rows:
        yield Text("  ").join(row)
    yield Text(counted(len(result.rows), "row"), "dim")


def _cell(value: object) -> Text:
    if value is None:
        return Text("NULL", "dim")
    plain = readable(value)
    return line(plain if isinstance(plain, str) else exact(value))


COMMANDS = (erase, archive, backup, sql)
