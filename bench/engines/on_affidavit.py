"""Affidavit with its default settings, on the event loop that `setting` names."""

import time

import anyio
from workloads import VALUE

import affidavit as af
from engines import WARM_UP


def chain(workload, tally):
    @af.tool(effect="write")
    async def no_op(value: dict) -> None:
        tally.write(value)

    async def pure(**earlier) -> dict:
        return tally.step(*earlier.values())

    async def write(**earlier) -> dict:
        await no_op(*earlier.values())
        return tally.step(*earlier.values())

    async def first(value: dict) -> dict:
        return await step(value=value)

    flow = af.Flow("chain")
    step, tools = (write, [no_op]) if workload.writes else (pure, [])
    flow.step(first, id="0", tools=tools)
    for index in range(1, workload.length):
        flow.step(step, id=str(index), needs=[str(index - 1)], tools=tools)
    flow.program()
    return flow


async def run_accepted(runtime, flow):
    run = await runtime.run(flow, {"value": VALUE})
    if run.status != "accepted":
        raise AssertionError(run.reason)


async def drive(runtime, flow, workload):
    async with anyio.create_task_group() as tasks:
        for _ in range(workload.runs):
            if workload.at_once:
                tasks.start_soon(run_accepted, runtime, flow)
            else:
                await run_accepted(runtime, flow)


async def timed(workload, folder, tally):
    flow = chain(workload, tally)
    async with af.open_runtime(folder / "store") as runtime:
        await drive(runtime, chain(WARM_UP, tally), WARM_UP)
        tally.clear()
        began = time.perf_counter()
        await drive(runtime, flow, workload)
        return time.perf_counter() - began


def seconds(setting, workload, folder, tally):
    return anyio.run(timed, workload, folder, tally, backend=setting)
