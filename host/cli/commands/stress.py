"""`stress`."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import click
from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from affidavit.cli.exits import exit_if
from affidavit.cli.invocation import Invocation, Outcome, command, on_loop
from affidavit.cli.options import backend_option, finite, settle_option
from affidavit.cli.progress import stop_on_signal
from affidavit.cli.stress import Load, Shape, StressReport, measure
from affidavit.cli.terminal import paragraph
from affidavit.contracts.phrases import counted, duration
from affidavit.contracts.refusals import Refusal


def progress_line(load: Load) -> str:
    done, runs = load.statuses.total(), load.shape.runs
    if done == runs:
        return f"{counted(runs, 'run')} done. Auditing the store."
    return f"{done:,} of {counted(runs, 'run')}, {counted(load.steps_done, 'step')}"


def progress_view(load: Load) -> RenderableType:
    row = Table.grid(padding=(0, 2))
    bar = ProgressBar(load.shape.runs * load.shape.steps, load.steps_done, width=30)
    row.add_row(bar, progress_line(load))
    return row


def stress_view(report: StressReport) -> Iterator[Text]:
    shape, audit = report.shape, report.audit
    verdict = Text("✓ held", "bold green") if report.ok else Text("✗ did not hold", "bold red")
    yield verdict.append(
        f"  {counted(shape.runs, 'run')} of {counted(shape.steps, 'write step')}, "
        f"{min(shape.concurrency, shape.runs):,} at once, in {duration(report.seconds)}",
        "not bold default",
    )
    p50, p99 = report.added_p50_seconds * 1000, report.added_p99_seconds * 1000
    rows = {
        "throughput": f"{report.steps_per_second:,.1f} steps/s · "
        f"{report.runs_per_second:,.1f} runs/s",
        "added latency": f"p50 {p50:,.1f} ms · p99 {p99:,.1f} ms for a step, beyond its tool",
        "peak memory": f"{report.peak_memory_bytes / 10**6:,.0f} MB",
        "store": f"{report.store_bytes / 10**6:,.1f} MB",
        "runs": ", ".join(f"{count:,} {status}" for status, count in report.statuses.items()),
        "writes": f"{report.writes_repeated:,} repeated and {report.writes_lost:,} lost, "
        f"with {counted(report.failures_injected, 'failure')} injected",
        "audit": f"{'intact' if audit.ok else counted(len(audit.problems), 'problem')} · "
        f"{counted(audit.events, 'event')} · {counted(audit.payloads, 'payload')}",
    }
    for label, text in rows.items():
        yield Text.assemble((f"  {label:<15}", "dim"), text)
    for problem in audit.problems:
        yield paragraph(problem, indent="    ")


_F = TypeVar("_F", bound=Callable[..., Any])

_LOG_SECONDS = 5


def _option(name: str, kind: Any, default: float, text: str) -> Callable[[_F], _F]:
    return click.option(
        name, type=kind, default=default, show_default=True, callback=finite, metavar="N", help=text
    )


@command("stress")
@_option("--runs", click.IntRange(1, 10**9), 1000, "How many runs in all.")
@_option("--concurrency", click.IntRange(1, 10**6), 100, "How many runs at once.")
@_option("--steps", click.IntRange(1, 10**5), 10, "Steps in a run. Each makes one write.")
@_option("--payload-bytes", click.IntRange(0, 2 * 10**8), 200, "The size of a write's result.")
@_option("--tool-seconds", click.FloatRange(0, 3600), 0, "How long a write takes.")
@_option("--failure-rate", click.FloatRange(0, 1), 0, "The share of steps that meet a failure.")
@_option("--seed", click.IntRange(0, 2**64), 0, "Of the failures and payloads.")
@backend_option
@settle_option
def stress(invocation: Invocation, **shape: Any) -> Outcome:
    """Measure this machine under a synthetic load.

    It makes a scratch store on the disk of --store, audits it, and removes it. Your own is not
    touched.
    """
    return on_loop(partial(_stress, invocation, Shape(**shape)), invocation.backend or "trio")


async def _stress(invocation: Invocation, shape: Shape) -> Outcome:
    with stop_on_signal(invocation) as scope, scope, _scratch(invocation.store) as folder:
        load = Load(shape)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_show_progress, invocation, load)
                report = await measure(load, Path(folder), invocation.runtime_options())
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            # A full disk, say, is refused to every run in flight.
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None
    if scope.cancelled_caught:
        raise KeyboardInterrupt
    return Outcome(report, stress_view(report), exit_if(ok=report.ok))


def _scratch(store: Path) -> "tempfile.TemporaryDirectory[str]":
    beside = next(folder for folder in store.resolve().parents or [store] if folder.is_dir())
    place = store if store.is_mount() else beside
    try:
        return tempfile.TemporaryDirectory(prefix=".affidavit-stress-", dir=place)
    except OSError as error:
        raise Refusal(
            "store.io",
            f"Can't make a scratch store in {place}: {error.strerror}. Choose another --store.",
        ) from None


async def _show_progress(invocation: Invocation, load: Load) -> None:
    console = invocation.terminal.errors
    if console.file.isatty():
        with Live(console=console, transient=True, auto_refresh=False) as live:
            while True:
                live.update(progress_view(load), refresh=True)
                await anyio.sleep(0.25)
    while True:
        invocation.terminal.note(progress_line(load))
        await anyio.sleep(_LOG_SECONDS)


COMMANDS = (stress,)
