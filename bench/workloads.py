"""The four benchmark workloads, as Affidavit flows. Every step passes on the same small value."""

import anyio

import affidavit as af

VALUE = {"text": "x" * 200, "n": 1}


@af.tool(effect="write")
async def no_op(value: dict) -> None:
    pass


async def first_pure(value: dict) -> dict:
    return value


async def next_pure(**earlier) -> dict:
    (value,) = earlier.values()
    return value


async def first_write(value: dict) -> dict:
    await no_op(value)
    return value


async def next_write(**earlier) -> dict:
    (value,) = earlier.values()
    await no_op(value)
    return value


def chain(length, *, writes):
    flow = af.Flow("chain")
    first, following = (first_write, next_write) if writes else (first_pure, next_pure)
    tools = [no_op] if writes else []
    flow.step(first, id="0", tools=tools)
    for index in range(1, length):
        flow.step(following, id=str(index), needs=[str(index - 1)], tools=tools)
    return flow


async def run_checked(runtime, flow):
    run = await runtime.run(flow, {"value": VALUE})
    if run.status != "accepted" or any(output != VALUE for output in run.outputs.values()):
        raise AssertionError(run.reason)


async def in_a_row(runtime, flow, runs):
    for _ in range(runs):
        await run_checked(runtime, flow)


async def at_once(runtime, flow, runs):
    async with anyio.create_task_group() as tasks:
        for _ in range(runs):
            tasks.start_soon(run_checked, runtime, flow)


# name: (runs, steps in a run, whether each step writes, how the runs are started)
WORKLOADS = {
    "pure_chain": (1, 500, False, in_a_row),
    "effect_chain": (1, 500, True, in_a_row),
    "short_runs": (100, 1, True, in_a_row),
    "concurrent": (100, 10, True, at_once),
}
