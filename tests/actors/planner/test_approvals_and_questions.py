import gc
import weakref
from contextlib import suppress

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.waiting import until, until_run

pytestmark = pytest.mark.anyio


@in_virtual_time
async def test_a_waiting_run_holds_no_task_and_survives_restarts(reopen, bank, flow_of, replays):
    pay, unwound = bank.tool(approval=True), []

    async def work():
        try:
            return await pay(5)
        finally:
            unwound.append(True)

    flow = flow_of(work, pay)
    async with reopen() as runtime:
        await runtime.runs()
        await anyio.wait_all_tasks_blocked()
        idle = len(anyio.get_running_tasks())
        run = await runtime.run(flow)
        assert unwound == [True]
        # The store's own timers run out first.
        await until(lambda: len(anyio.get_running_tasks()) <= idle)
    async with reopen() as runtime:
        [asked] = (await runtime.resume(run.id, flow)).waiting_on
        assert (asked.kind, asked.step, asked.tool) == ("approval", "work", "pay")
        assert (asked,) == run.waiting_on and asked.arguments == {"cents": 5}
        run = await runtime.approve(run.id, by="ops")
        assert (run.status, run.waiting_on, bank.sent) == ("waiting", (), [])
    async with reopen() as runtime:
        run = await runtime.resume(run.id, flow)
        assert (run.status, bank.sent) == ("accepted", [5])
        assert [answer.by for answer in (await runtime.trace(run.id)).answers] == ["ops"]
        await replays(runtime, run, flow)


@in_virtual_time
async def test_a_waiting_run_takes_no_room_and_keeps_none_of_its_steps_objects(reopen, flow_of):
    class Basket: ...

    baskets = weakref.WeakSet()

    async def work(ctx: af.Context):
        baskets.add(basket := Basket())
        return await ctx.ask("Go on?"), basket is not None

    async with reopen(max_runs=1, max_steps=1) as runtime:
        with anyio.fail_after(60):
            runs = [await runtime.run(flow_of(work)) for _ in range(3)]
        await anyio.sleep(60)
        gc.collect()
        assert ([run.status for run in runs], len(baskets)) == (["waiting"] * 3, 0)


async def test_a_double_click_cannot_approve_the_next_call(runtime, bank, paying, refused):
    flow = paying(bank.tool(approval=True), 5, 5)
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    with refused("request.answered"):
        await runtime.deny(run.id, by="ops")
    await runtime.resume(run.id, flow)
    with refused("request.ambiguous"):
        await runtime.approve(run.id, by="ops")
    with refused("request.answered"):
        await runtime.approve(run.id, by="ops", request=run.waiting_on[0].id)
    assert ((await runtime.resume(run.id, flow)).status, bank.sent) == ("waiting", [5])


async def test_of_simultaneous_answers_one_counts(runtime, bank, paying):
    flow, counted = paying(bank.tool(approval=True), 5), []
    run = await runtime.run(flow)

    async def click(respond):
        with suppress(af.Refusal):
            await respond(run.id, by="ops")
            counted.append(respond)
        await runtime.resume(run.id, flow)

    async with anyio.create_task_group() as tasks:
        for respond in (runtime.approve, runtime.deny, runtime.approve):
            tasks.start_soon(click, respond)
    assert (counted, bank.sent) in [([runtime.approve], [5]), ([runtime.deny], [])]


