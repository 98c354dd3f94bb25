"""The cost of a turn as its session grows."""

import statistics
import time

import affidavit as af
from limits import Figure, accepted

TURNS = 20
LAST = 40
flow = af.Flow("chat")


def message(session, number):
    return {"role": "user", "content": f"{session} {number} ".ljust(200, ".")}


@flow.step
async def turn(ctx: af.Context, first: int, turns: int) -> int:
    """With many `turns` it fills a session, far faster than a run for each would."""
    history = await ctx.session.items(last=LAST)
    for number in range(first, first + 2 * turns, 2):
        await ctx.session.append(*(message(ctx.session.id, number + n) for n in range(2)))
    return len(history)


def milliseconds_a_turn(runtime, session, first):
    began = time.perf_counter()
    run = accepted(runtime.run(flow, {"first": first, "turns": 1}, session=session))
    assert run.outputs["turn"] == LAST
    return (time.perf_counter() - began) * 1000


def long_session(share, folder, _):
    """Each has a store of its own, opened anew, so that the short one pays nothing for the long."""
    lengths = {"short": 100, "long": round(10_000 * share)}
    for name, length in lengths.items():
        with af.open_sync_runtime(folder / name) as runtime:
            for first in range(0, length, 100):
                accepted(runtime.run(flow, {"first": first, "turns": 50}, session=name))
    with (
        af.open_sync_runtime(folder / "short") as one,
        af.open_sync_runtime(folder / "long") as other,
    ):
        cases = list(zip((one, other), lengths, strict=True))
        rounds = [
            [milliseconds_a_turn(runtime, name, lengths[name] + 2 * n) for runtime, name in cases]
            for n in range(TURNS)
        ]
    before, after = (statistics.median(costs) for costs in zip(*rounds, strict=True))
    yield Figure(f"a turn that reads {LAST} of 100 items", before, "ms")
    yield Figure(
        f"one that reads {LAST} of {lengths['long']:,}, to that", after / before, "times", 1.5
    )
