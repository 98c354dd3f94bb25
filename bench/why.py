"""How long `why` takes in a large store, all of whose events come from real runs."""

import argparse
import random
import statistics
import sys
import tempfile
import time

import trio

import affidavit as af

LIMIT_MS = 100
AT_ONCE = 50
NOTES = 10

planning, building = af.Flow("planning"), af.Flow("building")


@planning.step
async def plan(goal: str, ctx: af.Context) -> str:
    for number in range(NOTES):
        note = await ctx.artifact(f"note {number} on {goal}")
        await ctx.evidence("review", passed=True, artifacts=[note])
    return f"a plan for {goal}"


@building.step
async def built(plan: str) -> str:
    return f"built from {plan}"


async def add_pair(runtime, goal, asked):
    """One run, and another that cites it."""
    first = await runtime.run(planning, {"goal": goal})
    second = await runtime.run(building, {"plan": await runtime.artifact(f"{first.id}~plan")})
    if (first.status, second.status) != ("accepted", "accepted"):
        sys.exit(f"The runs for {goal} were not accepted.")
    asked += [f"{first.id}~plan", f"{second.id}~built"]


async def count_events(runtime):
    return (await runtime.sql("SELECT count(*) FROM events")).rows[0][0]


async def fill(runtime, events):
    asked = []
    await add_pair(runtime, "the first goal", asked)
    pairs = -(-events // await count_events(runtime))
    for start in range(1, pairs, AT_ONCE):
        async with trio.open_nursery() as nursery:
            for number in range(start, min(start + AT_ONCE, pairs)):
                nursery.start_soon(add_pair, runtime, f"goal {number}", asked)
    return asked


async def milliseconds(runtime, artifact_id):
    started = time.perf_counter()
    lineage = await runtime.why(artifact_id)
    taken = (time.perf_counter() - started) * 1000
    if len({record.run_id for record in (*lineage.ancestors, *lineage.consumers)}) < 2:
        sys.exit(f"The lineage of {artifact_id} doesn't cross runs.")
    return taken


async def measure(options):
    with tempfile.TemporaryDirectory(dir=options.folder) as store:
        async with af.open_runtime(store) as runtime:
            asked = await fill(runtime, options.events)
        # Opened anew, so that nothing is answered from what filling left in memory.
        async with af.open_runtime(store) as runtime:
            chosen = random.Random(0).sample(asked, min(options.questions, len(asked)))
            times = [await milliseconds(runtime, artifact_id) for artifact_id in chosen]
            return await count_events(runtime), times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--folder", help="where to put the store, which sets the disk measured")
    events, times = trio.run(measure, parser.parse_args())
    print(
        f"why in {events:,} events: median {statistics.median(times):.0f} ms, first "
        f"{times[0]:.0f} ms, slowest of {len(times)} {max(times):.0f} ms (limit {LIMIT_MS} ms)"
    )
    return 0 if max(times) <= LIMIT_MS else 1


if __name__ == "__main__":
    sys.exit(main())
