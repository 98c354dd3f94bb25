"""What an upgrade can't be sure of, it leaves to a person or refuses."""

import anyio
import pytest

import affidavit as af
from tests.actors.planner.test_upgrades import Shop, refusal_of, two_steps, upgraded
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


@pytest.fixture
def shop(bank):
    return Shop(bank)


@pytest.mark.parametrize("inside", ["child", "tool"])
async def test_a_write_that_moves_out_of_what_has_ended_is_not_sent_unasked(
    runtime, shop, flow_of, carry_on, inside
):
    def flow(version):
        async def book() -> None:
            if version == "1":
                await shop.hold(1)

        child = flow_of(book, shop.hold, name="child", version=version)
        tool = af.tool(effect="write")(book)

        async def work(ctx: af.Context):
            await (ctx.run(child) if inside == "child" else tool())
            await shop.pay(5)
            return await shop.hold(1) if version == "2" else None

        return flow_of(work, tool, *shop.tools, version=version)

    run, new = await runtime.run(flow("1")), flow("2")
    run = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert ([request.kind for request in run.waiting_on], shop.bank.sent) == (["repeat"], [1, 5])
    await runtime.deny(run.id, by="ops", request=run.waiting_on[0].id)
    run = await runtime.resume(run.id, new)
    assert (run.status, run.outputs["work"], shop.bank.sent) == ("accepted", "paid 1", [1, 5])


@pytest.mark.parametrize("is_meant", [False, True])
async def test_a_write_that_moves_and_changes_its_arguments_is_not_sent_unasked(
    runtime, shop, carry_on, is_meant
):
    def flow(has_moved):
        async def first():
            return None if has_moved else await shop.hold(1)

        async def second(first):
            await shop.pay(5)
            return [await shop.hold(2), await shop.hold(3)] if has_moved else None

        made = af.Flow("shop")
        made.step(first, tools=[shop.hold])
        made.step(second, tools=[shop.pay, *[shop.hold] * has_moved])
        return made

    run, new = await runtime.run(flow(False)), flow(True)
    run = await carry_on(runtime, await upgraded(runtime, run, new), new)
    [request] = run.waiting_on
    assert (request.kind, request.arguments, shop.bank.sent) == ("repeat", {"cents": 2}, [1, 5])
    assert "step 'first' made such a write before an upgrade" in request.objection
    if is_meant:  # Then the next one may be the write that moved.
        await runtime.approve(run.id, by="ops", request=request.id)
        run = await runtime.resume(run.id, new)
    await runtime.deny(run.id, by="ops", request=run.waiting_on[0].id)
    run = await runtime.resume(run.id, new)
    assert run.status == "accepted"
    assert (run.outputs["second"], shop.bank.sent) == (
        (["paid 2", "paid 1"], [1, 5, 2]) if is_meant else (["paid 1", "paid 3"], [1, 5, 3])
    )
    assert (await runtime.audit()).problems == ()


async def test_a_write_that_moves_with_no_change_to_the_plan_is_not_sent_unasked(
    runtime, shop, carry_on
):
    holder = "first"

    async def first():
        return await shop.hold(1) if holder == "first" else None

    async def second(first):
        await shop.pay(5)
        return await shop.hold(1) if holder == "second" else None

    flow = af.Flow("shop")
    for step in (first, second):
        flow.step(step, tools=shop.tools)
    run = await runtime.run(flow)
    holder = "second"
    await upgraded(runtime, run, flow)
    run = await upgraded(runtime, run, flow)
    upgrades = await runtime.sql("SELECT count(*) FROM events WHERE kind = 'flow.upgraded'")
    run = await carry_on(runtime, run, flow)
    assert ([request.kind for request in run.waiting_on], shop.bank.sent) == (["repeat"], [1, 5])
    assert list(upgrades.rows) == [(1,)]


