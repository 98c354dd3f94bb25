"""Calls of a method on two objects are different calls."""

import contextvars
import itertools
import uuid

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import (
    answered,
    assert_accepted,
    assert_diverged,
    assert_replays,
    flow_of,
)
from tests.event_loops import in_virtual_time


def account_class(paid, **options):
    class Account:
        def __init__(self, name):
            self.name, self.balance = name, 100

        @af.tool(effect="write", **options)
        async def pay(self, cents: int) -> str:
            paid.append(self.name)
            self.balance -= cents
            await anyio.sleep(0.5)
            return f"from {self.name}"

    return Account


def opaque_class(paid, **options):
    """Its objects' attributes look the same."""

    class Account:
        def __init__(self, name):
            self.whose = lambda: name

        @af.tool(effect="write", repeatable=True, **options)
        async def pay(self, cents: int) -> str:
            paid.append(self.whose())
            return f"from {self.whose()}"

    return Account


def paying_each(cls, delays):
    async def work(ctx: af.Context):
        receipts = {}

        async def one(name, account):
            await anyio.sleep(delays[name])
            receipts[name] = await account.pay(5)

        async with anyio.create_task_group() as group:
            for name in ("east", "west"):
                group.start_soon(one, name, cls(name))
        await ctx.ask("go on?")
        return dict(sorted(receipts.items()))

    return flow_of(work, cls.pay)


EACH_ITS_OWN = {"east": "from east", "west": "from west"}


@in_virtual_time
async def test_equal_writes_on_two_objects_are_no_repeat(store):
    paid = []
    flow = paying_each(account_class(paid), {"east": 0, "west": 0})
    async with af.open_runtime(store) as runtime:
        assert_accepted(await answered(runtime, await runtime.run(flow), flow), EACH_ITS_OWN)
    assert sorted(paid) == ["east", "west"]


@in_virtual_time
async def test_each_object_gets_its_own_result_when_they_change_places(store):
    paid, delays = [], {"east": 0, "west": 1}
    flow = paying_each(account_class(paid), delays)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        delays.update(east=1, west=0)
        run = await answered(runtime, run, flow)
        assert_accepted(run, EACH_ITS_OWN)
        await assert_replays(runtime, run, flow)
    assert paid == ["east", "west"]


@in_virtual_time
async def test_an_unpaid_object_that_comes_first_in_a_resume_is_paid_once(store):
    paid, delays = [], {"east": 0, "west": 60}
    flow = paying_each(account_class(paid), delays)
    async with af.open_runtime(store) as runtime:
        run = await runtime.start(flow)
        await anyio.sleep(10)
    delays.update(east=1, west=0)
    async with af.open_runtime(store) as runtime:
        run = await answered(runtime, await runtime.resume(run.id, flow), flow)
    assert_accepted(run, EACH_ITS_OWN)
    assert paid == ["east", "west"]


@pytest.mark.parametrize("lives", ["in the step", "in the program", "in each process"])
@in_virtual_time
async def test_one_object_works_unchanged_although_its_state_changes(store, lives):
    paid = []
    cls = account_class(paid)
    held = {} if lives == "in the step" else {"account": cls("east")}

    async def work(ctx: af.Context):
        account = held.get("account") or cls("east")
        receipts = [await account.pay(5), await account.pay(5)]
        await ctx.ask("go on?")
        return [*receipts, await account.pay(5)]

    flow = flow_of(work, cls.pay)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        if lives == "in each process":
            held["account"] = cls("east")
            held["account"].balance = 90
        run = await answered(runtime, run, flow)
        assert_accepted(run, ["from east"] * 3)
        report = await runtime.replay(run.id, flow)
    assert (report.differences, len(report.warnings)) == ((), lives == "in each process")
    assert len(paid) == 3


@in_virtual_time
async def test_a_resume_on_another_living_object_does_not_get_the_first_ones_result(store):
    paid = []
    cls = account_class(paid)
    accounts = [cls("east"), cls("west")]

    async def work(ctx: af.Context):
        return [await accounts[0].pay(5), await ctx.ask("go on?")]

    flow = flow_of(work, cls.pay)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        accounts.reverse()
        run = await answered(runtime, run, flow)
    assert_diverged(run)
    assert "identity=" in run.reason and paid == ["east"]


