"""Deadlines, parking at rest, and races between waits, which have one winner however late."""

import asyncio
import gc
import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time, on_asyncio

HOUR = 3600


async def in_a_task_group(**rivals):
    winners = []
    async with anyio.create_task_group() as tasks:

        async def enter(name):
            await rivals[name]()
            winners.append(name)
            tasks.cancel_scope.cancel()

        for name in rivals:
            tasks.start_soon(enter, name)
    return winners


async def with_asyncio_wait(**rivals):
    tasks = {asyncio.ensure_future(rival()): name for name, rival in rivals.items()}
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return [tasks[task] for task in done]


def racing(race, paid):
    @af.tool(effect="write", approval=True)
    async def refund() -> None:
        await anyio.sleep(2 * HOUR)
        paid.append(1)

    flow = af.Flow("race")

    @flow.step(tools=[refund])
    async def first(ctx: af.Context) -> list[str]:
        winners = await race(
            approval=refund,
            answer=lambda: ctx.ask("Well?"),
            signal=lambda: ctx.receive("stop"),
            sleep=lambda: ctx.sleep(HOUR),
        )
        await ctx.receive("end")
        return winners

    return flow


async def check_race(runtime, race, order):
    paid = []
    flow = racing(race, paid)
    run = await runtime.run(flow, {})
    ids = {request.kind: request.id for request in run.waiting_on}
    assert set(ids) == {"approval", "question", "signal"}
    assert timedelta(minutes=59) < run.due_at - run.started_at < timedelta(minutes=61)
    meet = {
        "approval": lambda: runtime.approve(run.id, by="ann", request=ids["approval"]),
        "answer": lambda: runtime.answer(run.id, "yes", by="ann", request=ids["question"]),
        "signal": lambda: runtime.signal(run.id, "stop"),
        "sleep": lambda: anyio.sleep(HOUR),
    }
    for name in order.split():
        await anyio.sleep(1)
        await meet[name]()
    run = await runtime.resume(run.id, flow)
    assert [request.arguments for request in run.waiting_on] == [{"name": "end"}]
    await runtime.signal(run.id, "end")
    winner = order.split()[0]
    assert (await runtime.resume(run.id, flow)).outputs == {"first": [winner]}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (await runtime.fork(run.id, flow)).outputs == {"first": [winner]}
    assert len(paid) == (winner == "approval")


ORDERS = [
    "sleep approval answer signal",
    "approval sleep signal answer",
    *(
        pytest.param(order, marks=pytest.mark.slow)
        for order in ("signal answer approval sleep", "answer approval", "sleep")
    ),
]


@in_virtual_time
@pytest.mark.parametrize("order", ORDERS)
async def test_the_wait_that_was_met_first_wins_in_a_task_group(runtime, order):
    await check_race(runtime, in_a_task_group, order)


@on_asyncio
@in_virtual_time
@pytest.mark.parametrize("order", ORDERS)
async def test_the_wait_that_was_met_first_wins_in_asyncio_wait(runtime, order, caplog):
    await check_race(runtime, with_asyncio_wait, order)
    gc.collect(1)
    assert not [record for record in caplog.records if record.name == "asyncio"]


@on_asyncio
@in_virtual_time
@pytest.mark.parametrize("order", ["abc", "cba"])
async def test_of_waits_that_are_met_at_the_same_moment_the_first_asked_wins(runtime, order):
    flow = af.Flow("tied")

    @flow.step
    async def step(ctx: af.Context) -> list[str]:
        async def listen(name):
            with suppress(TimeoutError):
                await ctx.receive(name, timeout=HOUR)

        return await with_asyncio_wait(**{name: partial(listen, name) for name in order})

    run = await runtime.run(flow)
    assert len({request.expires_at for request in run.waiting_on}) == 1
    await anyio.sleep(2 * HOUR)
    assert (await runtime.resume(run.id, flow)).outputs == {"step": [order[0]]}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@on_asyncio
@pytest.mark.parametrize("holds_the_loop", [True, False])
async def test_a_sleep_that_ends_while_the_winner_is_busy_has_lost(runtime, holds_the_loop):
    flow, slept = af.Flow("stalled"), []

    @flow.step
    async def step(ctx: af.Context) -> list[str]:
        async def timer():
            await ctx.sleep_until(ctx.now())
            time.sleep(0.3) if holds_the_loop else await asyncio.sleep(0.3)
            for _ in range(20):  # As a framework passes an outcome up through its tasks.
                await asyncio.sleep(0)

        async def sleep():
            await ctx.sleep(0.2)
            slept.append(1)

        return await with_asyncio_wait(timer=timer, sleep=sleep)

    run = await runtime.run(flow, {})
    calls = {call.tool: call.status for call in (await runtime.trace(run.id)).steps[0].calls}
    assert (run.outputs, slept) == ({"step": ["timer"]}, [])
    assert calls.get("ctx.sleep") != "returned"


