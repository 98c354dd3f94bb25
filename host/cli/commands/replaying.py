"""`replay` and `diff`."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import click
import trio

import affidavit as af
from affidavit.cli.exits import FOR_VERDICT
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.options import all_option, flow_option
from affidavit.cli.origins import flow_of
from affidavit.cli.times import age_or_moment
from affidavit.cli.views.junit import junit_xml
from affidavit.cli.views.replays import diff_view, progress_line, replay_view, summary_view
from affidavit.cli.watching import interruptible
from affidavit.contracts.judging.reports import ReplayReport, ReplaySummary
from affidavit.contracts.refusals import Refusal
from affidavit.copies.packets import open_packet
from affidavit.running.replays.batch import SEALED


@command("replay")
@click.argument("run", metavar="[RUN | FILE]", required=False)
@flow_option
@click.option(
    "--fresh",
    metavar="TOOL",
    multiple=True,
    help="Execute this tool, or all with the effect 'read' or 'model'. Never a write.",
)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Replay every sealed live run. With a RUN or FILE: leave nothing out of its report.",
)
@click.option("--name", metavar="NAME", help="With --all, only runs of the flow with this name.")
@click.option(
    "--status",
    type=click.Choice([status.value for status in SEALED]),
    multiple=True,
    help="With --all, only runs with this status; repeat it for several.",
)
@click.option("--since", metavar="TIME", type=age_or_moment, help="With --all: 7d, 12h or a date.")
@click.option("--until", metavar="TIME", type=age_or_moment, help="With --all, as --since.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="With --all, the newest N.")
@click.option(
    "--jobs", type=click.IntRange(1), metavar="N", help="With --all, runs at once. Default: 8."
)
@click.option("--archive", metavar="PLACE", help="Take RUN from this archive, and not the store.")
@click.option("--junit", metavar="FILE", help="Also write the results there as JUnit XML.")
async def replay(
    invocation: Invocation,
    run: str | None,
    target: str | None,
    fresh: tuple[str, ...],
    everything: bool,
    junit: str | None,
    archive: str | None,
    **selection: Any,
) -> Outcome:
    """Run a flow's code against the record. It never writes.

    Name a run, or the file of a packet, or give --all.
    """
    given = {option: value for option, value in selection.items() if value}
    if run is None and not everything:
        raise click.UsageError("Name a run or a packet to replay, or give --all")
    if run is None and archive is not None:
        raise click.UsageError("--archive needs the id of a run")
    if run is not None and given:
        raise click.UsageError(f"--{min(given)} selects runs for --all, so leave out {run!r}")
    if junit is not None:
        _write_junit(junit, "")  # Fails before the work, and leaves no earlier run's results.
    if run is None:
        summary = await _replay_all(invocation, target, fresh, given)
        reports = summary.reports
        outcome = Outcome(summary, summary_view(summary), FOR_VERDICT[summary.verdict])
    else:
        reports = (report := await _replay_one(invocation, run, archive, target, fresh),)
        view = replay_view(report, everything=everything)
        outcome = Outcome(report, view, FOR_VERDICT[report.verdict])
    if junit is not None:
        _write_junit(junit, junit_xml(reports))
    return outcome


async def _replay_one(
    invocation: Invocation,
    run: str,
    archive: str | None,
    target: str | None,
    fresh: tuple[str, ...],
) -> ReplayReport:
    async with (
        _run_or_packet(invocation, run)
        if archive is None
        else af.open_archived(archive, run, tenant=invocation.tenant, limits=invocation.limits)
    ) as (runtime, run_id):
        flow = await flow_of(invocation, runtime, run_id, target)
        with interruptible(invocation, "replaying", advice="The run itself is unchanged."):
            return await runtime.replay(run_id, flow, fresh=fresh)


@asynccontextmanager
async def _run_or_packet(
    invocation: Invocation, text: str
) -> AsyncIterator[tuple[af.Runtime, str]]:
    """A run of the store wins over a file of the same name, which `./NAME` still reaches."""
    file = os.path.expanduser(text)
    is_packet = os.path.isfile(file) and not await _names_a_run(invocation, text)
    async with (
        open_packet(file, limits=invocation.limits) if is_packet else invocation.run_named(text)
    ) as found:
        yield found


async def _names_a_run(invocation: Invocation, text: str) -> bool:
    try:
        async with invocation.run_named(text) as (_, run_id):
            return text in (run_id, "last")
    except Refusal:
        return False


async def _replay_all(
    invocation: Invocation, target: str | None, fresh: tuple[str, ...], options: dict[str, Any]
) -> ReplaySummary:
    def progress(report: ReplayReport, done: int, total: int) -> None:
        invocation.terminal.complain([progress_line(report, done, total)])

    if "jobs" in options:
        options["concurrency"] = options.pop("jobs")
    async with invocation.runtime() as runtime:
        flow = _recorded_flows(invocation, runtime) if target is None else invocation.load(target)
        with interruptible(invocation, "replaying", advice="The runs themselves are unchanged."):
            return await runtime.replay_all(flow, fresh=fresh, progress=progress, **options)


def _recorded_flows(
    invocation: Invocation, runtime: af.Runtime
) -> Callable[[str], Awaitable[af.Flow]]:
    loaded: dict[str | None, af.Flow] = {}
    loading = trio.Lock()

    async def recorded_flow(run_id: str) -> af.Flow:
        origin = (await runtime.trace(run_id)).origin
        async with loading:
            if origin not in loaded:
                loaded[origin] = await flow_of(invocation, runtime, run_id, None)
        return loaded[origin]

    return recorded_flow


def _write_junit(file: str, text: str) -> None:
    path = Path(os.path.expanduser(file))
    try:
        # A slip such as `--junit flow.py` must not cost the user that file.
        if path.is_file() and path.stat().st_size and path.suffix.lower() != ".xml":
            raise OSError("it exists, and isn't an .xml file")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except (OSError, ValueError) as error:
        raise Refusal(
            "option.invalid", f"--junit can't write {file!r}: {error}. Give another path."
        ) from None


@command("diff")
@click.argument("a", metavar="A")
@click.argument("b", metavar="B")
@all_option
async def diff(invocation: Invocation, a: str, b: str, everything: bool) -> Outcome:
    """Show where run B parts from run A, and what follows."""
    async with invocation.run_named(a) as (runtime, first):
        found = await runtime.diff(first, await runtime.find(b))
    return Outcome(found, diff_view(found, everything=everything))


COMMANDS = (replay, diff)
