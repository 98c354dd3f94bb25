"""`erase`, `archive`, `backup` and `sql`."""

from datetime import datetime

import click

from affidavit.cli.exits import Exit
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.options import by_option
from affidavit.cli.times import age_or_moment, ago
from affidavit.cli.views.keeping import archive_view, backup_view, erasure_view, query_view
from affidavit.running.interface.keeping import MAX_ROWS, TIMEOUT_SECONDS


@command("erase")
@click.argument("run", metavar="[RUN]", required=False)
@click.option(
    "--before",
    metavar="TIME",
    type=age_or_moment,
    help="Runs sealed before this, such as 2025-01-31 or 2025-01-31T09:00Z. Local unless zoned.",
)
@click.option(
    "--older-than", "aged", metavar="AGE", type=ago, help="Runs sealed longer ago, such as 30d."
)
@click.option("--all", "everything", is_flag=True, help="Every sealed run of the tenant.")
@click.option("--archive", metavar="PLACE", help="Erase them in this archive too, dropped or not.")
@by_option
async def erase(
    invocation: Invocation,
    run: str | None,
    before: datetime | None,
    aged: datetime | None,
    everything: bool,
    archive: str | None,
    by: str,
) -> Outcome:
    """Erase the payloads of sealed runs, for good. Their events stay.

    It exits 1 if an archive still has copies of them.
    """
    if sum(given is not None for given in (run, before, aged)) + everything != 1:
        raise click.UsageError(
            "Say what to erase with one of RUN, --before, --older-than and --all."
        )
    if run is not None:
        async with invocation.run_named(run) as (runtime, run_id):
            report = await runtime.erase(run_id=run_id, by=by, archive=archive)
    else:
        async with invocation.runtime() as runtime:
            report = await runtime.erase(
                before=before or aged, everything=everything, by=by, archive=archive
            )
    return Outcome(report, erasure_view(report), Exit.BAD if report.archives else Exit.SUCCESS)


@command("archive")
@click.option("--out", metavar="PLACE", required=True, help="A folder, or s3://BUCKET/PREFIX.")
@click.option("--drop", is_flag=True, help="Then drop the archived runs from the store.")
@click.option(
    "--older-than", "before", metavar="AGE", type=ago, help="Drop only those this old, such as 30d."
)
@by_option
async def archive(
    invocation: Invocation, out: str, drop: bool, before: datetime | None, by: str
) -> Outcome:
    """Add the tenant's sealed runs to a Parquet archive. Many stores can share one."""
    if before is not None and not drop:
        raise click.UsageError("--older-than says which runs to drop, so it needs --drop.")
    async with invocation.runtime() as runtime:
        report = await runtime.archive(out, drop=drop and not before, drop_before=before, by=by)
    return Outcome(report, archive_view(report, dropping=drop))


@command("backup")
@click.option("--out", metavar="DIR", required=True, help="A folder that doesn't exist yet.")
async def backup(invocation: Invocation, out: str) -> Outcome:
    """Copy the whole store, with every tenant, to a new folder."""
    async with invocation.runtime() as runtime:
        report = await runtime.backup(out)
    return Outcome(report, backup_view(report))


@command("confirm-restore")
@by_option
async def confirm_restore(invocation: Invocation, by: str) -> Outcome:
    """Say that the tenant's open runs in a backup sent no write after it was made."""
    async with invocation.runtime() as runtime:
        confirmed = await runtime.confirm_restore(by=by)
    said = (
        "Confirmed. The tenant's open runs send their writes again."
        if confirmed
        else "Nothing to confirm."
    )
    return Outcome({"confirmed": confirmed}, [said])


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
    return Outcome(result, query_view(result))


COMMANDS = (erase, archive, backup, confirm_restore, sql)
