"""Real workloads: airline conversations from tau-bench, and a task graph from WfInstances."""

import json
import runpy
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import anyio
from apart import apart

import affidavit as af
from limits import Figure, accepted

EXAMPLE = Path(__file__).parents[2] / "examples" / "airline.py"
ROUNDS = 3


def add_data_options(parser):
    parser.add_argument("--conversations", type=Path, help="a file that examples/airline.py reads")
    parser.add_argument("--graph", type=Path, help="a JSON object from each task to its parents")


def _record_and_replay(file, share, folder):
    example = runpy.run_path(str(EXAMPLE))
    every = list(example["read_conversations"](file, guard=False).items())
    world = example["World"](dict(every[: max(1, round(len(every) * share))]), folder / "ledger")
    flow = example["build_flow"](world, guard=False)
    flow.program()

    async def timed(action):
        async with af.open_runtime(folder) as runtime:
            began = time.perf_counter()
            outcomes = [await action(runtime, run_id) for run_id in world.conversations]
            return time.perf_counter() - began, outcomes

    recording, runs = anyio.run(
        timed, lambda runtime, run_id: example["run_one"](runtime, flow, world, run_id)
    )
    replaying, reports = anyio.run(timed, lambda runtime, run_id: runtime.replay(run_id, flow))
    if {run.status for run in runs} - {"accepted", "rejected"} or any(
        report.verdict != "acceptable" for report in reports
    ):
        raise AssertionError("A conversation failed, or didn't replay.")
    return len(runs), recording, replaying


def airline(share, folder, options):
    if options.conversations is None:
        return print("airline is skipped: it needs --conversations", file=sys.stderr)
    stores = (folder / str(number) for number in range(ROUNDS))
    rounds = [apart(_record_and_replay, options.conversations, share, store) for store in stores]
    count, recording, replaying = map(statistics.median, zip(*rounds, strict=True))
    yield Figure(f"{count} conversations: record", recording, "s")
    yield Figure(f"{count} conversations: replay, to that", replaying / recording, "times", 1)


def _run_graph(parents, store):
    async def task(name):
        return name

    async def main():
        flow, began = af.Flow("graph"), time.perf_counter()
        for name, needs in parents.items():
            flow.step(partial(task, name), id=name, needs=[n for n in needs if n in parents])
        flow.program()
        planning = time.perf_counter() - began
        async with af.open_runtime(store) as runtime:
            began = time.perf_counter()
            run = accepted(await runtime.run(flow))
            return planning, len(run.outputs) / (time.perf_counter() - began)

    return anyio.run(main, backend="trio")


def graph(share, folder, options):
    if options.graph is None:
        return print("graph is skipped: it needs --graph", file=sys.stderr)
    every = list(json.loads(options.graph.read_bytes()).items())
    parents = dict(every[: round(len(every) * share)])
    rounds = [apart(_run_graph, parents, folder / str(number)) for number in range(ROUNDS)]
    planning, speed = map(statistics.median, zip(*rounds, strict=True))
    yield Figure(f"{len(parents):,} tasks: declare and plan", planning, "s")
    yield Figure(f"{len(parents):,} tasks: run", speed, "steps/s")
