"""What an experiment makes of one run."""

import anyio
import pytest

import affidavit as af
from tests.host.runtime.experiments.desk import (
    BUDGET,
    Desk,
    changes,
    heard,
    in_turn,
    look,
    mail,
    pay,
)

pytestmark = pytest.mark.anyio


def looks_first(agent: af.Calls):
    tools = [call.tool for call in agent if call.tool != "model"]
    return af.Finding(tools[:1] == ["look"], "it didn't look first")


def small(call, calls):
    return af.Finding(call.arguments["amount"] < 50, "too much")


async def test_another_prompt_with_the_same_writes_is_the_same(runtime):
    source = await Desk(look("a"), look("b"), pay(5)).run(runtime)
    run = await Desk(look("b"), look("a"), look("b"), pay(5), prompt="new").tried(runtime)
    assert (run.run_id, run.outcome, run.changes) == (source.id, "same", ())
    assert (len(run.samples), run.same_requests) == (1, False)


async def test_a_run_whose_requests_did_not_change_tested_nothing_new(runtime):
    desk = Desk(pay(5))
    await desk.run(runtime)
    assert (await runtime.experiment(desk.flow, budget=BUDGET)).same_requests == 1


async def test_a_different_write_is_shown_beside_the_old_and_ends_the_sample(runtime):
    await Desk(look(), pay(5), mail("done"), check=looks_first).run(runtime)
    run = await Desk(look(), pay(50), mail("done"), check=looks_first).tried(runtime)
    assert (run.outcome, changes(run)) == ("changed", [("write", "different", "pay")])
    assert run.difference.paths == ("$.amount",)
    assert run.difference.then == {"amount": 5, "note": ""}
    assert run.difference.now == {"amount": 50, "note": ""}
    assert [sample.outcome for sample in run.samples] == ["changed"] * 3
    [step] = (await runtime.trace(run.samples[0].id)).steps
    assert (step.calls[-1].arguments["amount"], step.calls[-1].status) == (50, "void")


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ([pay(5)], [("write", "missing", "mail")]),
        ([mail("x")], [("write", "missing", "pay")]),
        ([pay(5), pay(5), mail("x")], [("write", "new", "pay")]),
        ([pay(5), mail("x"), mail("y")], [("write", "new", "mail")]),
        ([mail("x"), pay(5)], [("write", "reordered", "mail")]),
        ([mail("y"), pay(6)], [("write", "different", "mail"), ("write", "different", "pay")]),
    ],
)
async def test_a_write_that_is_new_missing_or_moved_is_a_change(runtime, plan, expected):
    await Desk(pay(5), mail("x")).run(runtime)
    run = await Desk(*plan).tried(runtime)
    assert (run.outcome, changes(run)) == ("changed", expected)


async def test_writes_made_side_by_side_have_no_order(runtime):
    @af.tool(effect="write")
    async def put(item: int) -> int:
        return item

    def flow_of(*items):
        flow = af.Flow("many")

        @flow.step(tools=[put])
        async def work():
            async with anyio.create_task_group() as tasks:
                for item in items:
                    tasks.start_soon(put, item)

        return flow

    await runtime.run(flow_of(1, 2, 3))
    assert (await runtime.experiment(flow_of(3, 2, 1), budget=BUDGET)).counts["same"] == 1


async def test_may_differ_covers_the_free_text_of_a_write_and_no_more(runtime):
    await Desk(pay(5, note="Sorry!"), look()).run(runtime)
    free = {"may_differ": ["tool:pay.arguments.note"]}
    reworded = Desk(pay(5, note="Apologies."), look())
    assert (await reworded.tried(runtime)).outcome == "changed"
    run = await reworded.tried(runtime, **free)
    assert (run.outcome, await heard(runtime, run)) == ("same", ["paid 5", 95])
    run = await Desk(pay(6, note="Apologies.")).tried(runtime, **free)
    assert (run.outcome, run.difference.paths) == ("changed", ("$.amount",))


