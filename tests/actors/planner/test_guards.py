from contextlib import suppress

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.waiting import until

pytestmark = pytest.mark.anyio


def together(pay, *amounts):
    async def work():
        denied = []

        async def one(cents):
            try:
                await pay(cents)
            except af.Denied:
                denied.append(cents)

        async with anyio.create_task_group() as tasks:
            for cents in amounts:
                tasks.start_soon(one, cents)
        return sorted(denied)

    return work


def at_most(count, flow, pay):
    @flow.guard(tools=[pay])
    async def few_enough(call, calls):
        await anyio.lowlevel.checkpoint()
        return af.Finding(len(calls) < count, "too many payments")

    return flow


async def test_an_uncaught_refusal_rejects_the_run_unsent(runtime, bank, paying, replays):
    pay = bank.tool()
    flow = at_most(1, paying(pay, 1, 2, 3, retry=3), pay)
    run = await runtime.run(flow)
    assert (run.status, bank.sent) == ("rejected", [1])
    assert "too many payments" in run.failure.message
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_guard_sees_concurrent_calls_that_are_still_in_flight(runtime, flow_of, replays):
    paid = []

    @af.tool(effect="write")
    async def pay(cents: int):
        await anyio.sleep(0.1)
        paid.append(cents)

    flow = at_most(2, flow_of(together(pay, 1, 2, 3, 4, 5), pay), pay)
    run = await runtime.run(flow)
    assert (run.status, len(paid), len(run.outputs["work"])) == ("accepted", 2, 3)
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_guard_replays_when_calls_returned_out_of_order(runtime, flow_of, replays):
    second_returned = anyio.Event()

    @af.tool(effect="write")
    async def post(page: int):
        if page == 1:
            await second_returned.wait()

    async def work():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(post, 1)
            await anyio.sleep(0.05)
            await post(2)
            second_returned.set()

    flow = flow_of(work, post)

    @flow.guard(tools=[post])
    def in_order(call, calls):
        return call.arguments["page"] == len(calls) + 1

    run = await runtime.run(flow)
    assert run.status == "accepted"
    await replays(runtime, run, flow)


async def test_approvals_do_not_outvote_a_guard(runtime, bank, flow_of, carry_on, replays):
    pay = bank.tool(approval=True)
    flow = at_most(1, flow_of(together(pay, 1, 2), pay), pay)
    run = await runtime.run(flow)
    while run.status == "waiting":
        run = await carry_on(runtime, run, flow)
    assert (run.status, len(bank.sent)) == ("accepted", 1)
    await replays(runtime, run, flow)


@pytest.mark.parametrize("verdict", [lambda: 1 / 0, lambda: "yes"], ids=["raises", "no bool"])
async def test_a_broken_guard_sends_nothing_and_cannot_be_caught(runtime, bank, flow_of, verdict):
    pay = bank.tool()

    async def work():
        with suppress(Exception):
            await pay(5)

    flow = flow_of(work, pay)

    @flow.guard(tools=[pay])
    def broken(call, calls):
        return verdict()

    run = await runtime.run(flow)
    assert (run.status, run.outputs, bank.sent) == ("non_certifiable", {}, [])


async def test_a_guard_covers_calls_in_map_items_and_inside_tools(runtime, bank, flow_of, replays):
    pay = bank.tool()

    @af.tool(effect="write")
    async def book():
        with suppress(af.Denied):
            await pay(3)

    async def work(ctx: af.Context):
        await pay(1)
        with suppress(af.Denied):
            await ctx.map(pay, [2])
        await book()

    flow = at_most(1, flow_of(work, pay, book), pay)
    run = await runtime.run(flow)
    assert (run.status, bank.sent) == ("accepted", [1])
    await replays(runtime, run, flow)


async def test_guards_and_checks_see_each_call_once_across_a_resume(
    runtime, bank, paying, carry_on
):
    pay, seen = bank.tool(approval=lambda cents: cents > 1), {}
    flow = paying(pay, 1, 2)

    @flow.guard(tools=[pay])
    def watch(call, calls):
        seen[call.arguments["cents"]] = [earlier.result for earlier in calls]
        return True

    @flow.check
    def look(work: af.Calls):
        seen["check"] = [(call.tool, call.arguments, call.result) for call in work]
        return True

    await carry_on(runtime, await runtime.run(flow), flow)
    assert seen == {
        1: [],
        2: ["paid 1"],
        "check": [("pay", {"cents": 1}, "paid 1"), ("pay", {"cents": 2}, "paid 2")],
    }


@pytest.mark.parametrize("first", ["refusal", "answer"])
@in_virtual_time
async def test_a_replay_gives_a_refusal_its_recorded_turn(runtime, bank, flow_of, replays, first):
    pay, note = bank.tool(), bank.tool(name="note")
    seen, live = [], True

    async def after_the_other(which):
        if live and which != first:
            await until(lambda: seen)

    @af.tool(effect="read")
    async def price(part: int) -> None:
        if part == 5:
            await after_the_other("answer")

    async def asks():
        for part in range(6):
            await price(part)
        seen.append(1)

    async def pays():
        with pytest.raises(af.Denied):
            await pay(5)
        seen.append(2)

    async def work():
        seen.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(asks)
            tasks.start_soon(pays)
        return await note(seen[0])

    flow = flow_of(work, pay, note, price)

    @flow.guard(tools=[pay])
    async def never(call, calls):
        await after_the_other("refusal")
        if not live and first == "refusal":
            await anyio.sleep(0.2)
        return False

    run = await runtime.run(flow)
    assert (run.status, bank.sent) == ("accepted", [1 if first == "answer" else 2])
    live = False
    await replays(runtime, run, flow)
