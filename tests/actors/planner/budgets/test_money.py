"""Tokens and money are reserved before a call is sent, and settled after it."""

from contextlib import suppress
from decimal import Decimal, localcontext

import anyio
import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import CENT, HANG_SECONDS, assert_replays, ending, noting
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def mapping(tool, count, budget, *, limit=None, name="mapping"):
    flow = af.Flow(name, budget=budget)

    @flow.step(tools=[tool])
    async def work(ctx: af.Context):
        return await ctx.map(tool, range(count), limit=limit)

    return flow


@pytest.mark.parametrize("limit", [None, 200])
async def test_200_mapped_calls_at_a_cent_under_37_cents_send_37(runtime, limit):
    model, sent = noting(reserve=CENT)
    flow = mapping(model, 200, af.Budget(usd="0.37"), limit=limit)
    run = await runtime.run(flow)
    assert ending(run) == ("failed", "budget.usd")
    assert (len(sent), run.spent.calls, run.spent.usd) == (37, 37, Decimal("0.37"))
    await assert_replays(runtime, run, flow)
    assert len(sent) == 37


async def test_the_same_37_hold_across_children(runtime):
    model, sent = noting(reserve=CENT)
    child = mapping(model, 20, None, name="child")
    flow = af.Flow("parent", budget=af.Budget(usd="0.37"))

    @flow.step(tools=[model])
    async def fan(ctx: af.Context):
        async def one(_):
            return (await ctx.run(child)).status.value

        return await ctx.map(one, range(10))

    run = await runtime.run(flow)
    assert ending(run) == ("failed", "budget.usd")
    assert (len(sent), run.spent.usd) == (37, Decimal("0.37"))
    await assert_replays(runtime, run, flow)


async def test_the_same_37_hold_across_a_restart_that_cuts_calls_in_flight(store):
    sent, stuck, restarted = [], anyio.Event(), anyio.Event()

    @af.tool(effect="model", reserve=CENT)
    async def model(item):
        sent.append(item)
        if len(sent) > 15 and not restarted.is_set():
            if len(sent) == 20:
                stuck.set()
            await anyio.sleep_forever()
        return item

    flow = mapping(model, 200, af.Budget(usd="0.37"), limit=5)
    async with af.open_runtime(store) as runtime:
        run = await runtime.start(flow)
        await stuck.wait()
    restarted.set()
    async with af.open_runtime(store) as runtime:
        assert (await runtime.get(run.id)).spent.usd == Decimal("0.20")
        run = await runtime.resume(run.id, flow)
        assert ending(run) == ("failed", "budget.usd")
        assert (len(sent), run.spent.usd) == (37, Decimal("0.37"))
        await assert_replays(runtime, run, flow)


async def test_parallel_steps_share_the_runs_money(runtime):
    model, sent = noting(reserve=CENT)
    flow = af.Flow("parallel", budget=af.Budget(usd="0.07"))

    async def work(ctx: af.Context):
        return [await model([ctx.step, n]) for n in range(5)]

    for number in range(6):
        flow.step(work, id=f"work{number}", tools=[model])
    run = await runtime.run(flow)
    assert ending(run) == ("failed", "budget.usd")
    assert run.spent.usd == Decimal(len(sent)) / 100 <= Decimal("0.07")
    await assert_replays(runtime, run, flow)


async def test_spending_exactly_the_budget_is_accepted_in_any_decimal_context(runtime):
    model, _ = noting(reserve=af.Cost(usd="0.1000001"))
    with localcontext(prec=2):
        run = await runtime.run(mapping(model, 3, af.Budget(usd="0.3000003")))
    assert (run.status, run.spent.usd) == ("accepted", Decimal("0.3000003"))


async def test_a_call_that_does_not_fit_waits_for_reservations_to_settle(runtime):
    model, sent = noting(reserve=af.Cost(tokens=100), cost=lambda _: af.Cost(tokens=10))
    flow = mapping(model, 16, af.Budget(tokens=250))
    run = await runtime.run(flow)
    assert (run.status, run.spent.tokens, run.spent.estimated) == ("accepted", 160, False)
    assert sorted(sent) == list(range(16))
    await assert_replays(runtime, run, flow)


