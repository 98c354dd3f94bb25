"""An experiment over many runs: its budget, going on after a stop, and what it leaves behind."""

from datetime import timedelta
from decimal import Decimal

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.host.runtime.experiments.desk import BUDGET, Desk, look, pay

pytestmark = pytest.mark.anyio


async def recorded(runtime, count, **options):
    """Each makes three model calls, at a cent apiece."""
    desk = Desk(look(), pay(5))
    return [await desk.run(runtime, **options) for _ in range(count)]


async def test_the_report_has_both_costs_and_groups_the_changes(runtime):
    runs, seen = await recorded(runtime, 4), []
    report = await runtime.experiment(
        Desk(look(), look(), pay(6)).flow, budget=BUDGET, progress=lambda *told: seen.append(told)
    )
    assert [run.run_id for run in report.runs] == [run.id for run in reversed(runs)]
    assert [told[1:] for told in seen] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    [group] = report.groups
    assert (group.place, group.outcome, len(group.run_ids)) == ("pay at $.amount", "changed", 4)
    assert (report.then.calls, report.then.tokens, report.then.usd) == (12, 120, Decimal("0.12"))
    assert (report.now.calls, report.stopped_early, report.spent.usd) == (12, 4, Decimal("0.36"))
    assert await runtime.experiment_report(report.id) == report


async def test_the_cost_now_is_that_of_each_runs_first_sample(runtime):
    await recorded(runtime, 2)
    desk = Desk(look(), look(), pay(5), pay(6), pay={"simulate": lambda: "as if"})
    report = await runtime.experiment(desk.flow, budget=BUDGET)
    costs = [(usage.tokens, usage.usd) for usage in (report.then, report.now, report.spent)]
    assert costs == [(60, Decimal("0.06")), (100, Decimal("0.10")), (300, Decimal("0.30"))]


@in_virtual_time
async def test_since_and_until_choose_the_runs_that_are_tried(runtime):
    runs = []
    for _ in range(3):
        runs += await recorded(runtime, 1)
        await anyio.sleep(60)
    since, until = (run.started_at + timedelta(seconds=30) for run in runs[:2])
    assert (await Desk(look(), pay(5)).tried(runtime, since=since, until=until)).run_id == runs[
        1
    ].id


@pytest.mark.parametrize("limit", [{"usd": "0.10"}, {"tokens": 100}, {"calls": 9}])
async def test_it_stays_within_its_budget_and_goes_on_without_paying_again(runtime, limit):
    await recorded(runtime, 6)
    desk = Desk(look(), pay(5), prompt="new")
    first = await runtime.experiment(desk.flow, budget=af.Budget(**limit), concurrency=4)
    assert len(desk.sent) == first.spent.calls == 9
    assert first.out_of_budget and first.counts["inconclusive"] >= 3 and first.exit_status() == 3
    assert {run.difference.how for run in first.runs if run.difference} == {"budget"}
    assert await runtime.experiment_report(first.id) == first
    again = await runtime.experiment(desk.flow, budget=af.Budget(**limit), experiment_id=first.id)
    assert (again.counts, len(desk.sent)) == (first.counts, 9)

    await recorded(runtime, 1)
    whole = await runtime.experiment(desk.flow, budget=BUDGET, experiment_id=first.id)
    assert (whole.counts["same"], len(whole.runs), whole.out_of_budget) == (6, 6, False)
    assert len(desk.sent) == whole.spent.calls == 18


async def test_with_no_seconds_left_nothing_is_tried(runtime):
    await recorded(runtime, 1)
    desk = Desk(look(), pay(5))
    run = await desk.tried(runtime, budget=af.Budget(seconds=0))
    assert (run.outcome, run.difference.how, desk.sent) == ("inconclusive", "budget", [])


async def test_cancelled_it_spends_no_more_and_another_runtime_goes_on(store):
    desk = Desk(look(), lambda: scope.cancel() or pay(5))
    async with af.open_runtime(store) as runtime:
        await recorded(runtime, 3)
        with anyio.CancelScope() as scope:
            await runtime.experiment(desk.flow, budget=BUDGET, experiment_id="x", concurrency=1)
        assert (await runtime.wait("x.1.1")).status == "interrupted"
        assert len(desk.sent) == 2
        assert await runtime.resume_all([desk.flow]) == {}
        with pytest.raises(af.Refusal, match="Go on with its experiment"):
            await runtime.resume("x.1.1", desk.flow)
    async with af.open_runtime(store) as runtime:
        report = await runtime.experiment(desk.flow, budget=BUDGET, experiment_id="x")
    assert (report.counts["same"], len(desk.sent), report.spent.calls) == (3, 9, 9)


