"""The cost of adding up spending as the store grows, and what runs feel of it."""

import time
from concurrent.futures import ThreadPoolExecutor

import affidavit as af
from limits import Figure, accepted

CALLS = 100
flow = af.Flow("paying")


@af.tool(effect="model", reserve=af.Cost(tokens=10, usd="0.01", model="small-1"))
async def think(number: int) -> None: ...


@flow.step(tools=[think])
async def thoughts(ctx: af.Context, calls: int) -> None:
    await ctx.map(think, range(calls), limit=CALLS)


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def spending(share, folder, _):
    runs, costs = max(10, round(1_000 * share)), []
    with af.open_sync_runtime(folder / "store") as runtime, ThreadPoolExecutor(1) as thread:
        for number in range(1, runs + 1):
            last = accepted(runtime.run(flow, {"calls": CALLS}, labels={"customer": str(number)}))
            if number in (runs // 10, runs):
                runtime.runs(limit=1)  # So that no flush is timed.
                found, seconds = timed(lambda: runtime.spending(by="label:customer"))
                assert (found.total.calls, len(found.groups)) == (number * CALLS, number)
                costs.append(seconds / found.total.calls * 10**6)
        found, latest = timed(lambda: runtime.spending(since=last.started_at))
        assert found.total.calls == CALLS
        query, waits = thread.submit(runtime.spending), []
        while not (waits and query.done()):
            waits.append(timed(lambda: accepted(runtime.run(flow, {"calls": 1})))[1])
        query.result()
    yield Figure(f"spending, for each of {runs * CALLS:,} calls", costs[1], "µs")
    yield Figure("that, to a store a tenth the size", costs[1] / costs[0], "times", 1.5)
    yield Figure("spending since the last run began", latest * 1000, "ms")
    yield Figure("the slowest run of one call, meanwhile", max(waits) * 1000, "ms", 250)
