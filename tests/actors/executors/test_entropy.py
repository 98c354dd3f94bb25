"""`ctx.now`, `uuid`, `random` and `sleep` give a step the same world on every pass."""

import threading
from datetime import UTC, timedelta

import anyio
import pytest

import affidavit as af
from affidavit.actors.executors import step_pass
from affidavit.actors.usercode.entropy import Entropy
from tests.actors.planner.budgets.rigs import assert_replays, ending, noting
from tests.event_loops import in_virtual_time


def draws(ctx):
    shuffled = list(range(20))
    ctx.random.shuffle(shuffled)
    return ctx.now(), ctx.now(), ctx.uuid(), ctx.uuid("key"), ctx.random.gauss(), tuple(shuffled)


@pytest.mark.anyio
async def test_draws_are_the_same_in_a_retry_after_a_restart_and_in_a_replay(store):
    write, sent = noting("write", "write")
    flow, passes = af.Flow("draws"), []

    @flow.step(tools=[write], retry=af.Retry(2, backoff_seconds=0))
    async def work(ctx: af.Context):
        passes.append(draws(ctx))
        await write(passes[-1])
        if len(passes) == 1:
            raise ConnectionError
        await ctx.ask("Go on?")
        return ctx.now()

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
    async with af.open_runtime(store) as runtime:
        await runtime.answer(run.id, "yes", by="ops")
        run = await runtime.resume(run.id, flow)
        await assert_replays(runtime, run, flow)
    assert (len(passes), len(set(passes)), len(sent)) == (4, 1, 1)
    assert passes[0][0].tzinfo is UTC
    assert run.started_at <= passes[0][0] < run.outputs["work"]


@pytest.mark.anyio
async def test_runs_steps_tools_and_children_all_draw_differently(runtime):
    @af.tool(effect="read")
    async def tool(ctx: af.Context):
        return ctx.uuid()

    def plain(ctx: af.Context):
        return [ctx.uuid(), ctx.uuid()]

    child, flow = af.Flow("child"), af.Flow("draws")
    child.step(plain)
    flow.step(plain)

    @flow.step(tools=[tool])
    async def work(ctx: af.Context):
        return [ctx.uuid(), await tool(), await tool(), *(await ctx.run(child)).outputs["plain"]]

    runs = [await runtime.run(flow), await runtime.run(flow)]
    drawn = [one for run in runs for output in run.outputs.values() for one in output]
    assert len(drawn) == len(set(drawn)) == 14
    assert {one.version for one in drawn} == {4}
    await assert_replays(runtime, runs[0], flow)


@pytest.mark.anyio
async def test_a_keyed_uuid_depends_on_its_key_and_not_on_when_it_is_asked_for(runtime):
    flow, keys, passes = af.Flow("keys"), ["a", "b", "a"], []

    @flow.step
    async def work(ctx: af.Context):
        passes.append({(key, ctx.uuid(key)) for key in keys})
        await ctx.ask("Go on?")

    run = await runtime.run(flow)
    keys[:] = ["b", "a"]
    await runtime.resume(run.id, flow)
    assert passes[0] == passes[1]
    assert len({one for _, one in passes[0]}) == 2


@in_virtual_time
async def test_a_tool_that_is_sent_again_draws_the_same(runtime):
    readings = []

    @af.tool(effect="read", retry=af.Retry(2, backoff_seconds=0.01))
    async def signed(ctx: af.Context):
        readings.append((ctx.uuid(), ctx.now()))
        if len(readings) == 1:
            raise ConnectionError

    flow = af.Flow("resend")

    @flow.step(tools=[signed])
    async def work():
        await signed()

    await runtime.run(flow)
    assert len(readings) == 2 and readings[0] == readings[1]


def test_there_is_no_context_outside_a_step():
    with pytest.raises(af.Refusal) as refused:
        af.current()
    assert refused.value.code == "call.outside_step"


@pytest.mark.parametrize(("downtime", "left"), [(0, 70), (50, 20), (500, 0)])
@in_virtual_time
async def test_after_a_restart_a_sleep_sleeps_only_what_is_left(store, downtime, left):
    flow = af.Flow("nap")

    @flow.step
    async def nap(ctx: af.Context):
        before = ctx.now()
        await ctx.sleep(timedelta(seconds=100))
        return (ctx.now() - before).total_seconds()

    async with af.open_runtime(store) as runtime:
        run = await runtime.start(flow)
        await anyio.sleep(10)
    async with af.open_runtime(store) as runtime:
        await runtime.start_resume(run.id, flow)
        await anyio.sleep(20)
    await anyio.sleep(downtime)
    async with af.open_runtime(store) as runtime:
        began = anyio.current_time()
        run = await runtime.resume(run.id, flow)
        assert run.outputs["nap"] == pytest.approx(30 + downtime + left, abs=0.2)
        await assert_replays(runtime, run, flow)
        assert anyio.current_time() - began == pytest.approx(left, abs=0.2)


@in_virtual_time
async def test_a_polling_loop_goes_on_where_it_was(store):
    read, sent = noting("read", "read")
    flow = af.Flow("poll")

    @flow.step(tools=[read])
    async def poll(ctx: af.Context):
        until = ctx.now() + timedelta(seconds=45)
        while ctx.now() < until:
            await read("status")
            await ctx.sleep(10)

    async with af.open_runtime(store) as runtime:
        run = await runtime.start(flow)
        await anyio.sleep(25)
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume(run.id, flow)
        assert (run.status, len(sent)) == ("accepted", 5)
        await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_sleep_delays_neither_a_pause_nor_a_cancel(store):
    flow = af.Flow("drowsy")

    @flow.step
    async def work(ctx: af.Context, ask: bool):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.sleep, 3600)
            await anyio.sleep(1)
            if ask:
                await ctx.ask("Go on?")

    async with af.open_runtime(store) as runtime:
        with anyio.fail_after(5):
            assert (await runtime.run(flow, {"ask": True})).status == "waiting"
            run = await runtime.start(flow, {"ask": False})
            await anyio.sleep(2)
            assert (await runtime.cancel(run.id)).status == "cancelled"
        await assert_replays(runtime, run, flow)


@pytest.mark.anyio
async def test_a_sleep_until_a_moment_that_has_passed_says_what_is_wrong(runtime):
    flow = af.Flow("late")

    @flow.step
    async def nap(ctx: af.Context):
        await ctx.sleep(-1)

    run = await runtime.run(flow)
    assert ending(run)[0] == "failed"
    assert "seconds=-1" in run.failure.message


@pytest.mark.anyio
async def test_threads_that_make_a_steps_first_draws_together_all_have_theirs_recorded(
    store, monkeypatch
):
    flow, together = af.Flow("draws"), threading.Barrier(2, timeout=30)

    def made_by_both(*arguments):
        together.wait()
        return Entropy(*arguments)

    @flow.step
    async def work(ctx: af.Context) -> list[str]:
        return await ctx.map(lambda _: ctx.now().isoformat(), [1, 2])

    monkeypatch.setattr(step_pass, "Entropy", made_by_both)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
    assert (run.status, run.entropy.clock) == ("accepted", 2)
