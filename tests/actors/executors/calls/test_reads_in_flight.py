"""A step that ends with reads or model calls in flight ends as its code says."""

import asyncio

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import (
    answered,
    assert_accepted,
    assert_replays,
    calls_of,
    flow_of,
)
from tests.event_loops import on_asyncio

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("effect", ["read", "model"])]


class Search:
    """`slow` never returns, and the others end once it is under way."""

    def __init__(self, effect):
        self.sent = self.cancelled = 0
        reached = anyio.Event()

        @af.tool(effect=effect, reserve=af.Cost(tokens=70))
        async def slow() -> str:
            self.sent += 1
            reached.set()
            try:
                await anyio.sleep_forever()
            finally:
                self.cancelled += 1

        @af.tool(effect="read")
        async def quick() -> str:
            await reached.wait()
            return "quick"

        @af.tool(effect="read")
        async def missing() -> str:
            await reached.wait()
            raise af.ToolError("no such page")

        self.tools = self.slow, self.quick, self.missing = slow, quick, missing


@on_asyncio
async def test_a_failure_in_gather_fails_the_step_and_charges_the_other_call(runtime, effect):
    search = Search(effect)

    async def work():
        return await asyncio.gather(search.missing(), search.slow())

    flow = flow_of(work, *search.tools)
    run = await runtime.run(flow)
    assert run.status == "failed" and "no such page" in run.failure.message
    assert (search.cancelled, run.spent.tokens, run.spent.estimated) == (1, 70, True)
    await assert_replays(runtime, run, flow)


async def catching_gather(search):
    try:
        return await asyncio.gather(search.missing(), search.slow())
    except af.ToolError:
        return "quick"


async def first_completed(search):
    return await next(iter(asyncio.as_completed([search.slow(), search.quick()])))


async def first_of_wait(search):
    tasks = [asyncio.create_task(search.slow()), asyncio.create_task(search.quick())]
    [done], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return done.result()


async def catching_task_group(search):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(search.slow())
            group.create_task(search.missing())
    except* af.ToolError:
        pass
    return "quick"


shapes = pytest.mark.parametrize(
    "shape", [catching_gather, first_completed, first_of_wait, catching_task_group]
)


@on_asyncio
@shapes
async def test_a_step_that_returns_has_its_other_call_cancelled_and_charged(runtime, effect, shape):
    search = Search(effect)

    async def work():
        return await shape(search)

    flow = flow_of(work, *search.tools)
    run = await runtime.run(flow)
    assert_accepted(run, "quick")
    assert (search.cancelled, run.spent.tokens) == (1, 70)
    assert "sent" not in [call.status for call in await calls_of(runtime, run)]
    await assert_replays(runtime, run, flow)
    assert search.sent == 1


@on_asyncio
async def test_a_step_is_retried_after_a_failure_in_gather(runtime, effect):
    search, attempts = Search(effect), []

    async def work():
        attempts.append(len(attempts))
        return await asyncio.gather(search.missing(), search.slow())

    run = await runtime.run(flow_of(work, *search.tools, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, attempts) == ("failed", [0, 1])
    assert search.cancelled == search.sent


@on_asyncio
async def test_a_call_that_starts_as_the_failure_arrives_does_not_hold_the_step(runtime, effect):
    search = Search(effect)

    async def chain():
        await search.quick()
        return await search.slow()

    async def work():
        return await asyncio.gather(search.slow(), search.missing(), chain())

    flow = flow_of(work, *search.tools)
    run = await runtime.run(flow)
    assert (run.status, search.cancelled) == ("failed", search.sent)
    await assert_replays(runtime, run, flow)


async def test_the_loser_of_a_race_is_charged_once_and_loses_again_in_a_resume(runtime, effect):
    search = Search(effect)

    async def work(ctx: af.Context):
        async with anyio.create_task_group() as group:
            group.start_soon(search.slow)
            winner = await search.quick()
            group.cancel_scope.cancel()
        return [winner, await ctx.ask("go on?")]

    flow = flow_of(work, *search.tools)
    run = await answered(runtime, await runtime.run(flow), flow)
    assert_accepted(run, ["quick", "yes"])
    assert (search.sent, run.spent.tokens) == (1, 70)
    await assert_replays(runtime, run, flow)