@pytest.mark.parametrize("calls", [1, 3], ids=["in its first sample", "after it"])
async def test_it_does_not_go_on_with_a_prompt_that_no_plan_shows_the_edit_of(runtime, calls):
    await recorded(runtime, 2)
    options = {"experiment_id": "x", "concurrency": 1}
    first, edited = Desk(look(), pay(5), prompt="new"), Desk(look(), pay(6), prompt="newer")
    await runtime.experiment(first.flow, budget=af.Budget(calls=calls), **options)
    with pytest.raises(af.Refusal, match="no longer makes the calls"):
        await runtime.experiment(edited.flow, budget=BUDGET, **options)
    report = await runtime.experiment(first.flow, budget=BUDGET, **options)
    assert (report.counts["same"], len(first.sent), edited.sent) == (2, 6, [])


async def test_one_that_has_finished_never_stands_for_a_later_version(runtime):
    await recorded(runtime, 1)
    assert (await Desk(look(), pay(5)).tried(runtime, experiment_id="x")).outcome == "same"
    with pytest.raises(af.Refusal, match="has finished"):
        await Desk(look(), pay(6)).tried(runtime, experiment_id="x")


async def test_an_outage_says_nothing_of_the_flow_and_its_sample_is_made_anew(runtime):
    errors = [ConnectionError("429")]

    def move():
        if errors:
            raise errors.pop()
        return pay(5)

    await recorded(runtime, 1)
    desk = Desk(look(), move)
    run = await desk.tried(runtime, experiment_id="x")
    assert (run.outcome, len(run.samples)) == ("inconclusive", 1)
    assert "429" in run.difference.message
    assert (await runtime.experiment_report("x")).runs == (run,)
    report = await runtime.experiment(desk.flow, budget=BUDGET, experiment_id="x")
    assert (report.counts["same"], report.spent.calls, report.now.calls) == (1, 5, 3)
    assert await runtime.experiment_report("x") == report


@pytest.mark.parametrize(("amount", "outcome"), [(6, "changed"), (99, "worse")])
async def test_what_a_sample_did_before_an_outage_counts(runtime, amount, outcome):
    def fail():
        raise ConnectionError("429")

    def small(call, earlier) -> bool:
        return call.arguments["amount"] < 50

    await recorded(runtime, 1)
    desk = Desk(look(), pay(amount), fail, guard=small, pay={"simulate": lambda: "as if"})
    run = await desk.tried(runtime)
    assert (run.outcome, run.difference.name) == (outcome, "pay" if amount == 6 else "small")
    assert "429" in run.changes[-1].message


async def test_a_write_that_answers_an_outage_is_no_change(runtime):
    def fail():
        raise af.ToolError("429")

    await recorded(runtime, 1)
    desk, flow = Desk(fail, pay={"simulate": lambda: "as if"}), af.Flow("desk")

    @flow.step(tools=desk.tools)
    async def agent(ctx: af.Context):
        try:
            await ctx.call("model", prompt="new", heard=[])
        except af.ToolError:
            await ctx.call("pay", amount=1)

    report = await runtime.experiment(flow, budget=BUDGET)
    assert [change.kind for change in report.runs[0].changes] == ["gap"]


@pytest.mark.parametrize("how", ["quota", "cancel"])
async def test_a_run_that_was_stopped_from_outside_blames_no_flow(runtime, how):
    waits = "wait" if how == "cancel" else "fail"
    await runtime.set_quota(af.Quota("each", calls=2, per="who", on_exhaustion=waits), by="ops")
    [run] = await recorded(runtime, 1)
    assert (await runtime.cancel(run.id)).status == ("failed" if how == "quota" else "cancelled")
    tried = await Desk(look(), pay(5)).tried(runtime)
    assert tried.outcome == "inconclusive" and "may or may not" in tried.difference.message


async def test_one_experiment_runs_in_one_place_at_a_time(runtime, store):
    await recorded(runtime, 1)
    refused = []

    async def inputs(trace):
        async with af.open_runtime(store) as other:
            for each in (runtime, other):
                with pytest.raises(af.Refusal) as busy:
                    await each.experiment(desk.flow, budget=BUDGET, experiment_id="x")
                refused.append(busy.value.code)
        return {}

    desk = Desk(look(), pay(5))
    run = await desk.tried(runtime, experiment_id="x", inputs=inputs)
    assert (run.outcome, refused) == ("same", ["run.busy"] * 2)


async def test_samples_are_no_runs_and_only_their_fresh_calls_are_charged(runtime):
    [source] = await recorded(runtime, 1, labels={"customer": "c"})
    await runtime.set_quota(af.Quota("all", calls=3), by="ops")
    desk = Desk(look(), pay(5))
    assert (await desk.tried(runtime)).outcome == "same"
    assert [run.id for run in await runtime.runs()] == [source.id]
    assert await runtime.replays(source.id) == []
    by_tool = {group.key: group.calls for group in (await runtime.spending(by="tool")).groups}
    assert by_tool == {"model": 6, "look": 1, "pay": 1}
    by_customer = (await runtime.spending(by="label:customer")).groups
    assert {group.key: group.calls for group in by_customer} == {"c": 5, None: 3}
    found = await runtime.sql("SELECT tool, count(*) FROM charges WHERE executed GROUP BY tool")
    assert dict(found.rows) == by_tool
    assert len((await runtime.sql("FROM runs")).rows) == 1

    stopped = await desk.tried(runtime, experiment_id="x")
    assert stopped.outcome == "inconclusive" and "all" in stopped.difference.message
    await runtime.remove_quota("all", by="ops")
    assert (await desk.tried(runtime, experiment_id="x")).outcome == "same"
    assert (await runtime.audit()).ok


