"""Memory with many runs at once, and over many runs in a row."""

import anyio
from apart import apart

import affidavit as af
from limits import Figure, accepted, megabytes


def one_write(body):
    tool = af.tool(effect="write", name="write")(body)

    async def step(number: int) -> str:
        return await tool(number)

    flow = af.Flow("one_write")
    flow.step(step, tools=[tool])
    return flow


async def _at_once(store, limit, callers):
    """The first second starts only once the limit is reached, so all are in flight together."""
    waiting, most, full = 0, 0, anyio.Event()

    async def wait_a_second(number: int) -> str:
        nonlocal waiting, most
        waiting += 1
        most = max(most, waiting)
        if waiting == limit:
            full.set()
        await full.wait()
        await anyio.sleep(1)
        waiting -= 1
        return f"{number:0200}"

    async def call(number):
        accepted(await runtime.run(flow, {"number": number}))

    flow = one_write(wait_a_second)
    async with (
        af.open_runtime(store, max_runs=limit) as runtime,
        anyio.create_task_group() as tasks,
    ):
        for number in range(callers):
            tasks.start_soon(call, number)
    if most != limit:
        raise AssertionError(f"{most} runs were in flight under a limit of {limit}.")
    return megabytes("VmHWM")


def _peak(backend, *arguments):
    return anyio.run(_at_once, *arguments, backend=backend)


def in_flight(share, folder, _):
    runs = round(10_000 * share)
    for backend in ("trio", "asyncio"):
        peak = apart(_peak, backend, folder / backend, runs, runs)
        yield Figure(f"{runs:,} runs in flight, {backend}: peak memory", peak, "MB", 500)
    beyond = apart(_peak, "asyncio", folder / "beyond", runs, 3 * runs)
    what = f"{2 * runs:,} more callers wait, asyncio: peak memory"
    yield Figure(what, beyond, "MB")


async def _in_a_row(store, runs):
    async def write(number: int) -> str:
        return f"{number:0200}"

    flow, peaks = one_write(write), []
    async with af.open_runtime(store) as runtime:
        for number in range(1, runs + 1):
            accepted(await runtime.run(flow, {"number": number}))
            if number % (runs // 4) == 0:
                peaks.append((number, megabytes("VmHWM")))
    return peaks


def _peaks(store, runs):
    return anyio.run(_in_a_row, store, runs, backend="trio")


def in_a_row(share, folder, _):
    for number, peak in apart(_peaks, folder / "store", round(100_000 * share)):
        yield Figure(f"after {number:,} runs in a row: peak memory", peak, "MB")