@in_virtual_time
async def test_a_resume_that_cannot_tell_objects_apart_stops_and_asks_for_identity(store):
    paid, delays = [], {"east": 0, "west": 1}
    flow = paying_each(opaque_class(paid), delays)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        delays.update(east=1, west=0)
        run = await answered(runtime, run, flow)
    assert_diverged(run)
    assert "identity=" in run.reason and paid == ["east", "west"]


@in_virtual_time
async def test_an_identity_that_takes_self_tells_objects_apart(store):
    paid, delays = [], {"east": 0, "west": 1}
    flow = paying_each(
        opaque_class(paid, identity=lambda self, cents: (self.whose(), cents)), delays
    )
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        delays.update(east=1, west=0)
        run = await answered(runtime, run, flow)
        assert_accepted(run, EACH_ITS_OWN)
        await assert_replays(runtime, run, flow)
    assert paid == ["east", "west"]


@in_virtual_time
async def test_lookalikes_that_change_places_between_passes_are_not_paid_twice(store):
    paid, names = [], ["ann", "bob"]
    account = opaque_class(paid)

    async def work(ctx: af.Context):
        for name in names:
            await account(name).pay(5)
            await ctx.ask("go on?")

    flow = flow_of(work, account.pay)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        names.reverse()
        run = await answered(runtime, run, flow)
    assert_diverged(run)
    assert "identity=" in run.reason
    assert paid == ["ann"]


@pytest.mark.parametrize("approval", [False, True])
@in_virtual_time
async def test_another_object_gets_neither_the_result_nor_the_approval_of_the_first(
    store, approval
):
    paid, names = [], ["ann"]
    account = account_class(paid, approval=approval)

    async def work(ctx: af.Context):
        return [await account(names[0]).pay(5), await ctx.ask("go on?")]

    flow = flow_of(work, account.pay)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        await (
            runtime.approve(run.id, by="kim") if approval else runtime.answer(run.id, 1, by="kim")
        )
        names[0] = "bob"
        run = await runtime.resume(run.id, flow)
        assert_diverged(run)
        assert "identity=" in run.reason and "bob" not in paid
        names[0] = "ann"
        await runtime.resume(run.id, flow)
    assert paid == ["ann"]


@pytest.mark.parametrize("where", ["step", "tool"])
@in_virtual_time
async def test_a_context_that_outlives_a_pass_keeps_none_of_its_objects(store, where):
    """asyncio's timers keep the context that they were set in, even once they are cancelled."""
    contexts, sessions = {}, itertools.count()

    class Order:
        def __init__(self):
            self.order_id, self.session_id = 7, next(sessions)

        @af.tool(effect="write")
        async def refund(self) -> int:
            contexts.setdefault("tool", contextvars.copy_context())
            raise af.ToolError("declined")

    async def work(ctx: af.Context):
        contexts.setdefault("step", contextvars.copy_context())
        order = Order()
        with pytest.raises(af.ToolError):
            await order.refund()
        await ctx.ask("go on?")
        return order.order_id

    flow = flow_of(work, Order.refund)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        contexts.update({other: None for other in contexts if other != where})
        assert_accepted(await answered(runtime, run, flow), 7)


@in_virtual_time
async def test_objects_that_are_loaded_anew_are_known_by_their_ids(store):
    rows, refunded = {7: "paid", 8: "paid"}, []

    class Order:
        def __init__(self, order_id):
            self.order_id, self.status, self.session_id = order_id, rows[order_id], uuid.uuid4()

        @af.tool(effect="write")
        async def refund(self) -> int:
            rows[self.order_id] = "refunded"
            refunded.append(self.order_id)
            return self.order_id

    async def work(ctx: af.Context):
        receipts = [await Order(order_id).refund() for order_id in rows]
        await ctx.ask("go on?")
        return receipts

    flow = flow_of(work, Order.refund)
    async with af.open_runtime(store) as runtime:
        run = await answered(runtime, await runtime.run(flow), flow)
    assert_accepted(run, [7, 8])
    assert refunded == [7, 8] and "identity=" in str(run.warnings)
