"""`ctx.map`: each item has a path of its own, named for the item and not for its position."""

import threading
from functools import partial

import anyio
import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import HANG_SECONDS, assert_replays, ending, noting
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def mapping(fn, items, *, tools=(), limit=None, then_ask=False, retry=None):
    flow = af.Flow("mapping")

    @flow.step(tools=tools, retry=retry)
    async def work(ctx: af.Context):
        results = await ctx.map(fn, items, limit=limit)
        if then_ask:
            await ctx.ask("Go on?")
        return results

    return flow


async def answered(runtime, run, flow):
    await runtime.answer(run.id, "yes", by="ops")
    return await runtime.resume(run.id, flow)


async def test_results_come_in_the_order_of_the_items_not_of_finishing(runtime):
    done = [anyio.Event() for _ in range(4)]

    async def last_first(n):
        if n < 3:
            await done[n + 1].wait()
        done[n].set()
        return n * 10

    assert (await runtime.run(mapping(last_first, range(4)))).outputs["work"] == [0, 10, 20, 30]
    assert (await runtime.run(mapping(last_first, []))).outputs["work"] == []


async def test_exactly_limit_items_run_at_once(runtime):
    running, peaks, full = set(), [], anyio.Event()

    async def item(n):
        running.add(n)
        peaks.append(len(running))
        if len(running) == 3:
            full.set()
        await full.wait()
        running.remove(n)

    run = await runtime.run(mapping(item, range(20), limit=3))
    assert (run.status, max(peaks), len(peaks)) == ("accepted", 3, 20)
    run = await runtime.run(mapping(item, range(20), limit=0))
    assert ending(run) == ("failed", "option.invalid")


async def test_when_an_item_fails_no_more_start_and_the_rest_finish(runtime):
    write, sent = noting("write", "write")
    third_began, failed = anyio.Event(), anyio.Event()

    async def item(n):
        if n == 2:
            third_began.set()
        if n == 1:
            await third_began.wait()
            failed.set()
            raise ValueError("bad item")
        await failed.wait()
        return [await write(n), await write(n + 100)]

    flow = mapping(item, range(10), tools=[write], limit=3)
    run = await runtime.run(flow)
    assert (ending(run), sorted(sent)) == (("failed", "step.failed"), [0, 2, 100, 102])
    assert "bad item" in run.failure.message
    await assert_replays(runtime, run, flow)


async def test_a_retry_makes_only_the_calls_that_failed_or_never_started(runtime):
    tries = []

    @af.tool(effect="write")
    async def write(n):
        tries.append(n)
        if n == 2 and tries.count(2) == 1:
            raise af.ToolError("busy")
        return n

    flow = mapping(write, range(6), tools=[write], limit=2, retry=af.Retry(2, backoff_seconds=0))
    run = await runtime.run(flow)
    assert (run.outputs["work"], sorted(tries)) == (list(range(6)), [0, 1, 2, 2, 3, 4, 5])
    await assert_replays(runtime, run, flow)


async def test_a_caught_failure_starts_no_more_items_after_a_resume(runtime):
    sent = []

    @af.tool(effect="write")
    async def write(n):
        sent.append(n)
        if n == 1:
            raise af.ToolError("no")

    flow = af.Flow("caught")

    @flow.step(tools=[write])
    async def work(ctx: af.Context):
        try:
            await ctx.map(write, range(9), limit=2)
        except af.ToolError:
            return await ctx.ask("Go on?")

    run = await runtime.run(flow)
    before = list(sent)
    run = await answered(runtime, run, flow)
    assert (run.status, sent) == ("accepted", before)
    await assert_replays(runtime, run, flow)


async def test_plain_functions_run_in_threads_and_can_call_tools(runtime):
    together = threading.Barrier(3)

    @af.tool(effect="read")
    def double(n):
        return n * 2

    def item(n):
        together.wait(HANG_SECONDS)
        return double(n)

    flow = mapping(item, range(3), tools=[double])
    run = await runtime.run(flow)
    assert run.outputs["work"] == [0, 2, 4]
    await assert_replays(runtime, run, flow)


async def test_any_callable_can_be_mapped_and_can_ask_for_a_context(runtime):
    read, _ = noting("read", "read")

    async def with_context(ctx: af.Context, n, plus=0):
        return await ctx.call(read, n + plus)

    class Worker:
        async def method(self, n, ctx: af.Context):
            return await ctx.call(read, n)

    for fn in (lambda n: read(n), with_context, Worker().method, partial(with_context, plus=0)):
        run = await runtime.run(mapping(fn, [1, 2], tools=[read]))
        assert (run.failure, run.outputs) == (None, {"work": [1, 2]}), fn


async def test_equal_items_each_make_their_own_write_once(runtime):
    keys = []

    @af.tool(effect="write")
    async def write(ctx: af.Context, item):
        keys.append(ctx.idempotency_key)
        return ctx.idempotency_key

    flow = mapping(write, ["same"] * 3, tools=[write], then_ask=True)
    run = await answered(runtime, await runtime.run(flow), flow)
    assert len(keys) == len(set(keys)) == 3
    assert sorted(run.outputs["work"]) == sorted(keys)
    await assert_replays(runtime, run, flow)


