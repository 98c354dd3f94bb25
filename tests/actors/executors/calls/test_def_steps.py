"""A `def` step reaches the awaited methods of `ctx` through a loop of its own."""

import asyncio
import threading

import anyio
import pytest
import trio

import affidavit as af
from tests.actors.executors.calls.rigs import answered, assert_accepted, assert_replays, flow_of

pytestmark = pytest.mark.anyio

own_loops = pytest.mark.parametrize(
    "run_loop", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio.run", "trio.run"]
)


@own_loops
async def test_each_awaited_method_works_and_is_recorded(runtime, run_loop):
    paid = []

    @af.tool(effect="write")
    async def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    async def in_child():
        return await pay(4)

    def work(ctx: af.Context):
        async def main():
            await ctx.sleep(0.01)
            artifact = await ctx.artifact("kept")
            await ctx.evidence("looked", passed=True, artifacts=[artifact])
            return [
                await pay(1),
                await ctx.call(pay, 2),
                await ctx.map(pay, [3]),
                (await ctx.run(flow_of(in_child, pay))).outputs["work"],
                (await ctx.load(artifact)).payload,
                await ctx.ask("go on?"),
            ]

        return run_loop(main)

    flow = flow_of(work, pay)
    run = await answered(runtime, await runtime.run(flow), flow)
    assert_accepted(run, [1, 2, [3], 4, "kept", "yes"])
    await assert_replays(runtime, run, flow)
    assert paid == [1, 2, 3, 4]


@pytest.mark.parametrize("through", ["the tool", "ctx.call", "ctx.map", "ctx.sleep"])
async def test_wait_for_cancels_what_it_waits_for_on_every_pass(store, through):
    @af.tool(effect="read")
    async def stuck(item: int) -> None:
        await anyio.sleep_forever()

    def work(ctx: af.Context):
        ways = {
            "the tool": lambda: stuck(1),
            "ctx.call": lambda: ctx.call(stuck, 1),
            "ctx.map": lambda: ctx.map(stuck, [1]),
            "ctx.sleep": lambda: ctx.sleep(20),
        }
        try:
            asyncio.run(asyncio.wait_for(ways[through](), 0.2))
        except TimeoutError:
            return ["timed out", asyncio.run(ctx.ask("go on?"))]

    flow = flow_of(work, stuck)
    async with af.open_runtime(store) as runtime:
        run = await answered(runtime, await runtime.run(flow), flow)
        assert_accepted(run, ["timed out", "yes"])
        await assert_replays(runtime, run, flow)


@own_loops
async def test_cancelling_the_run_frees_a_thread_that_waits_on_ctx(runtime, run_loop):
    entered, left = threading.Event(), threading.Event()

    def work(ctx: af.Context):
        entered.set()
        try:
            run_loop(lambda: ctx.sleep(20))
        finally:
            left.set()

    run = await runtime.start(flow_of(work))
    assert await anyio.to_thread.run_sync(entered.wait, 10)
    assert (await runtime.cancel(run.id, by="ops")).status == "cancelled"
    assert await anyio.to_thread.run_sync(left.wait, 10)
