"""`start`, `wait` and `follow`."""

import anyio
import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import HANG_SECONDS, noting
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def gated(gate):
    write, _ = noting("write", "write")
    flow = af.Flow("gated")

    @flow.step(tools=[write])
    async def work():
        await write(1)
        await gate.wait()
        return "done"

    return flow


async def test_start_returns_a_running_run_and_every_waiter_gets_its_end(runtime):
    gate, ends = anyio.Event(), []
    run = await runtime.start(gated(gate))
    assert run.status == (await runtime.get(run.id)).status == "running"

    async def wait():
        ends.append((await runtime.wait(run.id)).outputs)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        tasks.start_soon(wait)
        gate.set()
    await wait()
    assert ends == [{"work": "done"}] * 3


@in_virtual_time
async def test_cancelling_the_hosts_await_does_not_stop_the_run(runtime):
    gate = anyio.Event()
    run = await runtime.start(gated(gate), run_id="mine")
    with anyio.move_on_after(0.02):
        await runtime.run(gated(gate), run_id="mine")
    gate.set()
    assert (await runtime.wait(run.id)).status == "accepted"


async def test_follow_gives_each_event_once_as_it_happens(runtime):
    gate, live = anyio.Event(), []
    run = await runtime.start(gated(gate))
    with anyio.fail_after(HANG_SECONDS):
        async for event in runtime.follow(run.id):
            live.append(event)
            if [seen.tool for seen in live].count("write") == 2:
                gate.set()
    assert [event.seq for event in live] == list(range(1, len(live) + 1))
    assert {event.step for event in live if event.tool} == {"work"}
    assert (await runtime.get(run.id)).status == "accepted"
    assert [event async for event in runtime.follow(run.id)] == live
    assert [event async for event in runtime.follow(run.id, after=3)] == live[3:]


async def test_follow_and_wait_end_when_a_run_pauses(runtime):
    flow = af.Flow("asks")

    @flow.step
    async def work(ctx: af.Context):
        await ctx.ask("Go on?")

    run = await runtime.start(flow)
    with anyio.fail_after(HANG_SECONDS):
        before = [event async for event in runtime.follow(run.id)]
        assert (await runtime.wait(run.id)).status == "waiting"
        await runtime.answer(run.id, "yes", by="ops")
        await runtime.start_resume(run.id, flow)
        after = [event async for event in runtime.follow(run.id, after=before[-1].seq)]
    assert before + after == [event async for event in runtime.follow(run.id)]
    assert (await runtime.get(run.id)).status == "accepted"


async def test_a_reader_that_stalls_holds_up_nothing(runtime):
    gate = anyio.Event()
    run = await runtime.start(gated(gate))
    events = runtime.follow(run.id)
    await anext(events)
    gate.set()
    with anyio.fail_after(HANG_SECONDS):
        assert (await runtime.wait(run.id)).status == "accepted"
    await events.aclose()


async def test_another_tenants_run_cannot_be_followed_or_waited_for(runtime):
    run = await runtime.start(gated(anyio.Event()))
    for run_id, tenant in ((run.id, "other"), ("nothing", None)):
        with pytest.raises(af.Refusal) as waited:
            await runtime.wait(run_id, tenant=tenant)
        with pytest.raises(af.Refusal) as followed:
            await anext(runtime.follow(run_id, tenant=tenant))
        assert waited.value.code == followed.value.code == "run.unknown"


async def test_closing_the_runtime_releases_those_who_wait_and_follow(store):
    ends, following = [], anyio.Event()

    async def wait():
        ends.append((await runtime.wait(run.id)).status)

    async def follow():
        try:
            async for _ in runtime.follow(run.id):
                following.set()
        except af.Refusal as refusal:
            assert refusal.code == "runtime.closed"
        ends.append("released")

    async def or_closed():
        try:
            await wait()
        except af.Refusal as refusal:
            ends.append(refusal.code)

    with anyio.fail_after(HANG_SECONDS):
        async with anyio.create_task_group() as tasks, af.open_runtime(store) as runtime:
            run = await runtime.start(gated(anyio.Event()))
            tasks.start_soon(or_closed)
            tasks.start_soon(follow)
            await following.wait()
    assert set(ends) in ({"released", "interrupted"}, {"released", "runtime.closed"})