@pytest.mark.parametrize("scope", [{"per": "customer"}, {"where": {"customer": "c"}}])
async def test_a_quota_with_per_or_where_neither_stops_nor_counts_a_sample(runtime, scope):
    labels = {"customer": "c"}
    await recorded(runtime, 1, labels=labels)
    await runtime.set_quota(af.Quota("some", calls=1, **scope), by="ops")
    assert (await Desk(look(), pay(5)).tried(runtime)).outcome == "same"
    [report] = await runtime.quotas()
    assert sum(use.calls for use in report.use) == 0


async def test_erasing_a_run_erases_its_samples_even_the_open_ones(runtime):
    [source] = await recorded(runtime, 1)
    desk = Desk(look(), pay(5, note="for Ann"))
    ids = [
        sample.id
        for calls in (1, 9)
        for sample in (await desk.tried(runtime, budget=af.Budget(calls=calls))).samples
    ]
    assert "for Ann" in repr(await runtime.trace(ids[-1]))
    assert set((await runtime.erase(run_id=source.id, by="ops")).runs) == {source.id, *ids}
    assert "for Ann" not in repr(await runtime.trace(ids[-1]))


async def test_inputs_can_carry_the_new_prompt_while_the_baseline_keeps_the_old(runtime):
    @af.tool(effect="write")
    async def post(text: str) -> str:
        return text

    flow = af.Flow("poster")

    @flow.step(tools=[post])
    async def agent(prompt: str):
        return await post(prompt)

    await runtime.run(flow, {"prompt": "old"})
    report = await runtime.experiment(
        flow, budget=BUDGET, baseline=flow, inputs=lambda t: {"prompt": t.inputs["prompt"] + "er"}
    )
    assert (report.counts["changed"], report.runs[0].difference.now) == (1, {"text": "older"})
    [run] = (await runtime.experiment(flow, budget=BUDGET, inputs=lambda _: {})).runs
    assert run.outcome == "inconclusive" and "input.missing" in run.difference.message


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"budget": 5}, "budget.invalid"),
        ({"budget": af.Budget(steps=5)}, "budget.invalid"),
        ({"fresh": ["pay"]}, "replay.write"),
        ({"fresh": ["modle"]}, "tool.unknown"),
        ({"may_differ": "tool:pey.arguments.note"}, "tool.unknown"),
        ({"may_differ": "tool:pay.note"}, "option.invalid"),
        ({"may_differ": "pay.note"}, "option.invalid"),
        ({"samples": 0}, "option.invalid"),
        ({"inputs": {}}, "option.invalid"),
        ({"baseline": "old.py"}, "flow.invalid"),
        ({"experiment_id": "a run"}, "run.conflict"),
        ({"experiment_id": "begun", "samples": 2}, "run.conflict"),
    ],
)
async def test_a_mistake_is_refused_before_anything_is_spent(runtime, options, code):
    desk = Desk(look(), pay(5))
    await recorded(runtime, 1, run_id="a run")
    await runtime.experiment(desk.flow, budget=af.Budget(seconds=0), experiment_id="begun")
    with pytest.raises(af.Refusal) as refused:
        await desk.tried(runtime, **options)
    assert (refused.value.code, desk.sent) == (code, [])


@pytest.mark.parametrize("reserve", [None, lambda: af.Cost(tokens=5)])
async def test_a_call_that_money_cannot_bound_ends_the_experiment(runtime, reserve):
    sent = []

    @af.tool(effect="model", reserve=reserve)
    async def model() -> str:
        sent.append("model")
        return "hello"

    flow = af.Flow("unpriced")

    @flow.step(tools=[model])
    async def agent():
        return await model()

    await runtime.run(flow)
    with pytest.raises(af.Refusal) as refused:
        await runtime.experiment(flow, budget=BUDGET)
    assert (refused.value.code, sent) == ("budget.unreserved", ["model"])


async def test_a_sample_that_someone_cancels_is_not_the_same(runtime):
    await recorded(runtime, 1)
    desk = Desk(look(), pay(5), pay(6))
    await desk.tried(runtime, budget=af.Budget(calls=2), experiment_id="x")
    await runtime.cancel("x.1.1")
    assert (await runtime.experiment_report("x")).counts["inconclusive"] == 1