@in_virtual_time
@pytest.mark.parametrize("answer", ["approve", "deny"])
async def test_an_answer_that_comes_while_a_guard_runs_waits_for_its_turn(runtime, answer):
    paid, flow, judging, answered = [], af.Flow("guarded"), anyio.Event(), anyio.Event()
    passes = []

    @af.tool(effect="write", approval=True)
    async def refund() -> None:
        paid.append(1)

    @flow.step(tools=[refund])
    async def step(ctx: af.Context) -> list[str]:
        passes.append(1)
        return await in_a_task_group(approval=refund, signal=lambda: ctx.receive("stop"))

    @flow.guard(tools=[refund])
    async def slowly(call, calls) -> bool:
        if len(passes) == 2:
            judging.set()
            await answered.wait()
        return True

    run = await runtime.run(flow, {})
    await runtime.signal(run.id, "stop")
    await anyio.sleep(1)
    await runtime.start_resume(run.id, flow)
    await judging.wait()
    await getattr(runtime, answer)(run.id, by="ann")
    answered.set()
    assert (await runtime.wait(run.id)).outputs == {"step": ["signal"]}
    assert not paid


@in_virtual_time
async def test_a_signal_that_lost_a_race_is_still_there(runtime):
    flow = af.Flow("lost")

    seen = []

    @flow.step(retry=2)
    async def step(ctx: af.Context) -> list:
        won = await in_a_task_group(a=lambda: ctx.receive("a"), b=lambda: ctx.receive("b"))
        seen.append([*won, await ctx.receive("a")])
        if len(seen) == 1:
            raise ValueError("once")
        return seen[-1]

    run = await runtime.run(flow, {})
    for name in "ba":
        await anyio.sleep(1)
        await runtime.signal(run.id, name, name.upper())
    assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (await runtime.fork(run.id, flow)).status == "accepted"
    assert seen == [["b", "A"]] * 4


@on_asyncio
@in_virtual_time
@pytest.mark.parametrize("late", ["approval", "answer"])
async def test_a_step_may_return_as_soon_as_it_has_cancelled_the_loser(runtime, late):
    paid, flow = [], af.Flow("hasty")

    @af.tool(effect="write", approval=True)
    async def refund() -> None:
        paid.append(1)

    @flow.step(tools=[refund])
    async def step(ctx: af.Context) -> list[str]:
        person = refund if late == "approval" else lambda: ctx.ask("Well?")
        return await with_asyncio_wait(person=person, sleep=lambda: ctx.sleep(HOUR))

    run = await runtime.run(flow, {})
    await anyio.sleep(2 * HOUR)
    if late == "approval":
        await runtime.approve(run.id, by="ann")
    else:
        await runtime.answer(run.id, "yes", by="ann")
    assert (await runtime.resume(run.id, flow)).outputs == {"step": ["sleep"]}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (await runtime.fork(run.id, flow)).outputs == {"step": ["sleep"]}
    assert not paid


@in_virtual_time
async def test_reminders_until_an_approval_are_each_sent_once_through_a_retry(runtime):
    sent, flow = [], af.Flow("reminders")

    @af.tool(effect="write", approval=lambda what: what == "refund")
    async def send(what: str) -> None:
        sent.append(what)

    @flow.step(tools=[send], retry=2)
    async def step(ctx: af.Context) -> None:
        rivals = {"paid": lambda: send("refund"), "sleep": lambda: ctx.sleep(HOUR)}
        while await in_a_task_group(**rivals) == ["sleep"]:
            await send("reminder")
        if "failed" not in sent:
            sent.append("failed")
            raise ValueError("once")

    run = await runtime.run(flow, {})
    for _ in range(2):
        await anyio.sleep(HOUR + 1)
        run = await runtime.resume(run.id, flow)
    await runtime.approve(run.id, by="ann", request=run.waiting_on[0].id)
    assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert (await runtime.fork(run.id, flow)).status == "accepted"
    assert sent == ["reminder", "reminder", "refund", "failed"]


@on_asyncio
@in_virtual_time
async def test_a_wait_that_times_out_in_gather_withdraws_the_others(runtime):
    flow = af.Flow("all")

    @flow.step
    async def step(ctx: af.Context) -> list:
        return await asyncio.gather(ctx.ask("Well?"), ctx.receive("paid", timeout=HOUR))

    run = await runtime.run(flow, {})
    await anyio.sleep(2 * HOUR)
    await runtime.signal(run.id, "paid")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.waiting_on) == ("failed", ())
    assert "no signal 'paid' came" in run.failure.message


@in_virtual_time
@pytest.mark.parametrize("in_time", [True, False])
async def test_an_approval_counts_only_before_its_timeout(runtime, in_time):
    @af.tool(effect="write", approval=True, approval_timeout=timedelta(hours=1))
    async def refund() -> str:
        return "paid"

    flow = af.Flow("expiring")

    @flow.step(tools=[refund])
    async def pay() -> str:
        try:
            return await refund()
        except af.Denied as denied:
            return denied.by

    run = await runtime.run(flow, {})
    (request,) = run.waiting_on
    assert run.due_at == request.expires_at == request.created_at + timedelta(hours=1)
    if in_time:
        await runtime.approve(run.id, by="ann")
    await anyio.sleep(HOUR + 1)
    if not in_time:
        with pytest.raises(af.Refusal, match="expired at"):
            await runtime.approve(run.id, by="ann")
    run = (await runtime.resume_all(flow))[run.id]
    assert run.outputs == {"pay": "paid" if in_time else "approval_timeout"}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@in_virtual_time
