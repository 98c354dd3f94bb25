"""What a Ray cluster gains and costs: a head and two nodes of one CPU each, on this machine.

Run it with no way out: python scripts/loopback.py python bench/remote.py
"""

import statistics
import sys
import time
from argparse import ArgumentParser
from pathlib import Path

from apart import add_folder_option, scratch
from limits import Figure, accepted

import affidavit as af

ROUNDS, ITEMS, CALLS = 5, 8, 50


def crunch(seed: int) -> int:
    for number in range(8_000_000):
        seed = (seed * 31 + number) % 1_000_003
    return seed


@af.tool(effect="write", remote=True)
async def far(number: int) -> int:
    return number


@af.tool(effect="write")
async def near(number: int) -> int:
    return number


mapping, remote_tool, remote_caller, remote_steps = map(af.Flow, ("map", "tool", "caller", "steps"))


@mapping.step(remote=True)
async def crunched(ctx: af.Context) -> list[int]:
    return await ctx.map(crunch, range(ITEMS))


@remote_tool.step(tools=[far])
async def calls_far() -> list[int]:
    return [await far(number) for number in range(CALLS)]


@remote_caller.step(tools=[near], remote=True)
async def calls_near() -> list[int]:
    return [await near(number) for number in range(CALLS)]


async def idle(**_) -> int:
    return 0


for index in range(CALLS):
    remote_steps.step(idle, id=f"s{index}", needs=[f"s{index - 1}"] if index else [], remote=True)


def median_seconds(flow, runtimes):
    """For each runtime, taking turns, after a round that starts the workers."""
    seconds, outputs = [[] for _ in runtimes], []
    for _ in range(1 + ROUNDS):
        for samples, runtime in zip(seconds, runtimes, strict=True):
            began = time.perf_counter()
            outputs.append(accepted(runtime.run(flow)).outputs)
            samples.append(time.perf_counter() - began)
    if any(other != outputs[0] for other in outputs):
        raise AssertionError(f"The outputs of {flow.name} depend on where it ran.")
    return [statistics.median(samples[1:]) for samples in seconds]


def figures(runtimes):
    here, there = median_seconds(mapping, runtimes)
    yield Figure(f"a map of {ITEMS} CPU-bound items: in process", here, "s")
    yield Figure(f"a map of {ITEMS} CPU-bound items: speed on two workers", here / there, "times")
    for what, flow in (
        ("a remote write", remote_tool),
        ("a local write from a remote step", remote_caller),
        ("a remote step", remote_steps),
    ):
        here, there = median_seconds(flow, runtimes)
        yield Figure(f"{what}: in process", 1000 * here / CALLS, "ms")
        yield Figure(f"{what}: added", 1000 * (there - here) / CALLS, "ms")


def main():
    parser = ArgumentParser(description=__doc__)
    add_folder_option(parser)
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.servers import ray_cluster

    with (
        scratch(parser.parse_args().folder) as folder,
        ray_cluster(cpus_each=1) as address,
        af.open_sync_runtime(folder / "here") as here,
        af.open_sync_runtime(folder / "there", executor=af.RayExecutor(address)) as there,
    ):
        for figure in figures([here, there]):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
