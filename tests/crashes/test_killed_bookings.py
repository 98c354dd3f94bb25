"""Bookings in processes that are killed. `UNDO_KILLS` sets how often."""

import os
import random
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import anyio
import pytest

import affidavit as af
from tests.paths import ROOT
from tests.processes import python
from tests.waiting import eventually

THINGS = ["seat", "room", "car"]
ENDINGS = {"booked": "accepted", "fails": "failed", "overspends": "failed", "waits": "cancelled"}
KILLS = int(os.environ.get("UNDO_KILLS", "8"))
LANES = 8


def lines(path):
    return path.read_text().split() if path.exists() else []


def append(path, line):
    with path.open("a") as file:
        file.write(line + "\n")


def booking(world):
    """The world is a file with a line for each write. It removes no duplicates."""

    def tool(sign, **options):
        async def send(item: str) -> None:
            await anyio.sleep(0.003)
            append(world, sign + item)
            await anyio.sleep(0.003)

        def look_up(item: str):
            return af.Happened(None) if sign + item in lines(world) else af.NotHappened()

        return af.tool(effect="write", reconcile=look_up, cost=af.Cost(usd="1"), **options)(send)

    book = tool("+", name="book", undo=tool("-", name="release"))
    flow = af.Flow("booking", version="1", budget=af.Budget(usd="20"))

    @af.tool(effect="write", cost=af.Cost(usd="100"))
    async def insure() -> None:
        raise AssertionError("it is over budget")

    @flow.step(tools=[book, insure])
    async def trip(ctx: af.Context, ending: str) -> None:
        for thing in THINGS:
            await book(f"{ctx.run_id}/{thing}")
        if ending == "overspends":
            await insure()
        if ending == "waits":
            await ctx.ask("Go on?")
        assert ending == "booked"

    return flow


async def finish(runtime, flow, run_id):
    run = await runtime.run(flow, {"ending": run_id.partition("-")[0]}, run_id=run_id)
    if [request.kind for request in run.waiting_on] == ["question"]:
        await runtime.cancel(run_id)
        run = await runtime.resume(run_id, flow)
    return run


async def host(folder, for_ever):
    flow, done = booking(folder / "world"), set(lines(folder / "done"))

    async def lane(runtime, run_ids):
        for run_id in run_ids:
            append(folder / "begun", run_id)
            await finish(runtime, flow, run_id)
            append(folder / "done", run_id)

    every = (f"{ending}-{n}" for n in range(10**6) for ending in ENDINGS)
    wanted = every if for_ever else dict.fromkeys(lines(folder / "begun"))
    run_ids = (run_id for run_id in wanted if run_id not in done)
    async with af.open_runtime(folder / "store", settle_seconds=0) as runtime:
        async with anyio.create_task_group() as tasks:
            for _ in range(LANES):
                tasks.start_soon(lane, runtime, run_ids)
        return await runtime.runs(limit=10**6), await runtime.audit()


@pytest.mark.slow
def test_killed_bookings_leave_the_world_as_it_began_or_fully_booked(tmp_path):
    chance, world = random.Random(0), tmp_path / "world"
    for kill in range(KILLS):
        wanted = len(lines(world)) + chance.randint(10, 60)
        backend, environment = (
            ("trio", "asyncio")[kill % 2],
            {**os.environ, "PYTHONPATH": str(ROOT)},
        )
        with python(__file__, tmp_path, backend, env=environment, stderr=subprocess.DEVNULL):
            eventually(lambda wanted=wanted: len(lines(world)) >= wanted, pause_seconds=0.002)
            time.sleep(chance.uniform(0, 0.01))  # So that kills also fall between the writes.
    runs, audit = anyio.run(host, tmp_path, False)
    written = defaultdict(list)
    for line in lines(world):
        run_id, thing = line[1:].split("/")
        written[run_id].append(line[0] + thing)
    booked, released = [f"+{thing}" for thing in THINGS], [f"-{thing}" for thing in THINGS[::-1]]
    for run in runs:
        assert run.status == ENDINGS[run.id.partition("-")[0]], run.reason
        assert written.pop(run.id) == booked + released * (run.status != "accepted")
    assert (audit.problems, written) == ((), {})
    assert len(Counter(run.failure and run.failure.code for run in runs)) == len(ENDINGS)


if __name__ == "__main__":
    anyio.run(host, Path(sys.argv[1]), True, backend=sys.argv[2])