async def test_identity_does_not_hide_an_argument_of_a_write(runtime):
    options = {"pay": {"identity": lambda note: note}}
    await Desk(pay(5), **options).run(runtime)
    assert (await Desk(pay(6), **options).tried(runtime)).outcome == "changed"


async def test_a_read_gets_the_answer_that_followed_as_many_writes(runtime):
    await Desk(look(), pay(5), look(), look("nobody")).run(runtime)
    run = await Desk(look("nobody"), look(), look(), pay(5), look(), look()).tried(runtime)
    refused = "ToolError: no such account"
    assert await heard(runtime, run) == [refused, 100, 100, "paid 5", 95, 95]


async def test_a_read_that_the_run_never_made_is_inconclusive_unless_it_is_fresh(runtime):
    await Desk(look("a"), pay(5), check=looks_first).run(runtime)
    desk = Desk(look("b"), pay(5), check=looks_first)
    run = await desk.tried(runtime)
    assert (run.outcome, changes(run)) == ("inconclusive", [("gap", "record", "look")])
    assert (run.difference.now, len(run.samples)) == ({"account": "b"}, 1)
    assert (await desk.tried(runtime, fresh=["model", "look"])).outcome == "same"
    assert "look" in desk.sent


async def test_simulate_answers_only_the_reads_that_the_run_never_made(runtime):
    @af.tool(effect="read", simulate=lambda item: f"simulated {item}")
    async def price(item: str) -> str:
        return f"real {item}"

    def flow_of(*items):
        flow = af.Flow("prices")

        @flow.step(tools=[price])
        async def agent():
            return [await price(item) for item in items]

        return flow

    await runtime.run(flow_of("pen"))
    [run] = (await runtime.experiment(flow_of("ink", "pen"), budget=BUDGET)).runs
    assert (run.outcome, await heard(runtime, run)) == ("same", ["simulated ink", "real pen"])


async def test_simulate_lets_a_sample_go_on_past_a_new_write(runtime):
    await Desk(look(), pay(5), check=looks_first).run(runtime)
    desk = Desk(pay(6), check=looks_first, pay={"simulate": lambda amount: f"as if {amount}"})
    run = await desk.tried(runtime)
    assert changes(run) == [("write", "different", "pay"), ("rule", "fails", "looks_first")]
    assert (run.outcome, await heard(runtime, run)) == ("worse", ["as if 6"])


async def test_a_check_that_now_fails_is_worse_and_one_that_now_passes_is_better(runtime):
    careful, hasty = (
        Desk(look(), pay(5), check=looks_first),
        Desk(pay(5), look(), check=looks_first),
    )
    good, bad = await careful.run(runtime), await hasty.run(runtime)
    run = await hasty.tried(runtime, run_ids=[good.id])
    assert (run.outcome, run.difference.now) == ("worse", "it didn't look first")
    run = await careful.tried(runtime, run_ids=[bad.id])
    assert (run.outcome, run.difference.then) == ("better", "it didn't look first")
    assert (await hasty.tried(runtime, run_ids=[bad.id])).outcome == "same"


async def test_a_write_that_a_guard_denies_counts_as_the_rule_and_not_as_a_write(runtime):
    good, bad = await Desk(pay(5), guard=small).run(runtime), Desk(pay(70), pay(5), guard=small)
    run = await bad.tried(runtime)
    assert (run.outcome, changes(run)) == ("worse", [("rule", "fails", "small")])
    only = {"run_ids": [(await bad.run(runtime)).id]}
    assert good.id not in only["run_ids"]
    assert (await Desk(pay(80), pay(5), guard=small).tried(runtime, **only)).outcome == "same"
    assert (await Desk(pay(5), guard=small).tried(runtime, **only)).outcome == "better"
    run = await Desk(pay(70), pay(5)).tried(runtime, **only)
    assert (run.outcome, changes(run)) == ("changed", [("write", "different", "pay")])