async def test_an_approval_does_not_cover_other_arguments(runtime, bank, flow_of, carry_on):
    pay, amounts = bank.tool(approval=True), [5, 500]

    async def work():
        return await pay(amounts.pop(0))

    flow = flow_of(work, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert ([request.arguments for request in run.waiting_on], bank.sent) == ([{"cents": 500}], [])


async def test_what_was_approved_is_sent_when_identity_lets_arguments_vary(
    runtime, bank, flow_of, carry_on
):
    pay, amounts = bank.tool(approval=True, identity=lambda: "the payment"), [5, 500]

    async def work():
        return await pay(amounts.pop(0))

    flow = flow_of(work, pay)
    await carry_on(runtime, await runtime.run(flow), flow)
    assert bank.sent == [5]


async def test_a_retry_cannot_change_arguments_past_an_approval_function(runtime, flow_of):
    sent, amounts = [], [5, 500]

    @af.tool(effect="write", approval=lambda cents: cents > 100, identity=lambda: "the payment")
    async def pay(cents: int):
        sent.append(cents)
        raise af.ToolError

    async def work():
        return await pay(amounts.pop(0))

    await runtime.run(flow_of(work, pay, retry=af.Retry(2, backoff_seconds=0)))
    assert sent == [5, 5]


@pytest.mark.parametrize("rule", [lambda: 1 / 0, lambda: None], ids=["raises", "no bool"])
async def test_a_broken_approval_function_sends_nothing(runtime, bank, paying, rule):
    run = await runtime.run(paying(bank.tool(approval=rule), 5))
    assert (run.status, bank.sent) == ("failed", [])


async def test_an_uncaught_denial_rejects_the_run(runtime, bank, paying, replays):
    flow = paying(bank.tool(approval=True), 5, retry=3)
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops", reason="too much")
    run = await runtime.resume(run.id, flow)
    assert (run.status, bank.sent) == ("rejected", [])
    assert "too much" in run.failure.message
    await replays(runtime, run, flow)


async def test_a_caught_denial_asks_again_for_the_same_call(
    runtime, bank, flow_of, carry_on, replays
):
    pay = bank.tool(approval=True)

    async def work():
        try:
            return await pay(5)
        except af.Denied as denied:
            return [denied.by, await pay(5)]

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops")
    run = await carry_on(runtime, await runtime.resume(run.id, flow), flow)
    assert (run.outputs, bank.sent) == ({"work": ["ops", "paid 5"]}, [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_calls_in_flight_finish_and_each_concurrent_call_has_its_own_approval(
    runtime, flow_of, carry_on, replays
):
    paid = []

    @af.tool(effect="write", approval=lambda cents: cents > 1)
    async def pay(cents: int):
        await anyio.sleep(0.1)
        paid.append(cents)

    async def work():
        async with anyio.create_task_group() as tasks:
            for cents in (1, 2, 3):
                tasks.start_soon(pay, cents)

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    requests = {request.arguments["cents"]: request.id for request in run.waiting_on}
    assert (paid, sorted(requests)) == ([1], [2, 3])
    await runtime.approve(run.id, by="ops", request=requests[3])
    run = await runtime.resume(run.id, flow)
    assert paid == [1, 3]
    run = await carry_on(runtime, run, flow)
    assert (run.status, paid) == ("accepted", [1, 3, 2])
    await replays(runtime, run, flow)


async def test_questions_in_a_loop_repeat_no_round(runtime, bank, flow_of, replays):
    pay = bank.tool()

    async def work(ctx: af.Context):
        while cents := await ctx.ask("How much?"):
            await pay(cents)

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    for cents in (5, 5, 7, 0):
        await runtime.answer(run.id, cents, by="ops", request=run.waiting_on[0].id)
        run = await runtime.resume(run.id, flow)
    assert (run.status, bank.sent) == ("accepted", [5, 5, 7])
    await replays(runtime, run, flow)


async def test_each_question_of_a_child_flow_gets_its_own_answer(runtime, flow_of, replays):
    async def interview(ctx: af.Context):
        return [await ctx.ask("Next?"), await ctx.ask("Next?")]

    async def work(ctx: af.Context):
        return (await ctx.run(flow_of(interview, name="child"))).outputs["work"]

    flow = flow_of(work)
    run = await runtime.run(flow)
    for word in ("one", "two"):
        await runtime.answer(run.id, word, by="ops", request=run.waiting_on[0].id)
        run = await runtime.resume(run.id, flow)
    assert run.outputs == {"work": ["one", "two"]}
    await replays(runtime, run, flow)


async def test_an_answer_must_fit_its_request(runtime, flow_of, refused):
    async def work(ctx: af.Context):
        return await ctx.ask("Which?", choices=[1, 2])

    run = await runtime.run(flow_of(work))
    for wrong in (3, True, "1"):
        with refused("answer.invalid"):
            await runtime.answer(run.id, wrong, by="ops")
    with refused("answer.invalid"):
        await runtime.approve(run.id, by="ops")
    with refused("run.unknown"):
        await runtime.answer(run.id, 1, by="ops", tenant="another")
    assert (await runtime.get(run.id)).waiting_on == run.waiting_on


async def test_a_running_run_takes_an_answer_at_once(runtime, bank, paying):
    flow = paying(bank.tool(approval=True), 5)

    @flow.step
    async def other():
        await bank.receives(1)

    run = await runtime.start(flow)
    await until_run(runtime, run.id, lambda run: run.waiting_on)
    await runtime.approve(run.id, by="ops")
    assert ((await runtime.wait(run.id)).status, bank.sent) == ("accepted", [5])


async def test_a_request_given_in_place_of_its_id_is_refused(runtime, bank, paying, refused):
    run = await runtime.run(paying(bank.tool(approval=True), 5))
    with refused("request.unknown"):
        await runtime.approve(run.id, by="ops", request=run.waiting_on[0])
    assert (await runtime.get(run.id)).waiting_on == run.waiting_on
