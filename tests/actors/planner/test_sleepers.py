"""A run that only sleeps takes no room under `max_runs` or `max_steps`."""

from contextlib import suppress

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio
either_limit = pytest.mark.parametrize("limit", ["max_runs", "max_steps"])


class Work:
    """A tool that takes ten seconds, and the most calls of it that there have been at once."""

    def __init__(self):
        self.now = self.most = 0

        @af.tool(effect="write", name="work")
        async def work() -> None:
            self.now += 1
            self.most = max(self.most, self.now)
            await anyio.sleep(10)
            self.now -= 1

        self.tool = work


@in_virtual_time
@either_limit
@pytest.mark.parametrize(
    "shape",
    ["plain", *(pytest.param(s, marks=pytest.mark.slow) for s in ("child", "beside", "cut"))],
)
async def test_sleepers_let_others_in_and_wake_within_the_limit(reopen, flow_of, limit, shape):
    work, asleep = Work(), []

    async def nap(ctx: af.Context):
        asleep.append(anyio.current_time())
        await ctx.sleep(100)

    async def body(ctx: af.Context):
        if shape == "child":
            await ctx.run(flow_of(nap, name="nap"), {})
        elif shape == "beside":
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(nap, ctx)
                await anyio.sleep(50)
                await work.tool()
        else:
            with anyio.move_on_after(50 if shape == "cut" else None):
                await nap(ctx)
        await work.tool()

    flow = flow_of(body, work.tool)
    async with reopen(**{limit: 2}) as runtime, anyio.create_task_group() as tasks:
        runs = [await runtime.start(flow) for _ in range(3)]
        for _ in range(2):
            tasks.start_soon(runtime.run, flow)
        assert [(await runtime.wait(run.id)).status for run in runs] == ["accepted"] * 3
    assert len(asleep) == 5 and asleep[-1] - asleep[0] < 10
    assert work.most == 2


@in_virtual_time
@either_limit
@pytest.mark.parametrize("end", ["cancel", "budget", "close"])
@pytest.mark.slow
async def test_a_sleeper_that_waits_for_room_can_still_be_stopped(reopen, flow_of, limit, end):
    woke = []

    async def nap(ctx: af.Context):
        await ctx.sleep(5)
        woke.append(True)

    async def hog():
        await anyio.sleep_forever()

    async with reopen(**{limit: 1}) as runtime:
        run = await runtime.start(flow_of(nap, budget=af.Budget(seconds=20)))
        await runtime.start(flow_of(hog, name="hog"))
        await anyio.sleep(10)
        assert not woke
        if end == "cancel":
            assert (await runtime.cancel(run.id)).status == "cancelled"
        elif end == "budget":
            assert (await runtime.wait(run.id)).failure.code == "budget.seconds"
    if end == "close":
        async with reopen() as runtime:
            assert (await runtime.get(run.id)).status == "interrupted"


@in_virtual_time
@pytest.mark.parametrize("by", ["answer", "signal", "timeout"])
async def test_a_sleeping_run_whose_other_step_is_woken_waits_for_room(reopen, flow_of, by):
    work, flow = Work(), af.Flow("both")

    @flow.step
    async def nap(ctx: af.Context) -> None:
        await ctx.sleep(100)

    @flow.step(tools=[work.tool])
    async def listen(ctx: af.Context) -> None:
        with suppress(TimeoutError):
            await (ctx.ask("Well?") if by == "answer" else ctx.receive("go", timeout=5))
        await work.tool()
        ended.append(anyio.current_time())

    async def hog():
        await work.tool()

    async with reopen(max_runs=1) as runtime:
        ended, began = [], anyio.current_time()
        run = await runtime.start(flow)
        other = await runtime.start(flow_of(hog, work.tool, name="hog"))
        await anyio.sleep(1)
        if by == "answer":
            await runtime.answer(run.id, "yes", by="ann")
        elif by == "signal":
            await runtime.signal(run.id, "go")
        assert [(await runtime.wait(r.id)).status for r in (run, other)] == ["accepted"] * 2
    assert work.most == 1
    assert ended[0] - began < 30
