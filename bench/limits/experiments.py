"""Memory while an experiment goes through many runs."""

import gc
import sys
import time

import anyio
from apart import apart

import affidavit as af
from limits import Figure, accepted, megabytes

_TEXT_BYTES = 2000


def _flow(prompt):
    @af.tool(effect="model", reserve=af.Cost(usd="0.001"))
    async def model(prompt: str, number: int) -> str:
        return f"{prompt} {number}".ljust(_TEXT_BYTES, ".")

    @af.tool(effect="read")
    async def read(number: int) -> str:
        return str(number).ljust(_TEXT_BYTES, ".")

    @af.tool(effect="write")
    async def write(number: int) -> int:
        return number

    async def agent(number: int) -> int:
        await read(number)
        await model(prompt, number)
        return await write(number + (prompt == "new" and number % 100 == 0))

    flow = af.Flow("agent")
    flow.step(agent, tools=[model, read, write])
    return flow


async def _record(store, runs):
    flow, numbers = _flow("old"), iter(range(runs))

    async def work():
        for number in numbers:
            accepted(await runtime.run(flow, {"number": number}))

    async with af.open_runtime(store) as runtime, anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(work)


async def _experiment(store, runs):
    quarters, began = [], time.perf_counter()

    def progress(_, done, total):
        if done % (total // 4) == 0:
            gc.collect()
            quarters.append((done, megabytes("VmHWM"), sys.getallocatedblocks()))

    async with af.open_runtime(store) as runtime:
        report = await runtime.experiment(_flow("new"), budget=af.Budget(usd=20), progress=progress)
    if (report.counts["changed"], report.counts["same"]) != (runs // 100, runs - runs // 100):
        raise AssertionError(report.counts)
    return quarters, time.perf_counter() - began


def _on_asyncio(function, *arguments):
    return anyio.run(function, *arguments)


def many_runs(share, folder, _):
    runs = round(10_000 * share)
    apart(_on_asyncio, _record, folder / "store", runs)
    quarters, seconds = apart(_on_asyncio, _experiment, folder / "store", runs)
    for done, peak, _ in quarters:
        yield Figure(f"an experiment after {done:,} of {runs:,} runs: peak memory", peak, "MB")
    (middle, _, before), (last, _, after) = quarters[1], quarters[-1]
    limit = 20 if share == 1 else None  # At a tenth, the caches of payloads are still filling.
    each = (after - before) / (last - middle)
    yield Figure("  blocks of memory kept for each run of the second half", each, "", limit)
    yield Figure("  runs a second", runs / seconds, "")
