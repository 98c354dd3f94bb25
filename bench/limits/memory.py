"""Memory with many runs at once, with many callers who wait, and over many runs in a row."""

import gc
import tracemalloc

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


async def _at_once(store, limit):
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
        for number in range(limit):
            tasks.start_soon(call, number)
    if most != limit:
        raise AssertionError(f"{most} runs were in flight under a limit of {limit}.")
    return megabytes("VmHWM")


def _peak(backend, *arguments):
    return anyio.run(_at_once, *arguments, backend=backend)


def in_flight(share, folder, _):
    runs = round(10_000 * share)
    for backend in ("trio", "asyncio"):
        peak = apart(_peak, backend, folder / backend, runs)
        yield Figure(f"{runs:,} runs in flight, {backend}: peak memory", peak, "MB", 500)


async def _bytes_each(callers, call):
    """What a task holds while it waits in `call`, with its inputs. All are then cancelled."""

    async def caller(number):
        await call({"number": number})

    async with anyio.create_task_group() as tasks:
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        tracemalloc.start()
        for number in range(callers):
            tasks.start_soon(caller, number)
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        tasks.cancel_scope.cancel()
    return held / callers


async def _waiting(store, callers):
    async def never_return(number: int) -> str:
        await anyio.sleep_forever()

    flow, never = one_write(never_return), anyio.Event()
    bare = await _bytes_each(callers, lambda _: never.wait())
    async with af.open_runtime(store, max_runs=1, grace_seconds=0.01) as runtime:
        await runtime.start(flow, {"number": -1})
        running = await _bytes_each(callers, lambda inputs: runtime.run(flow, inputs))
        starting = await _bytes_each(callers, lambda inputs: runtime.start(flow, inputs))
    return bare, {"run": running - bare, "start": starting - bare}


def _held(backend, *arguments):
    return anyio.run(_waiting, *arguments, backend=backend)


def waiting(share, folder, _):
    callers = round(10_000 * share)
    for backend in ("trio", "asyncio"):
        bare, added = apart(_held, backend, folder / backend, callers)
        yield Figure(f"{callers:,} tasks wait for an event, {backend}: each", bare / 1000, "kB")
        for method, size in added.items():
            what = f"{callers:,} wait for admission in `{method}`, {backend}: each adds"
            yield Figure(what, size / 1000, "kB", 2)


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
