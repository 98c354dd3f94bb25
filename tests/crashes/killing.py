"""Forks hosts, kills each at a random moment, and prints what the stores and the world hold.

    python killing.py FOLDER BACKEND KILLS

The world is a file with a line for each write. It removes no duplicates, so a repeat shows.
"""

import json
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from itertools import cycle
from pathlib import Path

import anyio

import affidavit as af

KILLS_PER_STORE = 9
RUNS_PER_HOST = 2
WRITES_PER_LANE = 4
LANES = ("reconciled", "resolved", "threaded")


def lines(path):
    return path.read_text().split() if path.exists() else []


def append(path, line):
    with path.open("a") as file:
        file.write(line + "\n")


def flow_for(world):
    def look_up(entry: str):
        return af.Happened(entry) if entry in lines(world) else af.NotHappened()

    async def post(entry: str) -> str:
        await anyio.sleep(0.002)
        append(world, entry)
        await anyio.sleep(0.002)
        return entry

    def post_in_thread(entry: str) -> str:
        append(world, entry)
        time.sleep(0.003)
        return entry

    tools = [
        af.tool(effect="write", name="reconciled", reconcile=look_up)(post),
        af.tool(effect="write", name="resolved")(post),
        af.tool(effect="write", name="threaded", reconcile=look_up)(post_in_thread),
    ]

    async def lane(ctx: af.Context, statement: str) -> list:
        entries = [f"{ctx.run_id}/{ctx.step}/{n}" for n in range(WRITES_PER_LANE)]
        return [await ctx.call(ctx.step, entry) for entry in entries]

    async def statement(ctx: af.Context) -> str:
        """Large enough to be kept as a file."""
        return ctx.random.randbytes(10_000).hex()

    flow = af.Flow("ledger", version="1")
    flow.step(statement)
    for name, tool in zip(LANES, tools, strict=True):
        flow.step(lane, id=name, tools=[tool])
    return flow


async def finish(runtime, flow, run_id, folder):
    """Stands in for the person who looks up what became of a write."""
    if run_id in lines(folder / "acknowledged"):
        assert (await runtime.get(run_id)).status == "accepted", f"{run_id} lost its seal"
        return
    run = await runtime.run(flow, run_id=run_id)
    while run.status == "waiting":
        for request in run.waiting_on:
            entry = request.arguments["entry"]
            happened = entry in lines(folder / "world")
            result = entry if happened else None
            await runtime.resolve(
                run_id, happened=happened, result=result, by="ops", request=request.id
            )
        run = await runtime.resume(run_id, flow)
    assert run.status == "accepted", run
    append(folder / "acknowledged", run_id)


async def host(folder, run_ids, announce):
    flow = flow_for(folder / "world")
    announce("recovering" if (folder / "store").exists() else "creating")
    async with af.open_runtime(folder / "store") as runtime:
        announce("running")
        async with anyio.create_task_group() as tasks:
            for run_id in run_ids:
                tasks.start_soon(finish, runtime, flow, run_id, folder)
        announce("closing")
    announce("closed")


async def inspect_store(folder, run_ids, announce):
    flow = flow_for(folder / "world")
    async with af.open_runtime(folder / "store") as runtime:
        for run_id in run_ids:
            await finish(runtime, flow, run_id, folder)
        runs = await runtime.runs()
        found = {
            "problems": (await runtime.audit()).problems,
            "statuses": [run.status for run in runs],
            "verdicts": [(await runtime.replay(run.id, flow)).verdict for run in runs],
            "receipts": [entry for run in runs for lane in LANES for entry in run.outputs[lane]],
            "written": lines(folder / "world"),
            "expected": [
                f"{run_id}/{lane}/{n}"
                for run_id in run_ids
                for lane in LANES
                for n in range(WRITES_PER_LANE)
            ],
        }
    announce(json.dumps(found))


def fork(work, backend, *args):
    """The child's id, and the lines that it announces."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, os.fdopen(reading)
    try:
        signal.alarm(120)
        with os.fdopen(writing, "w", buffering=1) as pipe:
            anyio.run(work, *args, lambda line: print(line, file=pipe), backend=backend)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def reap(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL), f"a host ended with status {status}"
    return status


def time_phases(folder, backend):
    """How long each phase takes on this machine, so that kills spread over all of it."""
    folder.mkdir()
    seconds = {}
    for run_ids in (["a", "b"], ["c", "d"]):
        pid, pipe = fork(host, backend, folder, run_ids)
        with pipe:
            marks = [(line.strip(), time.monotonic()) for line in pipe]
        reap(pid)
        seconds |= {phase: marks[i + 1][1] - at for i, (phase, at) in enumerate(marks[:-1])}
    return seconds


def kill_during(phase, delay_seconds, backend, folder, run_ids):
    """The phase in which the host died, or `None` if it had finished."""
    pid, pipe = fork(host, backend, folder, run_ids)
    with pipe:
        seen = []
        while not {phase, "closed", ""} & set(seen):
            seen.append(pipe.readline().strip())
        time.sleep(delay_seconds)
        os.kill(pid, signal.SIGKILL)
        reap(pid)
        last = [*seen, *pipe.read().split()][-1]
    return None if last == "closed" else last


def main(root, backend, wanted):
    chance = random.Random(backend)
    seconds = time_phases(root / "timing", backend)
    kills, stores = Counter(), []
    while kills.total() < wanted:
        folder, run_ids = root / str(len(stores)), []
        folder.mkdir()
        goal = min(wanted, kills.total() + KILLS_PER_STORE)
        for phase in cycle(("running", "recovering", "running", "running", "closing")):
            if not run_ids:
                phase = "creating"
            elif phase == "recovering" and not (folder / "store").exists():
                continue
            while len(run_ids) - len(lines(folder / "acknowledged")) < RUNS_PER_HOST:
                run_ids.append(f"run{len(run_ids)}")
            # The first kill of a phase comes at once, so that none is missed on a fast machine.
            delay = chance.uniform(0, seconds[phase]) if kills[phase] else 0
            if died_in := kill_during(phase, delay, backend, folder, run_ids):
                kills[died_in] += 1
            if kills.total() == goal:
                break
        pid, pipe = fork(inspect_store, backend, folder, run_ids)
        with pipe:
            found = pipe.read()
        reap(pid)
        stores.append(json.loads(found))
    print(json.dumps({"kills": kills, "stores": stores}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
