"""A retry or a fork doesn't take a second way past a failure."""

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import (
    assert_accepted,
    assert_diverged,
    assert_replays,
    flow_of,
)
from tests.event_loops import in_virtual_time


class Shop:
    def __init__(self):
        self.up, self.done = False, []

        @af.tool(effect="read")
        async def stock() -> int:
            if not self.up:
                raise ConnectionError("down")
            return 1

        self.stock = stock

    def write(self, name):
        async def write() -> None:
            self.done.append(name)

        return af.tool(effect="write", name=name)(write)


@pytest.fixture
def shop():
    return Shop()


@pytest.mark.parametrize("pays_at_once", [False, True])
async def test_a_fork_keeps_the_failed_read_that_chose_a_write(runtime, shop, pays_at_once):
    card, bank, flow = shop.write("card"), shop.write("bank"), af.Flow("job")

    @flow.step(tools=[shop.stock, bank])
    async def route():
        try:
            return await shop.stock()
        except ConnectionError:
            return await bank() if pays_at_once else 0

    @flow.step(tools=[card, bank])
    async def paid(route):
        if route is not None:
            await (card() if route else bank())

    @flow.step
    async def receipt(paid):
        assert shop.up

    run = await runtime.run(flow, {})
    shop.up = True
    fork = await runtime.fork(run.id, flow)
    assert (run.status, fork.status, shop.done) == ("failed", "accepted", ["bank"])
    await assert_replays(runtime, fork, flow)

    anew = await runtime.fork(run.id, flow, repeat=["stock"], set_aside=["bank"])
    assert (anew.status, shop.done) == ("accepted", ["bank", "card"])


@in_virtual_time
async def test_a_fork_stops_for_a_refund_that_it_leaves_out(runtime, shop):
    charge, refund, ship = map(shop.write, ("charge", "refund", "ship"))
    flow = af.Flow("job")

    @flow.step(tools=[charge, refund, shop.stock])
    async def paid():
        await charge()
        try:
            await shop.stock()
        except ConnectionError:
            await refund()
            raise

    @flow.step(tools=[ship])
    async def shipped(paid):
        await ship()

    run = await runtime.run(flow, {})
    shop.up = True
    for _ in range(2):
        fork = await runtime.fork(run.id, flow)
        assert_diverged(fork)
        assert "refund" in fork.reason
    fork = await runtime.fork(run.id, flow, set_aside=["refund"], repeat=["charge"])
    assert (fork.status, shop.done) == ("accepted", ["charge", "refund", "charge", "ship"])


@pytest.mark.parametrize("effect", ["read", "write"])
@in_virtual_time
async def test_a_retry_keeps_the_failure_that_a_model_was_told_of(runtime, effect):
    tries, prompts = [], []

    @af.tool(effect=effect)
    async def act() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise af.ToolError("busy")
        return "done"

    @af.tool(effect="model")
    async def think(prompt: str) -> str:
        prompts.append(prompt)
        if len(prompts) == 2:
            raise ConnectionError("503")
        return f"{prompt}!"

    async def work():
        try:
            told = await act()
        except af.ToolError:
            told = "failed"
        return await think(await think(told))

    flow = flow_of(work, act, think, retry=2)
    run = await runtime.run(flow, {})
    assert_accepted(run, "failed!!")
    assert tries == [1]
    await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_retry_makes_anew_a_failure_that_came_after_the_model_was_asked(runtime):
    tries, prompts, failing = [], [], anyio.Event()

    @af.tool(effect="read")
    async def stock() -> int:
        tries.append(1)
        if len(tries) == 1:
            failing.set()
            raise ConnectionError("down")
        return 1

    @af.tool(effect="model")
    async def think(prompt: str) -> str:
        prompts.append(prompt)
        return "hello"

    async def work():
        greeted = anyio.Event()

        async def greet():
            await failing.wait()
            await think("greet")
            greeted.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(greet)
            try:
                return await stock()
            finally:
                await greeted.wait()

    flow = flow_of(work, stock, think, retry=2)
    run = await runtime.run(flow, {})
    assert_accepted(run, 1)
    assert (tries, prompts) == ([1, 1], ["greet"])
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("attempts", [1, 2])
async def test_a_read_is_made_anew_past_a_write_that_cleared_up(runtime, shop, attempts):
    release = shop.write("release")

    async def work():
        try:
            return await shop.stock()
        finally:
            shop.up = True
            await release()

    flow = flow_of(work, shop.stock, release, retry=attempts)
    run = await runtime.run(flow, {})
    assert_accepted(run if attempts > 1 else await runtime.fork(run.id, flow), 1)
    assert shop.done == ["release"]
