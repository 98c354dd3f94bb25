"""`seconds` is active time. Times here are virtual, and so exact."""

import threading

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import flow_of
from tests.actors.planner.budgets.rigs import (
    HANG_SECONDS,
    assert_replays,
    ending,
    noting,
)
from tests.event_loops import in_virtual_time

TEN = af.Budget(seconds=10)
OUT_OF_TIME = ("failed", "budget.seconds")


def about(seconds):
    return pytest.approx(seconds, abs=0.05)


async def timed(runtime, flow):
    began = anyio.current_time()
    with anyio.fail_after(1000):
        run = await runtime.run(flow)
    return run, anyio.current_time() - began


@af.tool(effect="read")
async def hang(item=None):
    await anyio.sleep_forever()


@af.tool(effect="read", retry=af.Retry(9, backoff_seconds=25))
async def down():
    raise ConnectionError


@af.tool(effect="read")
async def drip():
    while True:
        yield await anyio.sleep(3)


async def in_its_own_code():
    await anyio.sleep_forever()


async def in_a_tool():
    await hang()


async def in_a_sleep(ctx: af.Context):
    await ctx.sleep(500)


async def in_a_map(ctx: af.Context):
    await ctx.map(hang, range(5), limit=2)


async def in_a_tools_backoff():
    await down()


async def in_a_steps_backoff():
    raise ConnectionError


async def in_a_stream():
    async for _ in drip():
        pass


async def in_a_child(ctx: af.Context):
    child = af.Flow("child", budget=af.Budget(seconds=500))
    child.step(in_a_tool, tools=[hang])
    await ctx.run(child)


@pytest.mark.parametrize(
    "stuck",
    [
        in_its_own_code,
        in_a_tool,
        in_a_sleep,
        in_a_map,
        in_a_tools_backoff,
        in_a_steps_backoff,
        in_a_stream,
        in_a_child,
    ],
)
@in_virtual_time
async def test_an_async_step_ends_within_50_ms_of_its_deadline(store, stuck):
    async with af.open_runtime(store) as runtime:
        for of_run, of_step in ((TEN, None), (af.Budget(seconds=99), TEN)):
            flow = af.Flow("slow", budget=of_run)
            retry = af.Retry(9, backoff_seconds=25)
            flow.step(stuck, tools=[hang, down, drip], budget=of_step, retry=retry)
            run, took = await timed(runtime, flow)
            assert (ending(run), took, run.spent.seconds) == (OUT_OF_TIME, about(10), about(10))
            await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_check_or_a_guard_that_hangs_is_ended_too(store):
    async def stall(*_):
        await anyio.sleep_forever()

    checked, guarded = af.Flow("checked", budget=TEN), af.Flow("guarded", budget=TEN)

    @checked.step
    async def quick():
        return 1

    @checked.check
    async def slow(quick):
        await stall()

    guarded.step(in_a_tool, tools=[hang])
    guarded.guard(stall, tools=[hang])
    async with af.open_runtime(store) as runtime:
        for flow in (checked, guarded):
            run, took = await timed(runtime, flow)
            assert (ending(run), took) == (OUT_OF_TIME, about(10))
            with anyio.fail_after(1000):
                await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_steps_in_a_row_add_up_and_steps_side_by_side_do_not(store):
    async def six():
        await anyio.sleep(6)

    async with af.open_runtime(store) as runtime:
        for needs, expected, seconds in (([], ("accepted", None), 6), (["a"], OUT_OF_TIME, 10)):
            flow = af.Flow("pair", budget=TEN)
            flow.step(six, id="a")
            flow.step(six, id="b", needs=needs)
            run = await runtime.run(flow)
            assert (ending(run), run.spent.seconds) == (expected, about(seconds))
            await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_waiting_for_a_person_and_downtime_are_free_but_used_time_is_kept(store):
    @af.tool(effect="read")
    async def think():
        await anyio.sleep(3)

    flow = af.Flow("patient", budget=TEN)

    @flow.step(tools=[think, hang], budget=TEN)
    async def work(ctx: af.Context):
        await think()
        await ctx.ask("Go on?")
        await hang()

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        await anyio.sleep(3600)
        run = await runtime.answer(run.id, "yes", by="ops")
        assert run.spent.seconds == about(3)
        await runtime.start_resume(run.id, flow)
        await anyio.sleep(2)
    await anyio.sleep(86_400)
    async with af.open_runtime(store) as runtime:
        assert (await runtime.get(run.id)).spent.seconds == about(5)
        began = anyio.current_time()
        run = await runtime.resume(run.id, flow)
        assert (ending(run), anyio.current_time() - began) == (OUT_OF_TIME, about(5))
        await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_steps_clock_stops_while_it_waits_although_the_run_goes_on(store):
    flow = af.Flow("uneven")

    @flow.step(budget=TEN)
    async def asks(ctx: af.Context):
        return await ctx.ask("Go on?")

    @flow.step
    async def long():
        await anyio.sleep(100)

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        await runtime.answer(run.id, "yes", by="ops")
        assert (await runtime.resume(run.id, flow)).status == "accepted"


