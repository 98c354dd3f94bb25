"""`stress`: runs of write steps against a fake service that is slow, fails, and counts writes."""

import math
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from attrs import define, field, frozen
from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

import affidavit as af
from affidavit.cli.exits import exit_if
from affidavit.cli.invocation import Invocation, Outcome, on_loop
from affidavit.cli.progress import stop_on_signal
from affidavit.cli.terminal import paragraph
from affidavit.contracts.phrases import counted, duration
from affidavit.contracts.refusals import Refusal
from affidavit.extras import needs
from affidavit.storage.addresses import Address

_LOG_SECONDS = 5
_RATIO = 1.02
_SHORTEST_SECONDS = 1e-6
_ONCE_MORE = af.Retry(2, backoff_seconds=0)


class Latencies:
    """A histogram of durations, whose percentiles are at most 2% above the true ones."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, _SHORTEST_SECONDS), _RATIO))] += 1

    def percentile(self, percent: float) -> float:
        left = self._counts.total() * percent / 100
        for bucket in sorted(self._counts):
            left -= self._counts[bucket]
            if left <= 0:
                return _RATIO**bucket
        return 0.0


@frozen(kw_only=True)
class Shape:
    """The command's options."""

    runs: int
    concurrency: int
    steps: int
    payload_bytes: int
    tool_seconds: float
    failure_rate: float
    seed: int


class _Failure(Enum):
    REFUSED = auto()
    """The service turns the write away, and the tool is retried."""
    REPLY_LOST = auto()
    """The write happens but the tool raises, so its outcome has to be reconciled."""
    STEP_CRASHED = auto()
    """The step raises after its write, and is retried."""


@define
class _ActiveRun:
    """When a run's current step began, the failures still to inject, and the writes so far."""

    since: float
    failures: dict[int, _Failure]
    writes: Counter[int] = field(factory=Counter)


