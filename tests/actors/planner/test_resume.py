import itertools

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


async def test_finished_steps_are_skipped_and_recorded_calls_answered(
    runtime, bank, carry_on, replays
):
    pay, entered, flow = bank.tool(approval=lambda cents: cents > 2), [], af.Flow("job")

    @flow.step(tools=[pay])
    async def first():
        entered.append("first")
        return await pay(1)

    @flow.step(tools=[pay])
    async def second(first):
        entered.append("second")
        return [first, await pay(2), await pay(2), await pay(3)]

    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (entered, bank.sent) == (["first", "second", "second"], [1, 2, 2, 3])
    assert run.outputs["second"] == ["paid 1", "paid 2", "paid 2", "paid 3"]
    await replays(runtime, run, flow)


async def test_a_call_is_its_bound_arguments_however_they_are_spelled(runtime, flow_of, carry_on):
    sent, passes = [], itertools.count()

    @af.tool(effect="write")
    async def tag(labels: dict, notify: bool = False):
        sent.append(labels)

    async def work(ctx: af.Context):
        if next(passes):
            await tag(notify=False, labels={"b": 2, "a": 1})
        else:
            await tag({"a": 1, "b": 2})
        await ctx.ask("Done?")

    flow = flow_of(work, tag)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, len(sent)) == ("accepted", 1)


async def test_keys_differ_by_occurrence_path_and_run(runtime, bank, flow_of):
    pay = bank.tool()

    async def work(ctx: af.Context):
        return [await pay(5), await pay(5), await ctx.map(pay, [5, 5])]

    for tenant in ("north", "north", "south"):
        await runtime.run(flow_of(work, pay), tenant=tenant)
    assert len(set(bank.keys)) == len(bank.keys) == 12


@in_virtual_time
async def test_concurrent_calls_met_in_another_order_are_matched(
    runtime, bank, flow_of, carry_on, replays
):
    pay, amounts = bank.tool(), [1, 2, 3]

    async def work(ctx: af.Context):
        receipts = {}

        async def one(cents):
            receipts[cents] = await pay(cents)

        amounts.reverse()
        async with anyio.create_task_group() as tasks:
            for cents in amounts:
                tasks.start_soon(one, cents)
                await anyio.sleep(0.01)
        await ctx.ask("Done?")
        return [receipts[cents] for cents in (1, 2, 3)]

    flow = flow_of(work, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.outputs["work"], sorted(bank.sent)) == (["paid 1", "paid 2", "paid 3"], [1, 2, 3])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_concurrent_answers_come_in_their_recorded_order(runtime, flow_of, carry_on):
    orders = []

    @af.tool(effect="read")
    async def fetch(tenths: int):
        await anyio.sleep(tenths / 10)

    async def work(ctx: af.Context):
        orders.append([])

        async def one(tenths):
            await fetch(tenths)
            orders[-1].append(tenths)

        async with anyio.create_task_group() as tasks:
            for tenths in (2, 0, 1):
                tasks.start_soon(one, tenths)
        await ctx.ask("Done?")

    flow = flow_of(work, fetch)
    await carry_on(runtime, await runtime.run(flow), flow)
    assert orders[1] == orders[0] != [2, 0, 1]


async def test_a_read_that_is_never_repeated_is_skipped(runtime, bank, flow_of, carry_on):
    pay, cache = bank.tool(approval=True), []

    @af.tool(effect="read")
    async def price():
        return 5

    async def work():
        if not cache:
            cache.append(await price())
        return await pay(cache[0])

    flow = flow_of(work, price, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, bank.paid) == ("accepted", [5])


@pytest.mark.parametrize("effect", ["write", "model"])
@in_virtual_time
async def test_a_diverged_path_sends_nothing_and_can_be_put_right(
    runtime, flow_of, carry_on, effect
):
    sent, amounts = [], [500, 617, 500]

    @af.tool(effect=effect)
    async def act(cents: int):
        sent.append(cents)

    async def work(ctx: af.Context):
        try:
            await act(amounts.pop(0))
        except Exception:
            return "swallowed"
        return await ctx.ask("Done?")

    flow = flow_of(work, act, retry=3)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, run.failure.code, sent) == ("interrupted", "resume.diverged", [500])
    assert all(part in run.failure.message for part in ("cents", "500", "617"))
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, run.failure, sent) == ({"work": "yes"}, None, [500])


@in_virtual_time
async def test_a_pass_that_omits_a_recorded_write_is_not_accepted(runtime, bank, flow_of, carry_on):
    pay = bank.tool()

    async def work(ctx: af.Context):
        if not bank.paid:
            await pay(5)
        await ctx.ask("Done?")

    flow = flow_of(work, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, run.failure.code) == ("interrupted", "resume.diverged")


@in_virtual_time
async def test_a_conflict_behind_a_lock_is_reported_and_does_not_hang(
    runtime, bank, flow_of, carry_on
):
    pay, first_pass = bank.tool(), [False, True]

    async def work(ctx: af.Context):
        lock = anyio.Lock()

        async def one(cents):
            async with lock:
                await pay(cents)

        async with anyio.create_task_group() as tasks:
            for cents in [1] if first_pass.pop() else [2, 1]:
                tasks.start_soon(one, cents)
                await anyio.sleep(0.01)
        await ctx.ask("Done?")

    flow = flow_of(work, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.failure.code, bank.sent) == ("resume.diverged", [1])


async def test_a_changed_plan_is_refused_with_a_diff_and_keeps_its_approval(
    runtime, bank, flow_of, paying, refused
):
    pay = bank.tool(approval=True)

    async def edited():
        return [await pay(5), "edited"]

    run = await runtime.run(paying(pay, 5))
    await runtime.approve(run.id, by="ops")
    with refused("plan.changed") as caught:
        await runtime.resume(run.id, flow_of(edited, pay))
    assert "work" in caught.value.message and "fork" in caught.value.message
    assert bank.sent == []
    assert (await runtime.resume(run.id, paying(pay, 5))).status == "accepted"


async def test_under_a_version_an_edit_resumes_as_drift(runtime, bank, flow_of, paying, carry_on):
    pay = bank.tool(approval=True)

    async def edited(ctx: af.Context):
        return [await pay(5), "edited"]

    run = await runtime.run(paying(pay, 5, version="1"))
    run = await carry_on(runtime, run, flow_of(edited, pay, version="1"))
    assert run.outputs == {"work": ["paid 5", "edited"]}
    assert any("drift" in warning for warning in run.warnings)


async def test_resume_all_takes_up_what_needs_no_person(reopen, bank, paying):
    stalled = paying(bank.tool("stall", idempotent=True), 1, name="stalled")
    gated = paying(bank.tool(approval=True), 2, name="gated")
    async with reopen() as runtime:
        await runtime.start(stalled, run_id="cut")
        await bank.receives(1)
        for run_id in ("approved", "unanswered"):
            await runtime.run(gated, run_id=run_id)
        await runtime.run(paying(bank.tool(approval=True), 3, name="edited"), run_id="edited")
        for run_id in ("approved", "edited"):
            await runtime.approve(run_id, by="ops")
    async with reopen() as runtime:
        assert [run.id for run in await runtime.runs(status="interrupted")] == ["cut"]
        edited = paying(bank.tool(), 3, name="edited")
        outcomes = await runtime.resume_all([stalled, gated, edited])
    assert outcomes.pop("edited").code == "plan.changed"
    statuses = {run_id: run.status for run_id, run in outcomes.items()}
    assert (statuses, sorted(bank.paid)) == ({"cut": "accepted", "approved": "accepted"}, [1, 2])
