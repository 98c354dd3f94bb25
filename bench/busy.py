"""That runs with concurrency and their own timeouts replay as acceptable on a busy machine."""

import argparse
import asyncio
import multiprocessing
import os
import random
import sys
from collections import Counter
from contextlib import contextmanager

import anyio
import trio
from apart import add_folder_option, scratch

import affidavit as af

BRANCHES, ROUNDS, AT_ONCE = 3, 2, 4
LATE = "late"
TIMES = [(0.0, 2.0), (2.0, 0.03), (0.02, 0.03), (0.03, 0.05), (0.0, 0.005)]
"""How long a read takes and its timeout: one in time, one late, and three that the load decides."""


@af.tool(effect="read")
async def look(key: str, seconds: float) -> str:
    await anyio.sleep(seconds)
    return key


@af.tool(effect="write")
async def post(line: str) -> str:
    return line


async def branch(name, rounds, arrived, timeout):
    for number, (seconds, patience) in enumerate(rounds):
        try:
            arrived.append(await timeout(patience, look, f"{name}.{number}", seconds))
        except (TimeoutError, trio.TooSlowError):
            arrived.append(f"{name}.{number} {LATE}")
    await post(f"{name} saw {arrived}")


async def asyncio_timeout(seconds, tool, *arguments):
    async with asyncio.timeout(seconds):
        return await tool(*arguments)


async def asyncio_wait_for(seconds, tool, *arguments):
    return await asyncio.wait_for(tool(*arguments), seconds)


async def trio_timeout(seconds, tool, *arguments):
    with trio.fail_after(seconds):
        return await tool(*arguments)


FLOWS = {"asyncio": af.Flow("busy_asyncio"), "trio": af.Flow("busy_trio")}


@FLOWS["asyncio"].step(id="seen", tools=[look, post])
async def gathered(branches: list) -> str:
    arrived, timeouts = [], (asyncio_timeout, asyncio_wait_for)
    await asyncio.gather(
        *(branch(n, rounds, arrived, timeouts[n % 2]) for n, rounds in enumerate(branches))
    )
    return await post(", ".join(arrived))


@FLOWS["trio"].step(id="seen", tools=[look, post])
async def in_nursery(branches: list) -> str:
    arrived = []
    async with trio.open_nursery() as nursery:
        for name, rounds in enumerate(branches):
            nursery.start_soon(branch, name, rounds, arrived, trio_timeout)
    return await post(", ".join(arrived))


def spin(parent):
    while os.getppid() == parent:  # So that it ends even if the benchmark is killed.
        sum(range(100_000))


@contextmanager
def busy_cores(count):
    spawn = multiprocessing.get_context("spawn")
    spinners = [spawn.Process(target=spin, args=[os.getpid()], daemon=True) for _ in range(count)]
    for spinner in spinners:
        spinner.start()
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.join()


async def run_and_replay(runtime, backend, seed, tally):
    chance, flow = random.Random(seed), FLOWS[backend]
    branches = [[list(chance.choice(TIMES)) for _ in range(ROUNDS)] for _ in range(BRANCHES)]
    run = await runtime.run(flow, {"branches": branches})
    if run.status != "accepted":
        print(f"{backend}, seed {seed}: the run is {run.status}: {run.reason}", flush=True)
        return
    fired = run.outputs["seen"].count(LATE)
    report = await runtime.replay(run.id, flow)
    tally.update({"fired": fired, "in time": BRANCHES * ROUNDS - fired, report.verdict: 1})
    if report.verdict != "acceptable":
        differences = [difference.message for difference in report.differences]
        print(f"{backend}, seed {seed}: {report.verdict}: {differences}", flush=True)


async def measure(store, backend, seeds, tally):
    waiting = iter(seeds)

    async def work():
        for seed in waiting:
            await run_and_replay(runtime, backend, seed, tally)

    async with af.open_runtime(store) as runtime, anyio.create_task_group() as tasks:
        for _ in range(AT_ONCE):
            tasks.start_soon(work)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="half on each event loop")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--spinners", type=int, default=os.cpu_count(), help="default: one a core")
    add_folder_option(parser)
    options = parser.parse_args()
    seeds, tally = range(options.seed, options.seed + options.runs), Counter()
    with busy_cores(options.spinners):
        for number, backend in enumerate(FLOWS):
            with scratch(options.folder) as store:
                anyio.run(measure, store, backend, seeds[number::2], tally, backend=backend)
    print(
        f"{tally['acceptable']} of {options.runs} runs replay as acceptable (limit: all). "
        f"{tally['fired']} of their timeouts fired, and {tally['in time']} didn't"
    )
    return 0 if tally["acceptable"] == options.runs and tally["fired"] and tally["in time"] else 1


if __name__ == "__main__":
    sys.exit(main())
