"""Work that is cancelled and asked for again is the same work, at any depth."""

import asyncio
import threading

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import (
    Bank,
    answered,
    assert_accepted,
    assert_replays,
    flow_of,
)
from tests.event_loops import in_virtual_time, on_asyncio


async def found():
    return af.Happened(None)


def as_call(ctx, item, tools):
    return lambda: item(5)


def as_map(ctx, item, tools):
    return lambda: ctx.map(item, [5])


def as_nested_map(ctx, item, tools):
    async def row(items):
        return await ctx.map(item, items)

    return lambda: ctx.map(row, [[5]])


def as_child(ctx, item, tools):
    async def paid():
        return await item(5)

    return lambda: ctx.run(flow_of(paid, *tools))


def as_map_of_children(ctx, item, tools):
    async def one(_):
        return (await as_child(ctx, item, tools)()).status

    return lambda: ctx.map(one, ["only"])


nestings = [as_map, as_nested_map, as_child, as_map_of_children]


@pytest.mark.parametrize("nesting", nestings)
@in_virtual_time
async def test_a_finished_write_in_work_that_timed_out_is_not_sent_again(store, nesting):
    paid = []

    @af.tool(effect="write")
    async def pay(cents: int) -> None:
        paid.append(cents)

    @af.tool(effect="read")
    async def confirm() -> None:
        await anyio.sleep(3)

    async def item(cents):
        await pay(cents)
        await confirm()

    async def work(ctx: af.Context):
        ask = nesting(ctx, item, [pay, confirm])
        with anyio.move_on_after(1) as scope:
            await ask()
        await ask()
        return [scope.cancelled_caught, await ctx.ask("go on?")]

    flow = flow_of(work, pay, confirm)
    async with af.open_runtime(store) as runtime:
        run = await answered(runtime, await runtime.run(flow), flow)
        assert_accepted(run, [True, "yes"])
        await assert_replays(runtime, run, flow)
    assert paid == [5]


@pytest.mark.parametrize("nesting", [as_call, *nestings])
@in_virtual_time
async def test_a_write_in_flight_in_work_that_timed_out_is_not_sent_again(store, nesting):
    paid = []

    @af.tool(effect="write", reconcile=found)
    async def pay(cents: int) -> None:
        paid.append(cents)
        await anyio.sleep(3)

    async def item(cents):
        await pay(cents)

    async def work(ctx: af.Context):
        ask = nesting(ctx, item, [pay])
        with anyio.move_on_after(1) as scope:
            await ask()
        if scope.cancelled_caught:
            await ask()
        return "done"

    flow = flow_of(work, pay)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        assert_accepted(run, "done")
        await assert_replays(runtime, run, flow)
    assert paid == [5]


@pytest.mark.anyio
@on_asyncio
@pytest.mark.parametrize("nesting", [as_call, *nestings])
async def test_a_write_in_a_cancelled_asyncio_task_is_not_sent_again(runtime, nesting):
    bank = Bank()
    pay = bank.tool(reconcile=lambda: af.Happened("found"))

    async def item(cents):
        await pay(cents)

    async def work(ctx: af.Context):
        ask = nesting(ctx, item, [pay])
        first = asyncio.ensure_future(ask())
        await bank.reached.wait()
        first.cancel()
        await asyncio.wait([first])
        bank.release.set()
        if first.cancelled():
            await ask()
        return "done"

    assert_accepted(await runtime.run(flow_of(work, pay)), "done")
    assert bank.paid == [5]


@pytest.mark.anyio
async def test_def_items_of_a_cancelled_map_do_not_write_again(runtime):
    paid, has_paid, release = [], threading.Event(), threading.Event()

    @af.tool(effect="write")
    def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    def item(cents):
        receipt = pay(cents)
        has_paid.set()
        release.wait(20)
        return receipt

    async def work(ctx: af.Context):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: ctx.map(item, [5, 6], limit=1))
            await anyio.to_thread.run_sync(has_paid.wait, 20)
            group.cancel_scope.cancel()
            release.set()
        return await ctx.map(item, [5, 6], limit=1)

    assert_accepted(await runtime.run(flow_of(work, pay)), [5, 6])
    assert paid == [5, 6]


@pytest.mark.anyio
async def test_a_map_that_finished_and_is_asked_for_again_is_new_work(runtime):
    bank = Bank()
    bank.release.set()
    pay = bank.tool()

    async def work(ctx: af.Context):
        return [await ctx.map(pay, [5]), await ctx.map(pay, [5])]

    assert_accepted(await runtime.run(flow_of(work, pay)), [["receipt 1"], ["receipt 2"]])


@pytest.mark.parametrize("recorded", [True, False], ids=["after a read", "after a plain sleep"])
@pytest.mark.parametrize("nesting", [as_call, *nestings])
@in_virtual_time
async def test_a_write_that_is_cancelled_and_asked_for_in_any_case_is_not_sent_again(
    store, nesting, recorded
):
    paid = []

    @af.tool(effect="write", reconcile=found)
    async def pay(cents: int) -> None:
        paid.append(cents)
        await anyio.sleep(3 if cents == 5 else 0)

    @af.tool(effect="read")
    async def quick() -> None:
        await anyio.sleep(1)

    async def item(cents):
        if nesting is not as_call:
            await pay(1)
        await pay(cents)

    async def work(ctx: af.Context):
        ask = nesting(ctx, item, [pay])
        async with anyio.create_task_group() as group:
            group.start_soon(ask)
            await (quick() if recorded else anyio.sleep(1))
            group.cancel_scope.cancel()
        await ask()
        return "done"

    flow = flow_of(work, pay, quick)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        if nesting is as_call:
            # It was given the first one's result, so it may as well have meant a second.
            assert [request.kind for request in run.waiting_on] == ["repeat"]
            await runtime.deny(run.id, by="ops")
            run = await runtime.resume(run.id, flow)
        assert_accepted(run, "done")
        await assert_replays(runtime, run, flow)
    assert paid == ([5] if nesting is as_call else [1, 5])


async def test_a_cancelled_branch_starts_no_child_after_its_write_is_settled(runtime):
    under_way, shipped = anyio.Event(), []

    @af.tool(effect="write")
    async def pay() -> str:
        under_way.set()
        await anyio.sleep_forever()

    @af.tool(effect="write")
    async def ship() -> None:
        shipped.append(1)

    @af.tool(effect="read")
    async def check() -> None:
        await under_way.wait()
        raise af.ToolError("out of stock")

    shipping = af.Flow("shipping")

    @shipping.step(tools=[ship])
    async def shipment():
        await ship()

    async def pay_and_ship():
        await pay()
        await af.current().run(shipping)

    flow = af.Flow("order")

    @flow.step(tools=[pay, ship, check])
    async def order():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pay_and_ship)
            tasks.start_soon(check)

    run = await runtime.run(flow)
    await runtime.resolve(run.id, happened=True, result="paid", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, shipped) == ("failed", [])
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
