"""Calls of a method on two objects are different calls."""

import anyio
import pytest

import affidavit as af
from calls.rigs import (
    answered,
    assert_accepted,
    assert_diverged,
    assert_replays,
    flow_of,
    in_virtual_time,
    virtual_runtime,
)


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
    async with virtual_runtime(store) as runtime:
        assert_accepted(await answered(runtime, await runtime.run(flow), flow), EACH_ITS_OWN)
    assert sorted(paid) == ["east", "west"]


@in_virtual_time
async def test_each_object_gets_its_own_result_when_they_change_places(store):
    paid, delays = [], {"east": 0, "west": 1}
    flow = paying_each(account_class(paid), delays)
    async with virtual_runtime(store) as runtime:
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
    async with virtual_runtime(store) as runtime:
        run = await runtime.start(flow)
        await anyio.sleep(10)
    delays.update(east=1, west=0)
    async with virtual_runtime(store) as runtime:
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
    async with virtual_runtime(store) as runtime:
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
    async with virtual_runtime(store) as runtime:
        run = await runtime.run(flow)
        accounts.reverse()
        run = await answered(runtime, run, flow)
    assert_diverged(run)
    assert "identity=" in run.reason and paid == ["east"]


@in_virtual_time
async def test_a_resume_that_cannot_tell_objects_apart_stops_and_asks_for_identity(store):
    paid, delays = [], {"east": 0, "west": 1}
    flow = paying_each(opaque_class(paid), delays)
    async with virtual_runtime(store) as runtime:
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
    async with virtual_runtime(store) as runtime:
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
    async with virtual_runtime(store) as runtime:
        run = await runtime.run(flow)
        names.reverse()
        run = await answered(runtime, run, flow)
    assert_diverged(run)
    assert "identity=" in run.reason
    assert paid == ["ann"]


@in_virtual_time
async def test_a_write_on_an_object_that_is_taken_for_another_warns(store):
    names = ["ann"]
    account = account_class([])

    async def work():
        await account(names[0]).pay(5)

    flow = flow_of(work, account.pay)
    async with virtual_runtime(store) as runtime:
        run = await runtime.run(flow)
        assert not (await runtime.replay(run.id, flow)).warnings
        names[0] = "bob"
        [warning] = (await runtime.replay(run.id, flow)).warnings
    assert "identity=" in warning
