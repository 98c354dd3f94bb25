"""Runs of write steps against a pretend service that is slow, fails, and counts what it is sent."""

import math
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

import anyio
from attrs import define, field, frozen

import affidavit as af

_RATIO = 1.02
_SHORTEST_SECONDS = 1e-6


class Latencies:
    """A percentile is at most 2% above the true one."""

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


_ONCE_MORE = af.Retry(2, backoff_seconds=0)


@frozen(kw_only=True)
class Shape:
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
class _Flight:
    """One run, as the service and the stopwatch see it."""

    since: float
    failures: dict[int, _Failure]
    writes: Counter[int] = field(factory=Counter)


class Load:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.statuses: Counter[str] = Counter()
        self.added = Latencies()
        """For each step, its time less its tool's. A run's start and seal count in its steps."""
        self.steps_done = self.failures_injected = self.writes_repeated = self.writes_lost = 0
        self._random = random.Random(shape.seed)
        self._flights: dict[int, _Flight] = {}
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
            flight = self._flights[number] = _Flight(time.perf_counter(), failures)
            run = await runtime.run(self._flow, {"start": [number, -1]})
            self._lap(flight)
            del self._flights[number]
            self.statuses[run.status] += 1
            self.writes_repeated += flight.writes.total() - len(flight.writes)
            self.writes_lost += len(steps) - len(flight.writes)

    def _lap(self, flight: _Flight) -> None:
        now = time.perf_counter()
        self.added.add(now - flight.since)
        self.steps_done += 1
        flight.since = now

    def _strikes(self, flight: _Flight, step: int, failure: _Failure) -> bool:
        if flight.failures.get(step) is not failure:
            return False
        del flight.failures[step]
        self.failures_injected += 1
        return True

    def _declare(self) -> af.Flow:
        shape = self.shape

        async def look_up(run: int, step: int) -> af.Happened | af.NotHappened:
            return af.Happened("") if step in self._flights[run].writes else af.NotHappened()

        @af.tool(effect="write", retry=_ONCE_MORE, reconcile=look_up)
        async def write(run: int, step: int) -> str:
            flight = self._flights[run]
            if shape.tool_seconds:
                await anyio.sleep(shape.tool_seconds)
                flight.since += shape.tool_seconds
            if self._strikes(flight, step, _Failure.REFUSED):
                raise af.ToolError("an injected refusal")
            flight.writes[step] += 1
            if self._strikes(flight, step, _Failure.REPLY_LOST):
                raise ConnectionError("an injected loss of the reply")
            # Each is new, or the store would keep only one.
            return self._random.randbytes(shape.payload_bytes).hex()[: shape.payload_bytes]

        async def first(start: list[int]) -> list[int]:
            run, step = start[0], start[1] + 1
            flight = self._flights[run]
            await write(run, step)
            if self._strikes(flight, step, _Failure.STEP_CRASHED):
                raise RuntimeError("an injected crash of the step")
            if step < shape.steps - 1:
                self._lap(flight)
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


async def measure(load: Load, store: Path, options: Mapping[str, Any]) -> StressReport:
    """`options` are those of `open_runtime`."""
    async with af.open_runtime(store, **options) as runtime:
        began = time.perf_counter()
        await load.drive(runtime)
        seconds, peak = time.perf_counter() - began, peak_memory_bytes()
    size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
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
