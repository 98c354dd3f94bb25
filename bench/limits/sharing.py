"""Two processes on one store, against one."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import anyio
from engines import on_affidavit, warm_up
from workloads import Tally, Workload

import affidavit as af
from limits import Figure

ROUNDS = 3
SECONDS = 4


def _work(path, workload, seconds, together):
    """The steps a second of one process, over a time in which all the others work too."""

    async def main():
        tally, first = Tally(), warm_up(workload)
        flow = on_affidavit.flow_of(workload, tally)
        async with af.open_runtime(path) as runtime:
            await on_affidavit.drive(runtime, on_affidavit.flow_of(first, tally), first)
            await anyio.to_thread.run_sync(together.wait)
            began, steps = time.perf_counter(), 0
            while time.perf_counter() < began + seconds:
                await on_affidavit.drive(runtime, flow, workload)
                steps += workload.steps
            ended = time.perf_counter()
            await anyio.to_thread.run_sync(together.wait)
        return steps / (ended - began)

    return anyio.run(main, backend="trio")


def steps_a_second(processes, path, workload, seconds):
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(processes, spawning) as pool:
        arguments = path, workload, seconds, manager.Barrier(processes, timeout=120)
        jobs = [pool.submit(_work, *arguments) for _ in range(processes)]
        return sum(job.result() for job in jobs)


def two_processes(share, folder, _):
    shapes = {
        "in a chain": Workload(1, round(500 * share), writes=True, at_once=False),
        "concurrent": Workload(round(100 * share), 10, writes=True, at_once=True),
    }
    for name, workload in shapes.items():
        rounds = [
            [steps_a_second(n, folder / f"{name} {turn} {n}", workload, SECONDS) for n in (1, 2)]
            for turn in range(ROUNDS)
        ]
        one, two = map(statistics.median, zip(*rounds, strict=True))
        what = f"{workload.steps:,} writes, {name}"
        yield Figure(f"{what}: one process", one, "steps/s")
        yield Figure(f"{what}: two processes", two, "steps/s")
        yield Figure(f"{what}: one, to two", one / two, "times", 1 / 1.3)
