"""The longest stall of the host's loop while a large value goes through a run."""

import random
import time

import anyio
from apart import apart

import affidavit as af
from limits import Figure, accepted

LINE = 'A "task-list" for café no. 7, at https://example.com/a_b: risk-free.\n'
KINDS = {
    "text": lambda size: LINE * (size // len(LINE)),
    "bytes": lambda size: random.Random(0).randbytes(size),
    "rows": lambda size: [{"n": n, "text": f"{n:05000}"} for n in range(size // 5000)],
}
TICK_SECONDS = 0.001


async def _longest_stall(kind, size, store):
    """The value is an input, a write's argument and result, an output, and then an input again."""
    value, longest = KINDS[kind](size), 0

    @af.tool(effect="write")
    async def echo(sent):
        return sent

    flow = af.Flow("large")

    @flow.step(tools=[echo])
    async def passed(given):
        return await echo(given)

    @flow.step
    async def measured(passed) -> int:
        return len(passed)

    async def watch():
        nonlocal longest
        while True:
            before = time.perf_counter()
            await anyio.sleep(TICK_SECONDS)
            longest = max(longest, time.perf_counter() - before - TICK_SECONDS)

    flow.program()
    async with af.open_runtime(store) as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await anyio.sleep(TICK_SECONDS)
        began = time.perf_counter()
        run = accepted(await runtime.run(flow, {"given": value}))
        seconds = time.perf_counter() - began
        await anyio.sleep(2 * TICK_SECONDS)
        tasks.cancel_scope.cancel()
    if run.outputs != {"passed": value, "measured": len(value)}:
        raise AssertionError("The value came back changed.")
    return longest, seconds


def _measure(*arguments):
    return anyio.run(_longest_stall, *arguments)


def large_payload(share, folder, _):
    megabytes = round(100 * share)
    for kind in KINDS:
        longest, seconds = apart(_measure, kind, megabytes * 10**6, folder / kind)
        yield Figure(f"{megabytes} MB of {kind}: longest stall", longest * 1000, "ms")
        yield Figure(f"{megabytes} MB of {kind}: the whole run", seconds, "s")
