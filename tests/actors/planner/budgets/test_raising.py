"""A budget that waits for a person when it runs out."""

from decimal import Decimal

import anyio
import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import CENT, HANG_SECONDS, assert_replays, ending, noting
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def waiting(**limits):
    return af.Budget(on_exhaustion="wait", **limits)


def spending(tool, count, budget=None, step_budget=None):
    flow = af.Flow("spending", budget=budget)

    @flow.step(tools=[tool], budget=step_budget)
    async def work(ctx: af.Context):
        return await ctx.map(tool, range(count))

    return flow


async def raised(runtime, run, flow, **limits):
    (request,) = run.waiting_on
    await runtime.raise_budget(run.id, af.Budget(**limits), by="finance", request=request.id)
    return await runtime.resume(run.id, flow)


async def test_a_raise_survives_a_restart_and_is_recorded_with_who_gave_it(store):
    model, sent = noting(reserve=CENT)
    flow = spending(model, 200, waiting(usd="0.20", calls=500))
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        (request,) = run.waiting_on
        assert (run.status, run.failure, len(sent)) == ("waiting", None, 20)
        assert (request.kind, request.step) == ("budget", None)
        twenty = Decimal("0.20")
        assert request.arguments == {"dimension": "usd", "limit": twenty, "spent": twenty}
        await runtime.raise_budget(run.id, af.Budget(usd="0.37"), by="finance")
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume(run.id, flow)
        assert (run.status, len(sent)) == ("waiting", 37)
        assert run.budget == waiting(usd="0.37", calls=500)
        run = await raised(runtime, run, flow, usd="2")
        assert (run.status, run.outputs["work"]) == ("accepted", list(range(200)))
        assert sorted(sent) == list(range(200))
        answers = (await runtime.trace(run.id)).answers
        assert [(a.kind, a.by, a.granted) for a in answers] == [("budget", "finance", True)] * 2
        await assert_replays(runtime, run, flow)


async def test_resuming_without_a_raise_sends_nothing_and_asks_nothing_new(runtime):
    model, sent = noting(reserve=CENT)
    flow = spending(model, 5, waiting(usd="0.02"))
    run = await runtime.run(flow)
    again = await runtime.resume(run.id, flow)
    assert (again.status, again.waiting_on, len(sent)) == ("waiting", run.waiting_on, 2)


async def test_denying_a_raise_fails_the_run(runtime):
    model, sent = noting(reserve=CENT)
    flow = spending(model, 5, waiting(usd="0.02"))
    run = await runtime.deny((await runtime.run(flow)).id, by="finance")
    assert (ending(run), len(sent)) == (("failed", "budget.usd"), 2)
    (answer,) = (await runtime.trace(run.id)).answers
    assert (answer.by, answer.granted) == ("finance", False)
    await assert_replays(runtime, run, flow)


async def test_an_answer_that_does_not_raise_the_exhausted_limit_changes_nothing(runtime):
    model, _ = noting(reserve=CENT)
    run = await runtime.run(spending(model, 5, waiting(usd="0.02", calls=10)))
    for budget in (af.Budget(usd="0.02"), af.Budget(calls=99), af.Budget(usd="1", calls=3), "1"):
        with pytest.raises(af.Refusal) as refused:
            await runtime.raise_budget(run.id, budget, by="finance")
        assert refused.value.code == "answer.invalid"
    with pytest.raises(af.Refusal, match="raise_budget"):
        await runtime.approve(run.id, by="finance")
    assert (await runtime.get(run.id)).waiting_on == run.waiting_on


async def test_raising_a_steps_budget_does_not_raise_the_runs(runtime):
    model, sent = noting(reserve=CENT)
    flow = spending(model, 9, af.Budget(usd="0.05"), waiting(usd="0.02"))
    run = await runtime.run(flow)
    assert [request.step for request in run.waiting_on] == ["work"]
    run = await raised(runtime, run, flow, usd="100")
    assert (ending(run), len(sent)) == (("failed", "budget.usd"), 5)
    await assert_replays(runtime, run, flow)


async def test_the_result_of_an_overrun_is_kept_for_after_the_raise(runtime):
    model, sent = noting(reserve=CENT, cost=lambda _: af.Cost(usd="5"))
    flow = spending(model, 1, waiting(usd="1"))
    run = await raised(runtime, await runtime.run(flow), flow, usd="2")
    assert (run.status, dict(run.outputs)) == ("waiting", {})
    run = await raised(runtime, run, flow, usd="5")
    assert (run.status, sent, run.spent.usd) == ("accepted", [0], Decimal(5))
    await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_steps_budget_and_a_seconds_budget_can_be_raised(runtime):
    flow, hurry = af.Flow("two", budget=waiting(steps=1)), anyio.Event()

    @flow.step
    async def first():
        return 1

    @flow.step(budget=waiting(seconds=0.05))
    async def second(first):
        await hurry.wait()
        return first + 1

    run = await raised(runtime, await runtime.run(flow), flow, steps=2)
    assert [request.arguments["dimension"] for request in run.waiting_on] == ["seconds"]
    hurry.set()
    run = await raised(runtime, run, flow, seconds=600)
    assert (run.status, run.outputs["second"]) == ("accepted", 2)
    await assert_replays(runtime, run, flow)


async def test_a_run_that_is_still_running_takes_a_raise_at_once(runtime):
    model, sent = noting(reserve=CENT)
    flow, done = af.Flow("busy", budget=waiting(usd="0.01")), anyio.Event()

    @flow.step(tools=[model])
    async def spend():
        await model(1)
        await model(2)
        done.set()

    @flow.step
    async def linger():
        await done.wait()

    run = await runtime.start(flow)
    with anyio.fail_after(HANG_SECONDS):
        async for _ in runtime.follow(run.id):
            if (await runtime.get(run.id)).waiting_on:
                await runtime.raise_budget(run.id, af.Budget(usd="0.02"), by="finance")
    assert ((await runtime.wait(run.id)).status, sent) == ("accepted", [1, 2])


async def test_an_approval_is_kept_while_its_call_waits_for_money(runtime):
    pay, sent = noting("pay", "write", approval=True, reserve=af.Cost(usd="2"))
    flow = spending(pay, 1, waiting(usd="1"))
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert ([request.kind for request in run.waiting_on], sent) == (["budget"], [])
    run = await raised(runtime, run, flow, usd="2")
    assert (run.status, sent) == ("accepted", [0])


async def test_a_write_that_makes_writes_is_not_cut_into_repeating_them(runtime):
    inner, sent = noting("inner", "write")

    @af.tool(effect="write", idempotent=True)
    async def outer():
        return [await inner(n) for n in range(3)]

    flow = af.Flow("nested", budget=waiting(calls=2))

    @flow.step(tools=[outer, inner])
    async def work():
        return await outer()

    run = await runtime.run(flow)
    (request,) = [r for r in run.waiting_on if r.kind == "budget"]
    await runtime.raise_budget(run.id, af.Budget(calls=9), by="finance", request=request.id)
    run = await runtime.resume(run.id, flow)
    assert (run.status, sent) == ("accepted", [0, 1, 2])
    await assert_replays(runtime, run, flow)
