"""People, signals, clocks and sessions in an experiment."""

import anyio
import pytest

import affidavit as af
from tests.host.runtime.experiments.desk import BUDGET, Desk, ask, changes, heard, look, mail, pay

pytestmark = pytest.mark.anyio
APPROVED = {"pay": {"approval": True}}


async def answered(runtime, desk, *answers):
    run = await desk.run(runtime)
    for answer in answers:
        await runtime.answer(run.id, answer, by="ann", request=run.waiting_on[0].id)
        run = await runtime.resume(run.id, desk.flow)
    return run


async def test_questions_are_answered_in_order_however_worded(runtime):
    await answered(runtime, Desk(ask("Name?"), ask("Sure?"), pay(5)), "Ann", "yes")
    run = await Desk(ask("Who are you?"), ask("OK?"), pay(5)).tried(runtime)
    assert (run.outcome, await heard(runtime, run)) == ("same", ["Ann", "yes", "paid 5"])


@pytest.mark.parametrize(
    "plan", [[ask("Sure?"), ask("Really?", timeout=0)], [ask("Sure?", choices=["ja", "nein"])]]
)
async def test_a_question_that_the_run_cannot_answer_goes_to_no_one(runtime, plan):
    await answered(runtime, Desk(ask("Sure?"), pay(5)), "yes")
    run = await Desk(*plan, pay(5)).tried(runtime)
    assert (run.outcome, changes(run)) == ("inconclusive", [("gap", "record", "ctx.ask")])
    assert await runtime.requests() == []


async def test_signals_and_timeouts_come_as_they_did_and_no_sleep_is_waited_for(runtime):
    wait = [["ctx.receive", {"name": "go", "timeout": 0}]] * 2
    desk = Desk(ask("Ready?"), *wait)
    run = await desk.run(runtime)
    await runtime.signal(run.id, "go", 7)
    await runtime.answer(run.id, "yes", by="ann")
    expected = (await runtime.resume(run.id, desk.flow)).outputs["agent"]
    assert expected[1] == 7 and expected[2].startswith("TimeoutError")
    tried = await Desk(ask("Set?"), *wait, ["ctx.sleep", {"seconds": 3600}]).tried(runtime)
    assert await heard(runtime, tried) == [*expected, None]


async def test_a_wait_that_lost_a_race_loses_it_again(runtime):
    flow = af.Flow("race")

    @flow.step
    async def agent(ctx: af.Context):
        won = []

        async def enter(name, wait, *arguments):
            await wait(*arguments)
            won.append(name)
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(enter, "sleep", ctx.sleep, 3600)
            tasks.start_soon(enter, "no", ctx.receive, "no")
            tasks.start_soon(enter, "yes", ctx.receive, "yes")
        return won

    run = await runtime.run(flow)
    await runtime.signal(run.id, "yes", 1)
    assert (await runtime.resume(run.id, flow)).outputs["agent"] == ["yes"]
    [tried] = (await runtime.experiment(flow, budget=BUDGET)).runs
    assert (tried.outcome, await heard(runtime, tried)) == ("same", ["yes"])


async def test_approvals_denials_and_edits_are_as_they_were(runtime):
    def at_most_20(agent: af.Calls):
        return all(call.arguments["amount"] <= 20 for call in agent if call.tool == "pay")

    desk = Desk(pay(1), pay(2), pay(30), check=at_most_20, **APPROVED)
    run = await desk.run(runtime)
    await runtime.approve(run.id, by="ann")
    [request] = (await runtime.resume(run.id, desk.flow)).waiting_on
    await runtime.deny(run.id, by="ann", reason="no", request=request.id)
    [request] = (await runtime.resume(run.id, desk.flow)).waiting_on
    await runtime.approve(run.id, by="ann", arguments={"amount": 3}, request=request.id)
    run = await runtime.resume(run.id, desk.flow)
    assert (run.status, run.outputs["agent"][::2]) == ("accepted", ["paid 1", "paid 3"])
    tried = await desk.tried(runtime)
    assert (tried.outcome, await heard(runtime, tried)) == ("same", run.outputs["agent"])
    unasked = await Desk(pay(1), pay(2), pay(30)).tried(runtime)
    assert (unasked.outcome, unasked.difference.now["amount"]) == ("changed", 2)


async def test_a_run_that_was_cancelled_while_it_waited_is_the_same_up_to_there(runtime):
    desk = Desk(mail("hello"), pay(5), mail("bye"), **APPROVED)
    await runtime.cancel((await desk.run(runtime)).id)
    assert (await desk.tried(runtime)).outcome == "same"
    assert (await Desk(mail("hello"), pay(6), **APPROVED).tried(runtime)).outcome == "changed"
    assert (await Desk(pay(5), **APPROVED).tried(runtime)).outcome == "inconclusive"


async def test_a_fresh_read_that_needs_approval_is_sent_only_if_it_had_it(runtime):
    seen = []

    @af.tool(effect="read", approval=True)
    async def peek(file: str) -> str:
        seen.append(file)
        return file

    def flow_of(file):
        flow = af.Flow("files")

        @flow.step(tools=[peek])
        async def agent():
            return await peek(file)

        return flow

    run = await runtime.run(flow_of("a"))
    await runtime.approve(run.id, by="ann")
    await runtime.resume(run.id, flow_of("a"))
    for file, outcome in (("a", "same"), ("b", "inconclusive")):
        report = await runtime.experiment(flow_of(file), budget=BUDGET, fresh="read")
        assert report.counts[outcome] == 1
    assert seen == ["a", "a"]


async def test_a_once_per_key_is_neither_taken_nor_reused(runtime):
    once = {"pay": {"once_per": lambda amount: amount, "simulate": lambda: "as if"}}
    await Desk(pay(5), **once).run(runtime)
    assert (
        await Desk(pay(5), look(), **once).tried(runtime, fresh=["model", "look"])
    ).changes == ()
    desk = Desk(pay(6), **once)
    assert (await desk.tried(runtime)).outcome == "changed"
    assert (await desk.run(runtime)).outputs["agent"] == ["paid 6"]


async def test_a_sample_reads_its_session_as_it_was_and_leaves_it_alone(runtime):
    def flow_of(last, suffix):
        flow = af.Flow("chat")

        @flow.step
        async def agent(said: str, ctx: af.Context):
            before = await ctx.session.items(last=last)
            await ctx.session.append(said + suffix)
            return [before, await ctx.session.items(last=1)]

        return flow

    for said in "abcd":
        await runtime.run(flow_of(1, ""), {"said": said}, session="s", run_id=said)
    [run] = (await runtime.experiment(flow_of(None, "!"), budget=BUDGET, run_ids=["c"])).runs
    assert (run.outcome, await heard(runtime, run)) == ("same", [["a", "b"], ["c!"]])
    later = await runtime.run(flow_of(None, ""), {"said": "e"}, session="s")
    assert later.outputs["agent"][0] == list("abcd")
