"""A write that is asked for while an identical one has yet to return."""

import asyncio
import shlex
import threading

import anyio
import pytest

import affidavit as af
from affidavit.testing import check_recovery
from tests.actors.executors.calls.rigs import (
    Bank,
    answered,
    assert_accepted,
    assert_replays,
    calls_of,
    flow_of,
)
from tests.event_loops import in_virtual_time, on_asyncio


def paying(paid, *, declines=0, **options):
    """A write that takes a second, and is declined the first `declines` times."""
    tries = []

    @af.tool(effect="write", reserve=af.Cost(tokens=10), **options)
    async def pay(cents: int) -> str:
        tries.append(cents)
        number = len(tries)
        await anyio.sleep(1)
        if number <= declines:
            raise af.ToolError("declined")
        paid.append(cents)
        return f"receipt {number}"

    return pay


def side_by_side(pay, amounts=(5, 5), *, then_ask=False):
    async def work(ctx: af.Context):
        results = []

        async def one(cents):
            try:
                results.append(await pay(cents))
            except af.ToolError:
                results.append("declined")

        async with anyio.create_task_group() as group:
            for cents in amounts:
                group.start_soon(one, cents)
        if then_ask:
            await ctx.ask("go on?")
        return sorted(results)

    return flow_of(work, pay)


ANSWERS = pytest.mark.parametrize(
    ("answer", "payments", "results"),
    [("approve", [5, 5], ["receipt 1", "receipt 2"]), ("deny", [5], ["receipt 1", "receipt 1"])],
    ids=["approve", "deny"],
)


@in_virtual_time
async def test_the_second_write_is_held_and_a_person_is_asked(store):
    paid = []
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(side_by_side(paying(paid)))
    [request] = run.waiting_on
    assert (request.kind, request.tool, request.arguments) == ("repeat", "pay", {"cents": 5})
    assert (run.status, paid) == ("waiting", [5])
    assert "second call to pay" in run.reason


@ANSWERS
@in_virtual_time
async def test_an_answer_holds_across_restarts_and_in_replay(store, answer, payments, results):
    paid = []
    flow = side_by_side(paying(paid))
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
    async with af.open_runtime(store) as runtime:
        assert (await runtime.resume(run.id, flow)).waiting_on == run.waiting_on
        await getattr(runtime, answer)(run.id, by="ops")
    async with af.open_runtime(store) as runtime:
        run = await runtime.resume(run.id, flow)
        assert_accepted(run, results)
        await assert_replays(runtime, run, flow)
    assert (paid, run.spent.tokens) == (payments, 10 * len(payments))


@ANSWERS
@pytest.mark.parametrize("going_on", ["resume", "fork"])
@in_virtual_time
async def test_twins_on_record_need_no_asking(store, going_on, answer, payments, results):
    paid = []
    flow = side_by_side(paying(paid), then_ask=True)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        await getattr(runtime, answer)(run.id, by="ops")
        await runtime.resume(run.id, flow)
        run = await getattr(runtime, going_on)(run.id, flow)
        assert [request.kind for request in run.waiting_on] == ["question"]
        run = await answered(runtime, run, flow)
        assert_accepted(run, results)
        await assert_replays(runtime, run, flow)
    assert paid == payments


@pytest.mark.parametrize("approved", [False, True])
@in_virtual_time
async def test_a_fork_asks_again_about_a_repeat_that_was_not_sent(store, approved):
    paid = []
    flow = side_by_side(paying(paid))
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        if approved:
            await runtime.approve(run.id, by="ops")
        fork = await runtime.fork(run.id, flow)
    assert ([request.kind for request in fork.waiting_on], paid) == (["repeat"], [5])


@in_virtual_time
async def test_the_second_write_is_sent_unasked_if_the_first_fails(store):
    paid = []
    flow = side_by_side(paying(paid, declines=1))
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        assert_accepted(run, ["declined", "receipt 2"])
        await assert_replays(runtime, run, flow)
    assert paid == [5]


@in_virtual_time
async def test_each_of_several_repeats_needs_its_own_answer(store):
    paid = []
    flow = side_by_side(paying(paid), (5, 5, 5))
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        for answer in (runtime.approve, runtime.deny):
            await answer(run.id, by="ops", request=run.waiting_on[0].id)
            run = await runtime.resume(run.id, flow)
    assert (run.status, paid) == ("accepted", [5, 5])


@pytest.mark.parametrize(("amounts", "repeatable"), [((5, 5), True), ((5, 6), False)])
@in_virtual_time
async def test_repeatable_or_different_writes_are_not_held(store, amounts, repeatable):
    paid = []
    flow = side_by_side(paying(paid, repeatable=repeatable), amounts)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        assert_accepted(run, ["receipt 1", "receipt 2"])
        await assert_replays(runtime, run, flow)
    assert sorted(paid) == list(amounts)


@pytest.mark.anyio
async def test_repeatable_is_no_part_of_the_plan():
    plans = [await af.plan(side_by_side(paying([], repeatable=on))) for on in (False, True)]
    assert plans[0].fingerprint == plans[1].fingerprint