async def test_a_reserve_can_depend_on_the_arguments(runtime):
    model, sent = noting(reserve=lambda item: af.Cost(tokens=item * 10))
    run = await runtime.run(mapping(model, 10, af.Budget(tokens=100), limit=1))
    assert ending(run) == ("failed", "budget.tokens")
    assert (sent, run.spent.tokens) == ([0, 1, 2, 3, 4], 100)


async def test_an_overrun_is_recorded_in_full_and_stops_the_run(runtime):
    model, sent = noting(reserve=CENT, cost=lambda _: af.Cost(usd="5"))
    for count in (1, 3):
        sent.clear()
        flow = mapping(model, count, af.Budget(usd="1"), limit=1)
        run = await runtime.run(flow)
        assert ending(run) == ("failed", "budget.usd")
        assert (sent, run.spent.usd, dict(run.outputs)) == ([0], Decimal(5), {})
        await assert_replays(runtime, run, flow)


async def test_a_cost_above_its_reserve_is_warned_of_even_if_it_fits(runtime):
    for reserve in (CENT, af.Cost(usd="0")):
        model, _ = noting(reserve=reserve, cost=lambda _: af.Cost(usd="0.02"))
        run = await runtime.run(mapping(model, 1, af.Budget(usd="1")))
        assert (run.status, run.spent.usd) == ("accepted", Decimal("0.02"))
        assert any("more than its reserve" in warning for warning in run.warnings), reserve


async def test_an_unknown_cost_counts_at_its_reserve_and_shows_as_an_estimate(runtime):
    rules = [None, lambda _: None, lambda _: 1 / 0, lambda _: 0, lambda _: af.Cost(tokens=3)]
    for rule in rules:
        model, sent = noting(reserve=CENT, cost=rule)
        run = await runtime.run(mapping(model, 5, af.Budget(usd="0.02")))
        assert (len(sent), run.spent.usd, run.spent.estimated) == (2, Decimal("0.02"), True)
        calls = (await runtime.trace(run.id)).steps[0].calls
        assert [call.estimated for call in calls] == [True, True]


async def test_a_model_tool_with_no_reserve_is_never_sent_under_a_money_budget(runtime):
    model, sent = noting()
    with pytest.raises(af.Refusal) as refused:
        await runtime.run(mapping(model, 1, af.Budget(usd="1")))
    assert refused.value.code == "budget.unreserved"
    vague, vaguely_sent = noting(reserve=lambda: af.Cost(tokens=5))
    run = await runtime.run(mapping(vague, 1, af.Budget(usd="1")))
    assert ending(run) == ("failed", "budget.unreserved")
    assert sent == vaguely_sent == []


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_a_tool_with_a_fixed_price_and_no_reserve_cannot_overspend(runtime, effect):
    paid, sent = noting(effect=effect, cost=CENT)
    run = await runtime.run(mapping(paid, 50, af.Budget(usd="0.03")))
    assert ending(run) == ("failed", "budget.usd")
    assert (len(sent), run.spent.usd) == (3, Decimal("0.03"))


async def test_each_retry_of_a_paid_call_is_paid_for(runtime):
    sent = []
    retry = af.Retry(3, backoff_seconds=0)

    @af.tool(effect="model", reserve=CENT, retry=retry)
    async def flaky():
        sent.append(1)
        raise ConnectionError("reset")

    flow = af.Flow("retries", budget=af.Budget(usd="0.05"))

    @flow.step(tools=[flaky], retry=retry)
    async def work():
        return await flaky()

    run = await runtime.run(flow)
    assert ending(run) == ("failed", "budget.usd")
    assert (len(sent), run.spent.calls, run.spent.usd) == (5, 5, Decimal("0.05"))
    await assert_replays(runtime, run, flow)


async def test_an_error_that_says_nothing_happened_releases_the_reserve(runtime):
    @af.tool(effect="model", reserve=CENT)
    async def overloaded():
        raise af.ToolError("try later")

    flow = af.Flow("free", budget=af.Budget(usd="0.01"))

    @flow.step(tools=[overloaded])
    async def work():
        for _ in range(3):
            with suppress(af.ToolError):
                await overloaded()

    run = await runtime.run(flow)
    assert (run.status, run.spent.calls, run.spent.usd) == ("accepted", 3, 0)