@in_virtual_time
async def test_a_childs_clock_stops_while_it_waits_although_its_step_goes_on(store):
    @af.tool(effect="read")
    async def long():
        await anyio.sleep(100)

    child, flow = af.Flow("child", budget=TEN), af.Flow("parent")

    @child.step
    async def asks(ctx: af.Context):
        await ctx.sleep(1)
        return await ctx.ask("Go on?")

    @flow.step(tools=[long])
    async def both(ctx: af.Context):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(long)
            return ending(await ctx.run(child))[1]

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        await runtime.answer(run.id, "yes", by="ops")
        assert (await runtime.resume(run.id, flow)).outputs == {"both": None}


@in_virtual_time
async def test_a_child_out_of_its_own_time_fails_alone(store):
    child, flow = af.Flow("child", budget=TEN), af.Flow("parent")
    child.step(in_its_own_code)

    @flow.step
    async def work(ctx: af.Context):
        return (await ctx.run(child)).failure.code

    async with af.open_runtime(store) as runtime:
        run, took = await timed(runtime, flow)
        assert (run.outputs, took) == ({"work": "budget.seconds"}, about(10))
        await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_write_cut_by_the_deadline_is_resolved_before_the_run_is_sealed(store):
    @af.tool(effect="write")
    async def pay():
        await anyio.sleep_forever()

    flow = af.Flow("cut", budget=TEN)

    @flow.step(tools=[pay])
    async def work():
        await pay()

    async with af.open_runtime(store) as runtime:
        run, _ = await timed(runtime, flow)
        assert ending(run) == ("waiting", "budget.seconds")
        run = await runtime.resolve(run.id, happened=True, by="ops")
        assert ending(run) == OUT_OF_TIME
        await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("where", ["step", "map item", "tool"])
@in_virtual_time
async def test_a_stuck_thread_cannot_make_another_call(runtime, virtual_time, where):
    sent, refusals = [], []
    entered, unstuck, tried = (threading.Event() for _ in range(3))

    @af.tool(effect="write")
    def pay():
        sent.append(1)

    @af.tool(effect="read")
    def read():
        stuck()

    def stuck(_=None):
        entered.set()
        unstuck.wait(HANG_SECONDS)
        try:
            (read if where == "tool" else pay)()
        except af.Refusal as refusal:
            refusals.append(refusal.code)
        finally:
            tried.set()

    async def mapped(ctx: af.Context):
        await ctx.map(stuck, [1])

    async def called(ctx: af.Context):
        await ctx.call(read)

    flow = af.Flow("stuck", budget=af.Budget(seconds=0.5))
    work = {"step": stuck, "map item": mapped, "tool": called}[where]
    flow.step(work, tools=[pay, read])
    run = await runtime.start(flow)
    assert await anyio.to_thread.run_sync(entered.wait, HANG_SECONDS)
    virtual_time.jump(1)
    run = await runtime.wait(run.id)
    assert (ending(run), tried.is_set()) == (OUT_OF_TIME, False)
    unstuck.set()
    assert await anyio.to_thread.run_sync(tried.wait, HANG_SECONDS)
    assert (sent, refusals) == ([], ["token.revoked"])
    assert (await runtime.get(run.id)).spent.calls == run.spent.calls


@in_virtual_time
async def test_a_step_that_swallows_its_cancellation_sends_nothing_and_still_fails(runtime):
    write, sent = noting("write", "write")
    flow = af.Flow("stubborn", budget=af.Budget(seconds=0.05))

    @flow.step(tools=[write])
    async def work():
        try:
            await anyio.sleep_forever()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await write(1)
        return "fine"

    run = await runtime.run(flow)
    assert (ending(run), sent, dict(run.outputs)) == (OUT_OF_TIME, [], {})
    await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_step_that_waits_for_a_slot_after_its_child_keeps_its_deadline(store):
    child, hog = af.Flow("child"), af.Flow("hog")

    @child.step
    async def brief() -> None:
        await anyio.sleep(1)

    @hog.step
    async def long() -> None:
        await anyio.sleep(60)

    async def work(ctx: af.Context) -> None:
        await ctx.run(child)

    async with af.open_runtime(store, max_steps=1) as runtime:
        run = await runtime.start(flow_of(work, budget=af.Budget(seconds=5)))
        await anyio.sleep(0.5)
        await runtime.start(hog)
        run = await runtime.wait(run.id)
    assert (run.failure.code, run.spent.seconds) == ("budget.seconds", 5)