async def test_reordered_and_added_items_on_resume_repeat_no_write(runtime):
    write, sent = noting("write", "write")
    items = ["a", "b", "c"]
    flow = mapping(write, items, tools=[write], limit=1, then_ask=True)
    run = await runtime.run(flow)
    items[:] = ["new", "c", "a", "b"]
    run = await answered(runtime, run, flow)
    assert (run.outputs["work"], sent) == (items, ["a", "b", "c", "new"])
    await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_changed_or_dropped_item_on_resume_diverges_and_sends_nothing(runtime):
    for later in (["a", "B"], ["a"]):
        write, sent = noting("write", "write")
        items = ["a", "b"]
        flow = mapping(write, items, tools=[write], limit=1, then_ask=True)
        run = await runtime.run(flow)
        items[:] = later
        run = await answered(runtime, run, flow)
        assert (ending(run), sent) == (("interrupted", "resume.diverged"), ["a", "b"])
        items[:] = ["a", "b"]
        assert (await runtime.resume(run.id, flow)).status == "accepted"


@in_virtual_time
async def test_reordered_items_that_cannot_be_recorded_repeat_no_write(runtime):
    write, sent = noting("write", "write")

    class Client:
        def __init__(self, name):
            self.name = name

    async def item(client):
        return await write(client.name)

    items = [Client("a"), Client("b")]
    flow = mapping(item, items, tools=[write], limit=1, then_ask=True)
    run = await runtime.run(flow)
    items.reverse()
    run = await answered(runtime, run, flow)
    assert (ending(run), sent) == (("interrupted", "resume.diverged"), ["a", "b"])


async def test_each_item_needs_its_own_approval_and_any_can_be_approved_first(runtime):
    pay, sent = noting("pay", "write", approval=True)
    flow = mapping(pay, ["a", "b", "c"], tools=[pay])
    run = await runtime.run(flow)
    assert sorted(request.arguments["item"] for request in run.waiting_on) == ["a", "b", "c"]
    for count, item in enumerate("cab", 1):
        (request,) = [r for r in run.waiting_on if r.arguments["item"] == item]
        await runtime.approve(run.id, by="ops", request=request.id)
        run = await runtime.resume(run.id, flow)
        assert sent == list("cab")[:count]
    assert run.outputs["work"] == ["a", "b", "c"]
    await assert_replays(runtime, run, flow)


async def test_approvals_beyond_the_limit_come_in_later_rounds(runtime):
    pay, sent = noting("pay", "write", approval=True)
    flow = mapping(pay, range(5), tools=[pay], limit=2)
    run = await runtime.run(flow)
    for _ in range(5):
        for request in run.waiting_on:
            await runtime.approve(run.id, by="ops", request=request.id)
        run = await runtime.resume(run.id, flow)
    assert (run.status, sorted(sent)) == ("accepted", list(range(5)))
    await assert_replays(runtime, run, flow)


async def test_a_denied_item_rejects_the_run_unless_it_is_caught(runtime):
    pay, sent = noting("pay", "write", approval=lambda item: item == "big")
    flow = mapping(pay, ["small", "big", "late"], tools=[pay], limit=1)
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, sent) == ("rejected", ["small"])
    await assert_replays(runtime, run, flow)


async def test_an_items_entropy_is_its_own_whatever_the_order(runtime):
    seen = []

    async def item(name):
        ctx = af.current()
        seen.append((name, ctx.uuid(), ctx.random.random(), ctx.now()))

    items = ["a", "b", "b"]
    flow = mapping(item, items, then_ask=True)
    run = await runtime.run(flow)
    items.reverse()
    await answered(runtime, run, flow)
    assert sorted(seen[:3]) == sorted(seen[3:])
    assert len({draw[1] for draw in seen}) == len({draw[2] for draw in seen}) == 3


async def test_maps_nest(runtime):
    write, sent = noting("write", "write")

    async def row(ctx: af.Context, _):
        return await ctx.map(write, "xy", limit=1)

    flow = mapping(row, range(3), tools=[write], then_ask=True)
    run = await answered(runtime, await runtime.run(flow), flow)
    assert (run.outputs["work"], len(sent)) == ([["x", "y"]] * 3, 6)
    await assert_replays(runtime, run, flow)


async def test_a_map_inside_a_write_finishes_although_the_run_is_stopping(runtime):
    began, failed, done = anyio.Event(), anyio.Event(), []

    async def part(number):
        began.set()
        await failed.wait()
        await anyio.wait_all_tasks_blocked()
        return number

    @af.tool(effect="write")
    async def ship(ctx: af.Context) -> None:
        done.extend(await ctx.map(part, [1, 2]))

    flow = af.Flow("shipping")

    @flow.step(tools=[ship])
    async def shipping() -> None:
        await ship()

    @flow.step
    async def failing() -> None:
        await began.wait()
        raise ValueError("no")

    run = await runtime.start(flow)
    async for event in runtime.follow(run.id):
        if event.kind == "flow.stopped":
            failed.set()
    assert ((await runtime.get(run.id)).status, done) == ("failed", [1, 2])