async def test_runs_that_now_break_one_rule_are_one_group_and_exit_1(runtime):
    ids = {(await Desk(pay(5), guard=small).run(runtime)).id for _ in range(2)}
    report = await runtime.experiment(Desk(pay(70), pay(5), guard=small).flow, budget=BUDGET)
    [group] = report.groups
    assert (group.place, group.outcome, set(group.run_ids)) == ("rule small fails", "worse", ids)
    assert report.exit_status(tolerate=1) == 1


async def test_a_step_that_now_fails_is_worse_and_its_later_writes_are_missing(runtime):
    await Desk(pay(5)).run(runtime)
    run = await Desk(["pay", {"sum": 5}]).tried(runtime)
    assert changes(run) == [("write", "missing", "pay"), ("step", "fails", "agent")]
    assert run.outcome == "worse"


async def test_recorded_calls_use_up_the_flows_own_budget(runtime):
    limit = {"budget": af.Budget(calls=5)}
    await Desk(look(), pay(5), **limit).run(runtime)
    run = await Desk(look(), look(), pay(5), **limit).tried(runtime)
    assert run.outcome == "worse" and "calls budget" in run.difference.message


async def test_samples_that_disagree_are_unstable(runtime):
    await Desk(pay(5)).run(runtime)
    run = await Desk(in_turn(pay(6), pay(5))).tried(runtime)
    assert (run.outcome, [s.outcome for s in run.samples]) == ("unstable", ["changed", "same"])
    assert (await Desk(in_turn(pay(6), pay(7), pay(8))).tried(runtime)).outcome == "changed"
    assert (await Desk(in_turn(pay(6))).tried(runtime, samples=1)).outcome == "changed"


async def test_a_rule_that_fails_in_only_some_samples_is_unstable_and_not_worse(runtime):
    await Desk(look(), pay(5), guard=small).run(runtime)
    run = await Desk(in_turn(pay(70), look()), pay(5), guard=small).tried(runtime)
    assert (run.outcome, [s.outcome for s in run.samples]) == ("unstable", ["worse", "same"])


async def test_a_changed_write_counts_though_the_record_cannot_answer_a_later_read(runtime):
    await Desk(pay(5)).run(runtime)
    run = await Desk(pay(6), look(), pay={"simulate": lambda: "as if"}).tried(runtime)
    assert changes(run) == [("write", "different", "pay"), ("gap", "record", "look")]
    assert run.outcome == "changed"


async def test_a_rule_that_now_passes_is_not_better_if_the_record_then_has_no_answer(runtime):
    def desk(*plan):
        made = Desk(*plan, check=looks_first)

        @af.tool(effect="read")
        async def stock() -> int:
            return 9

        @made.flow.step(tools=[stock])
        async def restock(agent):
            await stock()

        return made

    assert (await desk(pay(5), look()).run(runtime)).status == "rejected"
    run = await desk(look(), pay(5)).tried(runtime)
    assert changes(run) == [("rule", "passes", "looks_first"), ("gap", "record", "stock")]
    assert run.outcome == "inconclusive"


async def test_a_difference_that_the_baseline_has_too_is_unstable(runtime):
    old = Desk(pay(5))
    await old.run(runtime)
    report = await runtime.experiment(Desk(pay(6)).flow, budget=BUDGET, baseline=old.flow)
    assert report.counts["changed"] == 1 and report.exit_status() == 1
    assert (report.rates.differing, report.baseline_rates.samples) == (3, 3)
    wobbly = Desk(in_turn(pay(5), pay(7), pay(5)))
    report = await runtime.experiment(Desk(pay(6)).flow, budget=BUDGET, baseline=wobbly.flow)
    assert (report.counts["unstable"], report.baseline_rates.differing) == (1, 1)
    assert (report.exit_status(), report.exit_status(tolerate=1)) == (3, 0)


async def test_a_hidden_steps_values_stay_hidden(runtime):
    hidden = {"step": {"visibility": "secret"}}
    await Desk(look(), pay(12345), **hidden).run(runtime)
    run = await Desk(look(), pay(54321), **hidden).tried(runtime)
    assert run.outcome == "changed"
    assert "12345" not in repr(run.changes) and "54321" not in repr(run.changes)
    run = await Desk(look(), pay(12345)).tried(runtime)
    assert (run.outcome, changes(run)) == ("inconclusive", [("gap", "record", "look")])


