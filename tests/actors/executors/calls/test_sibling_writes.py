"""Which changes in the order of writes a replay can be sure of."""

import asyncio

import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import answered, flow_of
from tests.event_loops import in_virtual_time, on_asyncio


@af.tool(effect="write")
async def pay(who: str) -> None:
    await asyncio.sleep(0.01)


async def under_a_semaphore(order):
    semaphore = asyncio.Semaphore(2)

    async def one(who):
        async with semaphore:
            await pay(who)

    await asyncio.gather(*map(one, order))


async def awaited(order):
    for who in order:
        await pay(who)


async def each_in_a_task(order):
    for who in order:
        await asyncio.create_task(pay(who))


async def in_two_batches(order):
    await asyncio.gather(*map(pay, order[:2]))
    await asyncio.gather(*map(pay, order[2:]))


async def before_the_tasks(order):
    await pay(order[0])
    await asyncio.gather(*map(pay, order[1:]))


@on_asyncio
@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        (under_a_semaphore, "non_certifiable"),
        (awaited, "unacceptable"),
        (each_in_a_task, "unacceptable"),
        (in_two_batches, "unacceptable"),
        (before_the_tasks, "unacceptable"),
    ],
)
@in_virtual_time
async def test_writes_that_change_places(anyio_backend, store, body, verdict):
    order = list("abcd")

    async def work():
        await body(order)

    flow = flow_of(work, pay)
    async with af.open_runtime(store, divergence_seconds=0.1) as runtime:
        run = await runtime.run(flow, {})
        order.reverse()
        report = await runtime.replay(run.id, flow)
    assert report.verdict == verdict, report
    assert verdict == "unacceptable" or "ctx.map(limit=)" in report.differences[0].message


@on_asyncio
@in_virtual_time
async def test_a_resume_in_another_order_leaves_siblings_in_doubt(anyio_backend, store):
    order = list("abcdef")

    async def work(ctx: af.Context):
        await under_a_semaphore(order)
        await ctx.ask("Close the batch?")

    flow = flow_of(work, pay)
    async with af.open_runtime(store, divergence_seconds=0.1) as runtime:
        run = await runtime.run(flow, {})
        order.reverse()
        run = await answered(runtime, run, flow)
        order.reverse()
        report = await runtime.replay(run.id, flow)
    assert (run.status, report.verdict) == ("accepted", "non_certifiable"), report