@in_virtual_time
async def test_a_dry_run_warns_of_the_repeat_and_asks_nobody(store):
    paid = []

    async def simulate():
        await anyio.sleep(1)
        return "simulated"

    flow = side_by_side(paying(paid, simulate=simulate))
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow, mode="dry-run")
    assert any("pay" in warning for warning in run.warnings), run.warnings
    assert (run.status, run.outputs["work"], paid) == ("non_certifiable", ["simulated"] * 2, [])


def instant(paid):
    @af.tool(effect="write", reserve=af.Cost(tokens=10))
    async def pay(cents: int) -> str:
        paid.append(cents)
        return f"receipt {len(paid)}"

    return pay


@pytest.mark.anyio
@ANSWERS
async def test_the_calls_view_agrees_with_the_trace(runtime, answer, payments, results):
    flow = side_by_side(instant([]))
    query = "SELECT status, dispatches, coalesce(tokens, 0) FROM calls ORDER BY seq"
    run = await runtime.run(flow)
    assert (await runtime.sql(query)).rows == (("returned", 1, 10), ("requested", 0, 0))
    await getattr(runtime, answer)(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    sends = len(payments) - 1
    assert (await runtime.sql(query)).rows == (("returned", 1, 10), ("returned", sends, 10 * sends))
    traced = [(call.status, call.result) for call in await calls_of(runtime, run)]
    assert traced == [("returned", result) for result in results]


@pytest.mark.anyio
@ANSWERS
async def test_check_recovery_answers_a_repeat(answer, payments, results):
    paid = []
    report = await check_recovery(
        side_by_side(instant(paid)),
        {},
        reset=paid.clear,
        world=lambda: list(paid),
        outcome=lambda run: run.status,
        answer=lambda request: answer == "approve",
        resolve=True,
    )
    assert report.undisturbed.outputs["work"] == results
    assert report.crashes and not any(crash.problems for crash in report.crashes)


async def with_shield(call):
    await asyncio.wait_for(asyncio.shield(call), 0.01)


async def with_wait(call):
    await asyncio.wait([call], timeout=0.01)
    raise TimeoutError


async def with_as_completed(call):
    await next(iter(asyncio.as_completed([call], timeout=0.01)))


@on_asyncio
@pytest.mark.parametrize("giving_up", [with_shield, with_wait, with_as_completed])
@in_virtual_time
async def test_a_retry_after_a_timeout_that_cancels_nothing_is_a_repeat(runtime, giving_up):
    bank = Bank()
    pay = bank.tool()

    async def work():
        first = asyncio.create_task(pay(5))
        await bank.reached.wait()
        try:
            await giving_up(first)
        except TimeoutError:
            asyncio.get_running_loop().call_later(0.05, bank.release.set)
            return await pay(5)

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    assert [request.kind for request in run.waiting_on] == ["repeat"]
    await runtime.deny(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert_accepted(run, "receipt 1")
    assert bank.paid == [5]
    await assert_replays(runtime, run, flow)


@pytest.mark.anyio
@on_asyncio
async def test_a_retry_after_a_timeout_around_to_thread_is_a_repeat(runtime):
    paid, reached, release = [], threading.Event(), threading.Event()

    def release_when_asked_again(cents):
        # The loop takes up the second call in this same turn, before the first can return.
        if reached.is_set():
            release.set()
        return cents

    @af.tool(effect="write", identity=release_when_asked_again)
    def pay(cents: int) -> str:
        paid.append(cents)
        reached.set()
        release.wait(20)
        return "receipt"

    async def work():
        first = asyncio.create_task(asyncio.to_thread(pay, 5))
        await asyncio.to_thread(reached.wait, 20)
        try:
            return await asyncio.wait_for(first, 0.01)
        except TimeoutError:
            return await asyncio.to_thread(pay, 5)

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    assert [request.kind for request in run.waiting_on] == ["repeat"]
    await runtime.deny(run.id, by="ops")
    assert_accepted(await runtime.resume(run.id, flow), "receipt")
    assert paid == [5]


TWICE = """
import asyncio
import affidavit as af

@af.tool(effect="write")
async def pay(cents: int) -> str:
    with open("paid.txt", "a") as file:
        file.write("x")
    return "receipt"

flow = af.Flow("twice")

@flow.step(tools=[pay])
async def work() -> list[str]:
    return await asyncio.gather(pay(5), pay(5))
"""


@pytest.mark.parametrize(("answer", "paid"), [("approve", "xx"), ("deny", "x")])
def test_the_commands_that_the_cli_offers_settle_a_repeat(cli, write_flow, tmp_path, answer, paid):
    write_flow(TWICE)
    _, printed = cli("run", "flow.py")
    assert "deny gives it the first one's result" in " ".join(printed.split())
    offered = [
        shlex.split(row)[1:] for row in printed.splitlines() if row.startswith("  affidavit")
    ]
    commands = {arguments[0]: arguments for arguments in offered}
    assert cli(*commands[answer])[0] == 0
    assert cli(*commands["resume"])[0] == 0
    assert cli("replay", "last")[0] == 0
    assert (tmp_path / "paid.txt").read_text() == paid