async def test_a_write_on_another_object_is_another_write(runtime):
    class Account:
        def __init__(self, id, prompt):
            self.id, self.prompt = id, prompt

        @af.tool(effect="write")
        async def debit(self, amount: int) -> int:
            return amount

    def flow_of(*given):
        flow = af.Flow("bank")

        @flow.step(tools=[Account.debit])
        async def work():
            return await Account(*given).debit(5)

        return flow

    await runtime.run(flow_of("a", "old"))
    for given, paths, outcome in [
        (("a", "old"), (), "same"),
        (("a", "new"), "tool:*.arguments.self", "same"),
        (("b", "old"), "tool:*.arguments.self", "changed"),
        (("a", "new"), (), "changed"),
    ]:
        [run] = (await runtime.experiment(flow_of(*given), budget=BUDGET, may_differ=paths)).runs
        assert run.outcome == outcome
    assert "arguments.self in may_differ" in run.difference.message


@pytest.mark.parametrize(("has_rival", "outcome"), [(False, "inconclusive"), (True, "same")])
async def test_a_model_call_that_the_step_gives_up_says_nothing(runtime, has_rival, outcome):
    began = anyio.Event()

    @af.tool(effect="model")
    async def model(is_slow: bool) -> None:
        if is_slow:
            began.set()
            await anyio.sleep_forever()

    def flow_of(is_slow):
        flow = af.Flow("impatient")

        @flow.step(tools=[model])
        async def agent():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(model, is_slow)
                if is_slow:
                    await began.wait()
                    if has_rival:
                        await model(False)
                    tasks.cancel_scope.cancel()

        return flow

    await runtime.run(flow_of(False))
    assert (await runtime.experiment(flow_of(True), budget=af.Budget())).counts[outcome] == 1


async def test_ids_times_inner_calls_children_and_undos_are_as_in_the_run(runtime):
    sent = []

    @af.tool(effect="write")
    async def unbook(result: str) -> str:
        sent.append("unbook")
        return "gone"

    @af.tool(effect="write")
    async def post(key: str) -> str:
        sent.append("post")
        return key

    @af.tool(effect="write", undo=unbook)
    async def book(key: str) -> str:
        return await post(key)

    child = af.Flow("child")

    @child.step(tools=[book, post])
    async def inner(key: str):
        return await book(key)

    flow = af.Flow("trip")

    @flow.step(tools=[book, post])
    async def outer(ctx: af.Context):
        await ctx.run(child, {"key": f"{ctx.run_id} {ctx.now()} {ctx.uuid()}"})
        await book("second")
        await ctx.undo()

    @flow.check
    def posted_twice(outer: af.Calls):
        return [call.tool for call in outer].count("post") == 2

    assert (await runtime.run(flow)).status == "accepted"
    before = list(sent)
    [run] = (await runtime.experiment(flow, budget=BUDGET)).runs
    assert (run.outcome, run.changes, sent) == ("same", (), before)


async def test_a_recorded_stream_is_given_again(runtime):
    @af.tool(effect="read")
    async def lines(name: str):
        yield "one"
        yield "two"

    flow = af.Flow("streams")

    @flow.step(tools=[lines])
    async def agent():
        return [line async for line in lines("a")]

    await runtime.run(flow)
    [run] = (await runtime.experiment(flow, budget=BUDGET)).runs
    assert await heard(runtime, run) == ["one", "two"]


async def test_an_erased_run_is_inconclusive_and_costs_nothing(runtime):
    desk = Desk(pay(5))
    await runtime.erase(run_id=(await desk.run(runtime)).id, by="ops")
    run = await desk.tried(runtime)
    assert (run.outcome, desk.sent) == ("inconclusive", []) and "erased" in run.difference.message
