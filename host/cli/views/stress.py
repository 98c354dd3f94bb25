"""The progress and the report of `stress`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from affidavit.cli.stress.load import Load
from affidavit.cli.stress.measuring import StressReport
from affidavit.cli.views.words import paragraph
from affidavit.contracts.reading.wording import counted, duration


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
