"""Putting a load on a new store, and reporting what that took."""

import resource
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

import affidavit as af
from affidavit.cli.stress.load import Load, Shape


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