@pytest.mark.slow
async def test_a_child_that_is_run_again_repeats_its_write_as_it_would_have(
    runtime, shop, flow_of, paying, carry_on
):
    async def work(ctx: af.Context):
        child = paying(shop.hold, 1, name="child")
        await ctx.run(child)
        await shop.pay(5)
        await ctx.run(child)

    old, new = (flow_of(work, *shop.tools, version=version) for version in "12")
    done = await carry_on(runtime, await upgraded(runtime, await runtime.run(old), new), new)
    assert (done.status, shop.bank.sent) == ("accepted", [1, 5, 1])


async def test_a_check_that_passed_is_run_again_since_its_limit_may_have_changed(
    runtime, shop, carry_on
):
    def limited(longest):
        flow = two_steps(shop, str(longest))

        @flow.check
        def short(quote: str) -> bool:
            return len(quote) <= longest

        return flow

    run, new = await runtime.run(limited(100)), limited(3)
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.status, shop.bank.sent) == ("rejected", [1])


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_child_that_has_ended_cannot_be_given_a_new_gate(runtime, shop, flow_of, blocking):
    def flow(version):
        child = flow_of(lambda: "offer", name="vetting", version=version)
        if version == "2":
            child.check(lambda work: False, name="sound", blocking=blocking)

        async def work(ctx: af.Context):
            if (await ctx.run(child)).status == "accepted":
                await shop.pay(5)

        return flow_of(work, shop.pay, version=version)

    run = await runtime.run(flow("1"))
    if blocking:
        assert "check 'sound'" in (await refusal_of(runtime, run, flow("2"))).message
    else:
        await upgraded(runtime, run, flow("2"))


def fanning_out(shop, flow_of, *, before="", each="", after=""):
    async def work():
        replies = {"plan": await shop.think("plan" + before)}

        async def about(item):
            replies[item] = await shop.think(item + each)

        async with anyio.create_task_group() as tasks:
            for item in "xyz":
                tasks.start_soon(about, item)
        replies["sum"] = await shop.think("sum" + after)
        await shop.pay(5)
        return replies

    return flow_of(work, *shop.tools)


async def assert_each_has_its_own_reply(runtime, shop, run, flow, carry_on):
    done = await carry_on(runtime, run, flow)
    assert done.outputs["work"] == {p: f"reply {n}" for n, p in enumerate(shop.prompts, 1)}


@in_virtual_time
async def test_no_changed_call_takes_the_reply_of_another_task(
    runtime, shop, flow_of, carry_on, anyio_backend_name
):
    flow, new = fanning_out(shop, flow_of), fanning_out(shop, flow_of, each="!")
    run = await runtime.run(flow)
    if anyio_backend_name == "trio":
        assert "no fixed order" in (await refusal_of(runtime, run, new)).message
    else:
        await upgraded(runtime, run, flow := new)
    await assert_each_has_its_own_reply(runtime, shop, run, flow, carry_on)


@in_virtual_time
@pytest.mark.slow
@pytest.mark.parametrize("change", [{"before": "!"}, {"after": "!"}])
async def test_unchanged_calls_side_by_side_may_come_in_any_order(
    runtime, shop, flow_of, carry_on, change
):
    run, new = await runtime.run(fanning_out(shop, flow_of)), fanning_out(shop, flow_of, **change)
    for _ in range(10):  # trio shuffles its tasks.
        assert await runtime.upgrade(new, by="ci", check=True) == {run.id: None}
    await upgraded(runtime, run, new)
    await assert_each_has_its_own_reply(runtime, shop, run, new, carry_on)


@in_virtual_time
@pytest.mark.slow
async def test_model_calls_that_were_retried_keep_their_replies(runtime, shop, flow_of, carry_on):
    asked, passes = [], []

    @af.tool(effect="model")
    async def think(prompt: str) -> str:
        asked.append(prompt)
        if len(asked) == 1:
            raise af.ToolError("overloaded")
        return f"reply {len(asked)}"

    def flow(version):
        async def work():
            try:
                first = await think(version)
            except af.ToolError:
                first = await think(version)
            passes.append(None)
            if len(passes) == 1:
                raise ConnectionError("reset")
            return [first, await think(version), await shop.pay(5)]

        return flow_of(work, think, shop.pay, version=version, retry=af.Retry(attempts=2))

    run, new = await runtime.run(flow("1")), flow("2")
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.outputs["work"], asked) == (["reply 2", "reply 3", "paid 5"], ["1"] * 3)