class Load:
    """Declares the flow, runs it as `shape` says, and counts what comes of it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.statuses: Counter[str] = Counter()
        self.added = Latencies()
        """For each step, its time less its tool's. A run's start and seal count in its steps."""
        self.steps_done = self.failures_injected = self.writes_repeated = self.writes_lost = 0
        self._random = random.Random(shape.seed)
        self._active: dict[int, _ActiveRun] = {}
        self._flow = self._declare()

    async def drive(self, runtime: af.Runtime) -> None:
        numbers = iter(range(self.shape.runs))
        async with anyio.create_task_group() as tasks:
            for _ in range(min(self.shape.concurrency, self.shape.runs)):
                tasks.start_soon(self._run_in_turn, runtime, numbers)

    async def _run_in_turn(self, runtime: af.Runtime, numbers: Iterator[int]) -> None:
        steps, draw = range(self.shape.steps), self._random
        for number in numbers:
            failing = (step for step in steps if draw.random() < self.shape.failure_rate)
            failures = {step: draw.choice(list(_Failure)) for step in failing}
            active = self._active[number] = _ActiveRun(time.perf_counter(), failures)
            run = await runtime.run(self._flow, {"start": [number, -1]})
            self._time_step(active)
            del self._active[number]
            self.statuses[run.status] += 1
            self.writes_repeated += active.writes.total() - len(active.writes)
            self.writes_lost += len(steps) - len(active.writes)

    def _time_step(self, active: _ActiveRun) -> None:
        now = time.perf_counter()
        self.added.add(now - active.since)
        self.steps_done += 1
        active.since = now

    def _fails_now(self, active: _ActiveRun, step: int, failure: _Failure) -> bool:
        """Whether this is the failure drawn for the step. Each is injected only once."""
        if active.failures.get(step) is not failure:
            return False
        del active.failures[step]
        self.failures_injected += 1
        return True

    def _declare(self) -> af.Flow:
        shape = self.shape

        async def look_up(run: int, step: int) -> af.Happened | af.NotHappened:
            return af.Happened("") if step in self._active[run].writes else af.NotHappened()

        @af.tool(effect="write", retry=_ONCE_MORE, reconcile=look_up)
        async def write(run: int, step: int) -> str:
            active = self._active[run]
            if shape.tool_seconds:
                await anyio.sleep(shape.tool_seconds)
                active.since += shape.tool_seconds
            if self._fails_now(active, step, _Failure.REFUSED):
                raise af.ToolError("an injected refusal")
            active.writes[step] += 1
            if self._fails_now(active, step, _Failure.REPLY_LOST):
                raise ConnectionError("an injected loss of the reply")
            # Each is new, or the store would keep only one.
            return self._random.randbytes(shape.payload_bytes).hex()[: shape.payload_bytes]

        async def first(start: list[int]) -> list[int]:
            run, step = start[0], start[1] + 1
            active = self._active[run]
            await write(run, step)
            if self._fails_now(active, step, _Failure.STEP_CRASHED):
                raise RuntimeError("an injected crash of the step")
            if step < shape.steps - 1:
                self._time_step(active)
            return [run, step]

        async def following(**earlier: list[int]) -> list[int]:
            return await first(*earlier.values())

        flow = af.Flow("stress")
        flow.step(first, id="0", tools=[write], retry=_ONCE_MORE)
        for step in range(1, shape.steps):
            needs = [str(step - 1)]
            flow.step(following, id=str(step), needs=needs, tools=[write], retry=_ONCE_MORE)
        flow.program()
        return flow


@frozen(kw_only=True)
class StressReport:
    ok: bool
    """Every run was accepted, each write happened once, and the audit found nothing."""
    shape: Shape
    statuses: Mapping[str, int]
    seconds: float
    runs_per_second: float
    steps_per_second: float
    added_p50_seconds: float
    added_p99_seconds: float
    peak_memory_bytes: int
    store_bytes: int
    failures_injected: int
    writes_repeated: int
    writes_lost: int
    audit: af.AuditReport


def peak_memory_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


async def measure(load: Load, store: Path | Address, options: Mapping[str, Any]) -> StressReport:
    """`options` are those of `open_runtime`."""
    async with af.open_runtime(store, **options) as runtime:
        began = time.perf_counter()
        await load.drive(runtime)
        seconds, peak = time.perf_counter() - began, peak_memory_bytes()
    size = _size(store)
    async with af.open_runtime(store, **options) as runtime:
        audit = await runtime.audit()
    accepted = load.statuses[af.Status.ACCEPTED] == load.shape.runs
    return StressReport(
        ok=accepted and audit.ok and not (load.writes_repeated or load.writes_lost),
        shape=load.shape,
        statuses={str(status): count for status, count in load.statuses.items()},
        seconds=seconds,
        runs_per_second=load.shape.runs / seconds,
        steps_per_second=load.steps_done / seconds,
        added_p50_seconds=load.added.percentile(50),
        added_p99_seconds=load.added.percentile(99),
        peak_memory_bytes=peak,
        store_bytes=size,
        failures_injected=load.failures_injected,
        writes_repeated=load.writes_repeated,
        writes_lost=load.writes_lost,
        audit=audit,
    )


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


def stress(invocation: Invocation, **shape: Any) -> Outcome:
    return on_loop(partial(_stress, invocation, Shape(**shape)), invocation.backend or "trio")


async def _stress(invocation: Invocation, shape: Shape) -> Outcome:
    with stop_on_signal(invocation) as scope, scope, _scratch(invocation.store) as scratch:
        load = Load(shape)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_show_progress, invocation, load)
                report = await measure(load, scratch, invocation.runtime_options())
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


@contextmanager
def _scratch(store: Path | Address) -> Iterator[Path | Address]:
    if isinstance(store, Path):
        with _scratch_folder(store) as folder:
            yield Path(folder)
        return
    needs("psycopg", "postgres")
    from affidavit.storage.postgres import schema

    with schema.scratch(store, "affidavit_stress") as address:
        yield address


def _size(store: Path | Address) -> int:
    if isinstance(store, Path):
        return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    from affidavit.storage.postgres import schema

    return schema.size(store)


def _scratch_folder(store: Path) -> "tempfile.TemporaryDirectory[str]":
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
