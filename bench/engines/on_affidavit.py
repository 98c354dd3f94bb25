"""Affidavit with its default settings, on the event loop that `setting` names."""

import inspect
import time

import anyio
from database import store_in
from workloads import FIRST

import affidavit as af
from engines import start_clock, warm_up

CUSTOMER = {"name": "Ada", "tier": "gold"}
RUN_BUDGET = af.Budget(usd=100, seconds=3600, calls=100_000)
STEP_BUDGET = af.Budget(seconds=60, calls=2)
CHECKED_EVERY = 10


def within_limit(call: af.Call, calls: af.Calls) -> bool:
    return call.arguments["value"]["n"] >= 0 and len(calls) < 100_000


def check_of(step_id):
    async def has_text(**outputs) -> bool:
        return bool(outputs[step_id]["text"])

    parameter = inspect.Parameter(step_id, inspect.Parameter.KEYWORD_ONLY)
    has_text.__signature__ = inspect.Signature([parameter])
    return has_text


def chain(workload, tally):
    """Governed, each step also has an input and a budget, each write a cost and a guard, and every
    tenth step a check.
    """
    governed = workload.governed

    @af.tool(effect="write", cost=af.Cost(usd="0.001") if governed else None)
    async def no_op(value: dict) -> None:
        tally.write(value)

    async def bare(**earlier) -> dict:
        (value,) = earlier.values()
        if workload.writes:
            await no_op(value)
        return tally.step(value)

    async def with_input(customer: dict, **earlier) -> dict:
        return await bare(**earlier)

    async def first(value: dict) -> dict:
        return await bare(value=value)

    async def first_with_input(value: dict, customer: dict) -> dict:
        return await bare(value=value)

    flow = af.Flow("chain", budget=RUN_BUDGET if governed else None)
    options = {"tools": [no_op] * workload.writes, "budget": STEP_BUDGET if governed else None}
    flow.step(first_with_input if governed else first, id="s0", **options)
    for index in range(1, workload.length):
        step = with_input if governed else bare
        flow.step(step, id=f"s{index}", needs=[f"s{index - 1}"], **options)
    for index in range(0, workload.length * governed, CHECKED_EVERY):
        flow.check(check_of(f"s{index}"), name=f"has_text_{index}")
    if governed and workload.writes:
        flow.guard(within_limit, tools=[no_op])
    return flow


def agent(workload, tally):
    """It always has a dollar budget, and a guard on its write. Governed, it also has an input, a
    deadline, a guard on the model and a check on all its calls.
    """

    @af.tool(effect="model", reserve=af.Cost(usd="0.01"), cost=lambda _: af.Cost(usd="0.001"))
    async def model(transcript: list[dict]) -> dict:
        return tally.model(transcript)

    @af.tool(effect="write")
    async def act(value: dict) -> dict:
        return tally.tool(value)

    async def talk(value: dict) -> int:
        transcript = []
        for _ in range(workload.length):
            transcript.append(await model(transcript))
            transcript.append(await act({"n": transcript[-1]["n"]}))
        return len(transcript)

    async def with_input(value: dict, customer: dict) -> int:
        return await talk(value)

    def not_too_often(call: af.Call, calls: af.Calls) -> bool:
        return sum(earlier.tool == call.tool for earlier in calls) < 100_000

    def all_returned(talk: af.Calls) -> bool:
        return all(call.status == "returned" for call in talk)

    flow = af.Flow("agent", budget=RUN_BUDGET if workload.governed else af.Budget(usd=100))
    flow.step(with_input if workload.governed else talk, id="talk", tools=[model, act])
    flow.guard(within_limit, tools=[act])
    if workload.governed:
        flow.guard(not_too_often, tools=[model])
        flow.check(all_returned)
    return flow


def flow_of(workload, tally):
    flow = (agent if workload.agent else chain)(workload, tally)
    flow.program()
    return flow


async def run_accepted(runtime, flow, inputs):
    run = await runtime.run(flow, inputs)
    if run.status != "accepted":
        raise AssertionError(run.reason)


async def drive(runtime, flow, workload):
    inputs = {"value": FIRST, "customer": CUSTOMER} if workload.governed else {"value": FIRST}
    async with anyio.create_task_group() as tasks:
        for _ in range(workload.runs):
            if workload.at_once:
                tasks.start_soon(run_accepted, runtime, flow, inputs)
            else:
                await run_accepted(runtime, flow, inputs)


async def timed(workload, place, tally):
    flow, first = flow_of(workload, tally), warm_up(workload)
    async with af.open_runtime(store_in(place)) as runtime:
        await drive(runtime, flow_of(first, tally), first)
        began = start_clock(tally)
        await drive(runtime, flow, workload)
        return time.perf_counter() - began


def seconds(setting, workload, place, tally):
    return anyio.run(timed, workload, place, tally, backend=setting)
