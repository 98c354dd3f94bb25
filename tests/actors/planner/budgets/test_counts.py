"""Budgets of steps, calls and events, and how the budgets of a run and its steps nest."""

from decimal import Decimal

import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import CENT, assert_replays, ending, noting

pytestmark = pytest.mark.anyio


def chain(length, budget, ran):
    flow = af.Flow("chain", budget=budget)

    async def link(ctx: af.Context):
        ran.append(ctx.step)

    for n in range(length):
        flow.step(link, id=f"s{n}", needs=[f"s{n - 1}"] if n else [])
    return flow


def calling(tool, count, budget=None, step_budget=None):
    flow = af.Flow("calling", budget=budget)

    @flow.step(tools=[tool], budget=step_budget)
    async def work():
        return [await tool(n) for n in range(count)]

    return flow


async def test_a_steps_budget_starts_that_many_steps(runtime):
    assert (await runtime.run(chain(3, af.Budget(steps=3), []))).status == "accepted"
    for limit in (0, 2):
        ran = []
        flow = chain(4, af.Budget(steps=limit), ran)
        run = await runtime.run(flow)
        assert ending(run) == ("failed", "budget.steps")
        assert len(ran) == len(run.outputs) == run.spent.steps == limit
        await assert_replays(runtime, run, flow)


async def test_a_step_counts_once_however_often_it_is_retried_or_resumed(runtime):
    flow, passes = af.Flow("once", budget=af.Budget(steps=1)), []

    @flow.step(retry=af.Retry(2, backoff_seconds=0))
    async def work(ctx: af.Context):
        passes.append(1)
        if len(passes) == 1:
            raise ConnectionError
        return await ctx.ask("Go on?")

    run = await runtime.run(flow)
    await runtime.answer(run.id, "yes", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.spent.steps, len(passes)) == ("accepted", 1, 3)


async def test_a_calls_budget_sends_that_many_calls(runtime):
    for effect, limit in (("read", 3), ("write", 3), ("write", 0)):
        tool, sent = noting("tool", effect)
        flow = calling(tool, 5, af.Budget(calls=limit))
        run = await runtime.run(flow)
        assert ending(run) == ("failed", "budget.calls")
        assert len(sent) == run.spent.calls == limit
        await assert_replays(runtime, run, flow)


async def test_answers_from_the_record_cost_nothing(runtime):
    model, sent = noting(reserve=CENT)
    flow = af.Flow("again", budget=af.Budget(calls=2, usd="0.02"))

    @flow.step(tools=[model])
    async def work(ctx: af.Context):
        return [await model(1), await ctx.ask("More?"), await model(2)]

    run = await runtime.run(flow)
    await runtime.answer(run.id, True, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, sent, run.spent.usd) == ("accepted", [1, 2], Decimal("0.02"))


async def test_an_events_budget_is_never_passed_by_steps_and_calls(runtime):
    for limit in (1, 2, 7, 8):
        read, sent = noting("read", "read")
        flow = calling(read, 10, af.Budget(events=limit))
        run = await runtime.run(flow)
        assert ending(run) == ("failed", "budget.events")
        assert (run.spent.events, len(sent)) == (limit - limit % 2, max(0, limit // 2 - 1))
        await assert_replays(runtime, run, flow)


async def test_draws_count_as_events_and_no_call_follows_their_overrun(runtime):
    write, written = noting("write", "write")
    flow = af.Flow("clock", budget=af.Budget(events=10))

    @flow.step(tools=[write])
    async def work(ctx: af.Context, then_write: bool):
        for _ in range(20):
            ctx.now()
        return then_write and await write(1)

    for then_write in (False, True):
        run = await runtime.run(flow, {"then_write": then_write})
        assert (ending(run), written) == (("failed", "budget.events"), [])
        await assert_replays(runtime, run, flow)


async def test_an_events_budget_ends_a_loop_of_sleeps(runtime):
    flow = af.Flow("poll", budget=af.Budget(events=10))

    @flow.step
    async def work(ctx: af.Context):
        while True:
            await ctx.sleep(0)

    run = await runtime.run(flow)
    assert (ending(run), run.spent.calls) == (("failed", "budget.events"), 0)
    await assert_replays(runtime, run, flow)


async def test_the_tighter_of_a_runs_and_a_steps_budget_binds_and_is_named(runtime):
    for of_run, of_step, owner in ((5, 2, "step 'work'"), (2, 5, "flow 'calling'")):
        read, sent = noting("read", "read")
        flow = calling(read, 9, af.Budget(calls=of_run), af.Budget(calls=of_step))
        run = await runtime.run(flow)
        assert (ending(run), sent) == (("failed", "budget.calls"), [0, 1])
        assert owner in run.failure.message
        await assert_replays(runtime, run, flow)


async def test_each_step_has_its_own_budget_and_the_run_has_their_sum(runtime):
    model, _ = noting(reserve=af.Cost(tokens=7, usd="0.01"))
    flow = af.Flow("two")

    async def work():
        return [await model(n) for n in range(2)]

    for name in "ab":
        flow.step(work, id=name, tools=[model], budget=af.Budget(calls=2, tokens=14))
    run = await runtime.run(flow)
    assert (run.status, run.spent.tokens, run.spent.usd) == ("accepted", 28, Decimal("0.04"))
    assert [step.spent.tokens for step in (await runtime.trace(run.id)).steps] == [14, 14]


async def test_a_retry_does_not_refill_a_steps_budget(runtime):
    sent = []

    @af.tool(effect="read")
    async def down():
        sent.append(1)
        raise ConnectionError

    flow = af.Flow("retry")

    @flow.step(tools=[down], budget=af.Budget(calls=2), retry=af.Retry(9, backoff_seconds=0))
    async def work():
        await down()

    run = await runtime.run(flow)
    assert (ending(run), len(sent)) == (("failed", "budget.calls"), 2)
    await assert_replays(runtime, run, flow)


async def test_a_plain_def_step_is_held_to_its_budget(runtime):
    sent = []

    @af.tool(effect="write")
    def write(n):
        sent.append(n)

    flow = af.Flow("threaded", budget=af.Budget(calls=2))

    @flow.step(tools=[write])
    def work():
        for n in range(5):
            write(n)

    run = await runtime.run(flow)
    assert (ending(run), sent) == (("failed", "budget.calls"), [0, 1])
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize(
    "limits",
    [{"usd": 0.5}, {"usd": "-1"}, {"usd": "NaN"}, {"calls": True}, {"seconds": float("inf")}],
    ids=str,
)
def test_a_limit_that_is_inexact_or_meaningless_is_refused(limits):
    with pytest.raises(af.Refusal) as refused:
        af.Budget(**limits)
    assert refused.value.code == "budget.invalid"