async def test_a_paid_call_that_the_step_gives_up_on_counts_at_its_reserve(runtime):
    scopes, sent = [], []

    @af.tool(effect="model", reserve=CENT, cost=lambda _: af.Cost(usd="0"))
    async def slow(n):
        sent.append(n)
        scopes[-1].cancel()
        await anyio.sleep_forever()

    flow = af.Flow("impatient", budget=af.Budget(usd="0.03"))

    @flow.step(tools=[slow])
    async def work():
        for n in range(10):
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                await slow(n)

    run = await runtime.run(flow)
    assert ending(run) == ("failed", "budget.usd")
    assert (sent, run.spent.usd, run.spent.estimated) == ([0, 1, 2], Decimal("0.03"), True)


async def test_a_step_cannot_catch_exhaustion_and_carry_on(runtime):
    model, sent = noting(reserve=CENT)
    write, written = noting("write", "write")
    flow = af.Flow("stubborn", budget=af.Budget(usd="0.02"))

    @flow.step(tools=[model, write])
    async def work():
        for n in range(5):
            with suppress(BaseException):
                await model(n)
        with suppress(BaseException):
            await write("done anyway")
        return "fine"

    run = await runtime.run(flow)
    assert ending(run) == ("failed", "budget.usd")
    assert (sent, written, dict(run.outputs)) == ([0, 1], [], {})
    await assert_replays(runtime, run, flow)


def nesting(count, budget):
    inner, sent = noting("inner", reserve=CENT)

    @af.tool(effect="model", reserve=af.Cost(usd="0.02"))
    async def outer(item):
        return await inner(item)

    flow = af.Flow("nested", budget=budget)

    @flow.step(tools=[outer, inner])
    async def work(ctx: af.Context):
        return await ctx.map(outer, range(count))

    return flow, sent


async def test_a_paid_call_inside_a_paid_tool_is_charged_as_well(runtime):
    flow, _ = nesting(3, af.Budget(usd="0.09"))
    run = await runtime.run(flow)
    assert (run.status, run.spent.calls, run.spent.usd) == ("accepted", 6, Decimal("0.09"))
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize(
    ("on_exhaustion", "status"), [("fail", "failed"), ("wait", "waiting")], ids=["fail", "wait"]
)
async def test_a_nested_call_never_waits_for_its_own_callers_reserve(
    runtime, on_exhaustion, status
):
    for count in (1, 2, 5):
        flow, sent = nesting(count, af.Budget(usd="0.02", on_exhaustion=on_exhaustion))
        with anyio.fail_after(HANG_SECONDS):
            run = await runtime.run(flow)
        assert (run.status, sent) == (status, [])
        assert run.spent.usd <= Decimal("0.02")
        if run.status.sealed:
            await assert_replays(runtime, run, flow)


async def test_a_call_waiting_for_money_held_by_a_tool_that_waits_for_a_person_pauses(runtime):
    @af.tool(effect="model", reserve=af.Cost(usd="0.02"), cost=lambda _: af.Cost(usd="0"))
    async def agent(ctx: af.Context, item):
        return await ctx.ask(f"May I do {item}?")

    with anyio.fail_after(HANG_SECONDS):
        run = await runtime.run(mapping(agent, 2, af.Budget(usd="0.03")))
    assert run.status == "waiting"
    assert "question" in [request.kind for request in run.waiting_on]


@in_virtual_time
async def test_a_stall_of_the_loop_does_not_cut_a_replay_short(runtime, virtual_time):
    model, _ = noting(reserve=CENT)
    flow, replaying = af.Flow("stalled", budget=af.Budget(usd="0.05")), False

    @flow.step(tools=[model])
    async def fan(ctx: af.Context):
        async def one(item):
            if item == 0:
                await anyio.sleep(0 if replaying else 0.2)
                return await model(item)
            for number in range(1, 6):
                await model(number)
                if replaying and number == 1:
                    virtual_time.jump(1)  # As a long garbage collection would.
                    await anyio.sleep(0.01)

        await ctx.map(one, range(2))

    run = await runtime.run(flow)
    assert ending(run) == ("failed", "budget.usd")
    replaying = True
    await assert_replays(runtime, run, flow)
