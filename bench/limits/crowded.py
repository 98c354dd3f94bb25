"""What five million events of other runs cost one run: in waits for the store, and in reading."""

import hashlib
import shutil
import statistics
import tempfile
import time
from functools import cache
from itertools import count
from pathlib import Path

import anyio
from apart import apart
from engines import on_affidavit
from workloads import FIRST, Tally, Workload

import affidavit as af
from affidavit.contracts.payloads import Payload
from affidavit.storage.local.store import JOURNAL_BYTES, FolderStore
from limits import Figure, accepted, history

EVENTS = 5_000_000
FEW_EVENTS = 20_000
"""Enough that DuckDB reads whole batches of rows, as it does in any store that is in use."""
READ = Workload(runs=1, length=10, writes=True, at_once=False)
RUNS_READ = 5
CHECKPOINTS = 7
"""Every few, DuckDB also merges what the earlier ones wrote."""
EVENTS_A_SECOND = 20_000


def chosen_id(number):
    """As a user might choose it: it says nothing of where in the store its run is."""
    return f"order-{hashlib.sha256(str(number).encode()).hexdigest()[:16]}"


def _add_runs(path, age):
    async def main():
        flow = on_affidavit.flow_of(READ, Tally())
        async with af.open_runtime(path) as runtime:
            for number in range(RUNS_READ):
                inputs = {"value": {**FIRST, "n": 1000 * (number + 10 * (age == "new"))}}
                accepted(await runtime.run(flow, inputs, run_id=chosen_id((age, number))))

    anyio.run(main, backend="trio")


def _fill(path, events):
    _add_runs(path, "old")
    history.fill(path, 10, None, events, chosen_id)
    _add_runs(path, "new")


@cache
def _filled(events, parent):
    """A folder that lasts until this process ends, so that each size is filled only once."""
    folder = tempfile.TemporaryDirectory(dir=parent)
    apart(_fill, Path(folder.name, "store"), events)
    return folder


def _copy_of_store(events, folder):
    original = Path(_filled(events, folder.parent).name, "store")
    return shutil.copytree(original, folder / str(events))


def _longest_commit_seconds(path):
    """Each is synced and follows a look-up of its run, as when the user has chosen the id."""
    store, longest, written = FolderStore.open(path), 0, 0
    copies = history.copies(store.entries("default", chosen_id(0)), map(history.id_of, count()))
    store.write([], [("default", Payload.of(b"0"))])  # The first also checks the last blocks.
    while written < CHECKPOINTS * JOURNAL_BYTES / 2:
        entries, payloads = history.together(copies)
        began = time.perf_counter()
        store.entries("default", entries[0].run_id)
        store.write(entries, payloads, sync=True)
        seconds = time.perf_counter() - began
        longest = max(longest, seconds)
        written += sum(len(entry.body) + 200 for entry in entries)
        time.sleep(max(0, len(entries) / EVENTS_A_SECOND - seconds))
    store.close()
    return longest


def checkpoints(share, folder, _):
    events = round(EVENTS * share)
    seconds = apart(_longest_commit_seconds, _copy_of_store(events, folder))
    what = f"{events:,} events: longest commit, over {CHECKPOINTS} checkpoints"
    yield Figure(what, seconds * 1000, "ms", 250)


def _reading_seconds(path, command, age):
    """The median of several runs, each read for the first time."""

    async def main():
        flow, seconds = on_affidavit.flow_of(READ, Tally()), []
        async with af.open_runtime(path) as runtime:
            for number in range(1 if command == "export" else RUNS_READ):
                run_id, began = chosen_id((age, number)), time.perf_counter()
                if command == "get":
                    accepted(await runtime.get(run_id))
                elif command == "export":
                    await runtime.export(run_id, path.with_name(f"{path.name}-{run_id}.zip"))
                elif (report := await runtime.replay(run_id, flow)).verdict != "acceptable":
                    raise AssertionError(report)
                seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)

    return anyio.run(main, backend="trio")


def one_run(share, folder, _):
    events = round(EVENTS * share)
    stores = [_copy_of_store(size, folder) for size in (FEW_EVENTS, events)]
    for command in ("get", "replay", "export"):
        for age in ("old", "new"):
            few, many = (apart(_reading_seconds, store, command, age) for store in stores)
            what = f"{events:,} events: {command}, {age} run"
            yield Figure(what, many * 1000, "ms")
            yield Figure(f"{what}, to among {FEW_EVENTS:,}", many / few, "times", 1.5)
