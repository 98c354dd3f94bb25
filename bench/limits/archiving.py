"""What one store takes in, and what archiving and dropping that costs."""

import time
from itertools import pairwise

import anyio
from apart import apart

import affidavit as af
from limits import Figure, accepted, megabytes

LENGTH, AT_ONCE = 10, 100


@af.tool(effect="write")
async def send(text: str) -> str:
    return text[::-1]


async def _step(ctx: af.Context, **_) -> str:
    """No two values are alike, so none shares its bytes with another."""
    return await send(ctx.random.randbytes(100).hex())


def _size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


async def _fill_and_drain(runs, store, archive):
    flow, left = af.Flow("chain"), iter(range(runs))
    for index in range(LENGTH):
        flow.step(_step, id=f"s{index}", needs=[f"s{index - 1}"] if index else [], tools=[send])

    async def caller():
        for _ in left:
            accepted(await runtime.run(flow))

    marks = [time.perf_counter()]
    async with af.open_runtime(store) as runtime, anyio.create_task_group() as tasks:
        for _ in range(AT_ONCE):
            tasks.start_soon(caller)
    full = _size(store)
    async with af.open_runtime(store) as runtime:
        marks.append(time.perf_counter())
        archived = await runtime.archive(archive)
        marks.append(time.perf_counter())
        dropped = await runtime.archive(archive, drop=True, by="bench")
        marks.append(time.perf_counter())
    if not archived.runs == dropped.dropped == runs:
        raise AssertionError(f"Of {runs} runs: {archived}, {dropped}")
    seconds = [end - start for start, end in pairwise(marks)]
    return seconds, [full, _size(archive), _size(store)], megabytes("VmHWM")


def _measure(*arguments):
    return anyio.run(_fill_and_drain, *arguments, backend="trio")


def one_store(share, folder, _):
    runs = round(10_000 * share)
    steps = runs * LENGTH
    seconds, sizes, peak = apart(_measure, runs, folder / "store", folder / "archive")
    for what, spent in zip(("run", "archive", "check and drop"), seconds, strict=True):
        yield Figure(f"{steps:,} write steps: {what}", steps / spent, "steps/s")
    for what, size in zip(("store", "archive", "store after a drop"), sizes, strict=True):
        yield Figure(f"{steps:,} write steps: size of the {what}", size / steps, "B/step")
    yield Figure(f"{steps:,} write steps: peak memory", peak, "MB")
