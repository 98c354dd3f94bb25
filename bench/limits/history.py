"""A store of five million events: what a step, opening, reading and auditing then cost."""

import random
import time
from itertools import chain, count, islice

import anyio
from apart import apart
from workloads import Workload

import affidavit as af
from affidavit.cli.commands.stress import Load, Shape
from affidavit.contracts.payloads import Payload, refs_in
from affidavit.contracts.record.chain import Entry, entry_hash
from affidavit.storage.local.store import FolderStore
from limits import Figure, accepted, megabytes
from limits.steps import medians

RUNS_IN_A_COMMIT = 20


def id_of(number):
    return f"{number:011x}{'0' * 16}"


def copies(original, run_ids):
    """For each id, the entries of a real run under that id, and results of its own."""
    for run_id in run_ids:
        entries, payloads, link, draw = [], [], "", random.Random(run_id)
        for tenant, _, seq, at_us, kind, body, _ in original:
            if kind == "call.receipt":
                result = Payload.of(b'"%b"' % draw.randbytes(100).hex().encode())
                payloads.append((tenant, result))
                body = body.replace(refs_in(body)[0], result.ref)
            link = entry_hash(link, tenant, run_id, seq, at_us, kind, body)
            entries.append(Entry(tenant, run_id, seq, at_us, kind, body, link))
        yield entries, payloads


def together(runs, number=RUNS_IN_A_COMMIT):
    """The entries and payloads of so many of `copies` as go in one commit."""
    entries, payloads = zip(*islice(runs, number), strict=True)
    return [*chain(*entries)], [*chain(*payloads)]


def record_one(path, steps):
    one_run = Shape(
        runs=1,
        concurrency=1,
        steps=steps,
        payload_bytes=200,
        tool_seconds=0,
        failure_rate=0,
        seed=0,
    )

    async def record():
        async with af.open_runtime(path) as runtime:
            await Load(one_run).drive(runtime)
            return await runtime.find("last")

    return anyio.run(record)


def fill(path, steps, runs=None, events=None, name=id_of):
    """Copies go straight to the store, which is ten times as fast as running each."""
    original = record_one(path, steps)
    store = FolderStore.open(path)
    entries = store.entries("default", original)
    runs = runs or events // len(entries)
    made = copies(entries, map(name, count()))
    for _ in range(0, runs, RUNS_IN_A_COMMIT):
        store.write(*together(made), sync=False)
    store.close()
    return runs


def _timed(path, command, run_id):
    """What the CLI does, in a process that has done nothing before."""

    async def main():
        opening = af.open_runtime(path)
        began = time.perf_counter()
        async with opening as runtime:
            opened = time.perf_counter()
            if command == "show":
                accepted((await runtime.trace(await runtime.find(run_id))).run)
                await runtime.artifacts(run_id)
            elif command == "list":
                accepted((await runtime.runs(limit=51))[50])
            elif not (report := await runtime.audit()).ok:
                raise AssertionError(report.problems)
            return opened - began, time.perf_counter() - opened, megabytes("VmHWM")

    return anyio.run(main, backend="trio")


def large_store(share, folder, _):
    events, full, empty = round(5_000_000 * share), folder / "full", folder / "empty"
    path, size = full / "store", f"{events:,} events"
    runs = apart(fill, path, 10, None, events)
    shows = [apart(_timed, path, "show", id_of(runs * tenth // 10)) for tenth in (1, 5, 9)]
    lists = [apart(_timed, path, "list", None) for _ in range(3)]
    yield Figure(f"{size}: open, slowest of 6", max(t[0] for t in shows + lists), "s", 1)
    yield Figure(f"{size}: show, slowest of 3", max(t[1] for t in shows) * 1000, "ms", 100)
    yield Figure(f"{size}: list, slowest of 3", max(t[1] for t in lists) * 1000, "ms", 100)
    _, seconds, peak = apart(_timed, path, "audit", None)
    yield Figure(f"{size}: audit", seconds, "s")
    yield Figure(f"{size}: audit's peak memory", peak, "MB")
    # Enough steps that the journal is folded into the database along the way.
    workload = Workload(runs=300, length=10, writes=True, at_once=False)
    before, after = medians((workload, empty), (workload, full))
    yield Figure(f"{size}: a write step, to one in a new store", after / before, "times", 1.5)
