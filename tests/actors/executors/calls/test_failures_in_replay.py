"""A recorded failure that comes at once in a replay must not hide what other work would do."""

import asyncio
from contextlib import suppress

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import assert_replays, flow_of
from tests.event_loops import in_virtual_time, on_asyncio

either_ending = pytest.mark.parametrize("caught", [False, True], ids=["fails", "catches"])


async def in_task_group(*functions):
    async with anyio.create_task_group() as group:
        for function in functions:
            group.start_soon(function)


async def in_gather(*functions):
    await asyncio.gather(*(function() for function in functions))


def shop(*, fails_after, side_takes, refunds, caught, together=in_task_group):
    @af.tool(effect="read")
    async def stock() -> None:
        await anyio.sleep(fails_after)
        raise af.ToolError("down")

    @af.tool(effect="write")
    async def refund() -> None: ...

    async def side():
        await anyio.sleep(side_takes)
        if refunds:
            await refund()

    async def work():
        with suppress(*([Exception] if caught else [])):
            await together(stock, side)

    return flow_of(work, stock, refund, version="1")


@either_ending
@in_virtual_time
async def test_a_new_write_beside_a_failure_is_a_difference(store, caught):
    timing = {"fails_after": 3, "side_takes": 2, "caught": caught}
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(shop(refunds=False, **timing))
        report = await runtime.replay(run.id, shop(refunds=True, **timing))
    found = report.first_divergence
    assert (report.verdict, found.kind, found.tool) == ("unacceptable", "write", "refund")


@either_ending
@pytest.mark.parametrize("refunds", [False, True])
@pytest.mark.parametrize("side_takes", [2, 4, 60])
@in_virtual_time
async def test_unchanged_work_beside_a_failure_is_acceptable(store, caught, refunds, side_takes):
    flow = shop(fails_after=3, side_takes=side_takes, refunds=refunds, caught=caught)
    async with af.open_runtime(store) as runtime:
        await assert_replays(runtime, await runtime.run(flow), flow)


@either_ending
@in_virtual_time
async def test_a_write_that_cannot_be_ruled_out_in_time_is_non_certifiable(store, caught):
    timing = {"fails_after": 30, "side_takes": 20, "caught": caught}
    async with af.open_runtime(store, divergence_seconds=5) as runtime:
        run = await runtime.run(shop(refunds=False, **timing))
        report = await runtime.replay(run.id, shop(refunds=True, **timing))
    assert report.verdict == "non_certifiable"
    assert "divergence_seconds" in report.differences[0].message


@in_virtual_time
async def test_a_slow_failure_is_acceptable_once_the_other_work_has_ended(store):
    flow = shop(fails_after=30, side_takes=1, refunds=False, caught=False)
    async with af.open_runtime(store, divergence_seconds=5) as runtime:
        await assert_replays(runtime, await runtime.run(flow), flow)


@on_asyncio
@either_ending
@in_virtual_time
async def test_a_new_write_beside_a_failure_in_gather_is_a_difference(store, caught):
    timing = {"fails_after": 0.4, "side_takes": 0.02, "caught": caught, "together": in_gather}
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(shop(refunds=False, **timing))
        await assert_replays(runtime, run, shop(refunds=False, **timing))
        report = await runtime.replay(run.id, shop(refunds=True, **timing))
    assert (report.verdict, report.first_divergence.tool) == ("unacceptable", "refund")


@in_virtual_time
async def test_a_step_that_waits_inside_a_generator_has_no_other_work(store):
    @af.tool(effect="read")
    async def stock() -> None:
        await anyio.sleep(60)
        raise af.ToolError("down")

    async def levels():
        yield await stock()

    async def work():
        return [level async for level in levels()]

    flow = flow_of(work, stock)
    async with af.open_runtime(store) as runtime:
        await assert_replays(runtime, await runtime.run(flow), flow)


@pytest.mark.parametrize("beside_a_call", [False, True])
@in_virtual_time
async def test_a_step_that_its_own_evidence_stopped_gives_it_again(store, beside_a_call):
    @af.tool(effect="read")
    async def stock() -> None:
        await anyio.sleep(60)

    async def work(ctx: af.Context):
        async with anyio.create_task_group() as group:
            if beside_a_call:
                group.start_soon(stock)
            await anyio.sleep(1)
            await ctx.evidence("tests", passed=False, blocking=True)

    flow = flow_of(work, stock)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        assert run.status == "rejected"
        await assert_replays(runtime, run, flow)