@in_virtual_time
@pytest.mark.slow
async def test_an_edited_call_that_moves_is_refused_or_asked_about(
    runtime, bank, flow_of, carry_on
):
    old_pay, new_pay = bank.tool("decline", approval=True), bank.tool()

    async def work(ctx: af.Context):
        if bank.sent:
            await ctx.ask("again?")
        await old_pay(500)

    async def moved(ctx: af.Context):
        await ctx.ask("again?")
        await ctx.map(new_pay, [500])

    old, new = flow_of(work, old_pay, retry=af.Retry(attempts=2)), flow_of(moved, new_pay)
    run = await runtime.run(old)
    await runtime.approve(run.id, by="ops", arguments={"cents": 50})
    assert "pay" in (await refusal_of(runtime, run, new)).message
    run = await runtime.resume(run.id, old)
    run = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert ([request.kind for request in run.waiting_on], bank.sent) == (["approval"], [50])


@pytest.mark.slow
async def test_only_the_named_tenant_is_upgraded(runtime, shop):
    old, new = shop.flow(), shop.flow("2", prompts=["b"])
    for tenant in ("east", "west"):
        await runtime.run(old, run_id="same", tenant=tenant)
    assert await runtime.upgrade(new, by="ci") == {}
    assert await runtime.upgrade(new, by="ci", tenant="east") == {"same": None}
    for tenant, flow in (("east", new), ("west", old)):
        await runtime.approve("same", by="ops", tenant=tenant)
        assert (await runtime.resume("same", flow, tenant=tenant)).status == "accepted"
    assert (shop.prompts, shop.bank.sent) == (["a", "a", "bye 2", "bye 1"], [1, 1, 5, 5])


@pytest.mark.slow
async def test_an_unsafe_run_still_does_without_what_it_dropped(runtime, shop, carry_on):
    drops = ["budgets", "checks"]
    run = await runtime.run(shop.flow(), mode="unsafe", reason="a drill", drops=drops)
    new = shop.flow("2", prompts=["b"], budget=af.Budget(calls=1))
    new.check(lambda work: False, name="never")
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.status, done.mode) == ("non_certifiable", "unsafe")
    assert (shop.prompts, shop.bank.sent) == (["a", "bye 2"], [1, 5])


def paying_in_tasks(shop, flow_of, delays):
    """Each payment has a task of its own, as in an agent framework."""

    async def pay(cents):
        await anyio.sleep(delays[cents])
        await shop.pay(cents)

    async def work():
        await shop.think("a")
        async with anyio.create_task_group() as tasks:
            for cents in delays:
                tasks.start_soon(pay, cents)

    return flow_of(work, *shop.tools, version=str(delays))


@in_virtual_time
@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_write_that_changes_in_another_task_is_refused_with_its_difference(
    runtime, shop, flow_of, is_approved
):
    run = await runtime.run(paying_in_tasks(shop, flow_of, {5: 0}))
    if is_approved:
        await runtime.approve(run.id, by="ops")
    refusal = await refusal_of(runtime, run, paying_in_tasks(shop, flow_of, {6: 0}))
    assert "differs at $.cents: the record has 5, and now it is 6" in refusal.message


@in_virtual_time
@pytest.mark.parametrize("delays", [{5: 0, 6: 0.01}, {5: 0.01, 6: 0}])
async def test_a_new_write_beside_a_recorded_one_is_upgraded_whichever_comes_first(
    runtime, shop, flow_of, delays
):
    run = await runtime.run(paying_in_tasks(shop, flow_of, {5: 0}))
    after = await upgraded(runtime, run, paying_in_tasks(shop, flow_of, delays))
    assert (after.waiting_on, shop.bank.sent) == (run.waiting_on, [])
