"""The cost of an undo as the number of writes to undo grows."""

import time

import trio

import affidavit as af
from limits import Figure


async def microseconds_an_undo(writes, store):
    held, failed_at = set(), []

    @af.tool(effect="write")
    async def release(seat: int) -> None:
        held.remove(seat)

    @af.tool(effect="write", undo=release)
    async def book(seat: int) -> None:
        held.add(seat)

    flow = af.Flow("seats")

    @flow.step(tools=[book])
    async def seats() -> None:
        for seat in range(writes):
            await book(seat)
        failed_at.append(time.perf_counter())
        raise ValueError("no payment")

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        seconds = time.perf_counter() - failed_at[0]
    if run.status != "failed" or held:
        raise AssertionError(run.reason)
    return seconds / writes * 10**6


def many_writes(share, folder, _):
    few, many = round(1_000 * share), round(10_000 * share)
    before, after = (trio.run(microseconds_an_undo, n, f"{folder}/{n}") for n in (few, many))
    yield Figure(f"an undo among {few:,}", before, "µs")
    yield Figure(f"an undo among {many:,}, to that", after / before, "times", 1.5)