async def test_timers_and_timeouts_count_from_when_they_were_first_recorded(runtime):
    flow = af.Flow("later")

    @flow.step(budget=af.Budget(seconds=5))
    async def remind(ctx: af.Context) -> str:
        await ctx.sleep_until(ctx.now() + timedelta(hours=1))
        try:
            return await ctx.ask("Still there?", timeout=HOUR)
        except TimeoutError:
            return "gone"

    run = await runtime.run(flow, {})
    for kind in ("timer", "question"):
        await anyio.sleep(HOUR - 10)
        assert await runtime.resume_all(flow) == {}
        assert [r.kind for r in (await runtime.resume(run.id, flow)).waiting_on] == [kind]
        await anyio.sleep(11)
        run = (await runtime.resume_all(flow))[run.id]
    assert run.outputs == {"remind": "gone"}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    events = [event async for event in runtime.follow(run.id)]
    assert [e.body["why"] for e in events if e.kind == "request.withdrawn"] == ["met", "expired"]


@in_virtual_time
async def test_a_deadline_wakes_its_step_while_another_keeps_the_run_going(runtime):
    flow, expired = af.Flow("beside"), anyio.Event()

    @flow.step
    async def listen(ctx: af.Context) -> None:
        with pytest.raises(TimeoutError):
            await ctx.receive("never", timeout=HOUR)
        expired.set()

    @flow.step
    async def busy() -> None:
        await expired.wait()

    assert (await runtime.run(flow, {})).status == "accepted"


@in_virtual_time
@pytest.mark.parametrize("in_a_child", [False, True])
async def test_a_branch_beside_a_wait_goes_on_from_call_to_call(runtime, in_a_child):
    looked, child, flow = [], af.Flow("child"), af.Flow("branches")

    @af.tool(effect="read")
    async def look(page: int) -> None:
        await anyio.sleep(1)
        looked.append(page)

    @child.step
    async def ask(ctx: af.Context) -> None:
        await ctx.ask("Well?")

    @flow.step(tools=[look])
    async def both(ctx: af.Context) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(*((ctx.run, child) if in_a_child else (ctx.ask, "Well?")))
            for page in range(3):
                await look(page)
            await anyio.sleep_forever()

    assert (await runtime.run(flow, {})).status == "waiting"
    assert looked == [0, 1, 2]


@in_virtual_time
async def test_a_branch_that_is_busy_outside_a_call_is_cut_and_goes_on_at_the_next_pass(runtime):
    done, flow = [], af.Flow("busy")

    @flow.step
    async def both(ctx: af.Context) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.ask, "Well?")
            await anyio.sleep(1)
            done.append(True)

    run = await runtime.run(flow)
    await anyio.sleep(HOUR)
    assert (run.status, done) == ("waiting", [])
    await runtime.answer(run.id, "yes", by="ann")
    assert ((await runtime.resume(run.id, flow)).status, done) == ("accepted", [True])


@pytest.mark.anyio
async def test_an_answer_beside_a_signal_and_a_timer_need_not_name_its_request(runtime):
    flow = af.Flow("three")

    @flow.step
    async def first(ctx: af.Context) -> list[str]:
        return await in_a_task_group(
            signal=lambda: ctx.receive("stop"),
            timer=lambda: ctx.sleep_until(ctx.now() + timedelta(days=1)),
            answer=lambda: ctx.ask("Well?"),
        )

    run = await runtime.run(flow)
    assert sorted(request.kind for request in run.waiting_on) == ["question", "signal", "timer"]
    await runtime.answer(run.id, "yes", by="ann")
    assert (await runtime.resume(run.id, flow)).outputs == {"first": ["answer"]}


@pytest.mark.anyio
async def test_a_timer_is_refused_a_time_with_no_zone(runtime):
    flow = af.Flow("naive")

    @flow.step
    async def nap(ctx: af.Context) -> None:
        await ctx.sleep_until(datetime(2099, 1, 1))

    run = await runtime.run(flow)
    assert (run.status, run.failure and run.failure.code) == ("failed", "option.invalid")


@pytest.mark.anyio
async def test_cancelling_a_run_withdraws_its_requests(runtime):
    run = await runtime.run(racing(in_a_task_group, []), {})
    await runtime.cancel(run.id)
    withdrawn = [
        e.body["id"] async for e in runtime.follow(run.id) if e.kind == "request.withdrawn"
    ]
    assert sorted(withdrawn) == sorted(request.id for request in run.waiting_on)


@pytest.mark.parametrize("timeout", [-1, True, "1h", float("nan"), timedelta(days=40_000)])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(af.Refusal, match="approval_timeout="):
        af.tool(effect="write", approval=True, approval_timeout=timeout)
