"""Timeouts, loops, task groups and handlers that users put around their calls."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

import anyio
import pytest

import affidavit as af
from affidavit.actors.planner.call_gate import CallGate
from tests.event_loops import in_virtual_time, on_asyncio

pytestmark = pytest.mark.anyio


def impatient(pay, cents=5, tries=3):
    async def work():
        for _ in range(tries):
            with anyio.move_on_after(0.2):
                return await pay(cents)
        return "gave up"

    return work


@in_virtual_time
async def test_a_timeout_and_retry_loop_does_not_repeat_a_write(runtime, bank, flow_of, replays):
    pay = bank.tool("hang")
    flow = flow_of(impatient(pay), pay)
    run = await runtime.run(flow)
    assert (run.status, bank.sent) == ("waiting", [5])
    await runtime.resolve(run.id, happened=True, result="seen", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.outputs, bank.sent) == ("accepted", {"work": "seen"}, [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_write_that_the_step_timed_out_is_reconciled(runtime, bank, flow_of, replays):
    pay = bank.tool("hang", reconcile=bank.look_up)
    flow = flow_of(impatient(pay), pay)
    run = await runtime.run(flow)
    assert (run.status, run.outputs, bank.sent) == ("accepted", {"work": "found 5"}, [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_timeout_during_reconcile_does_not_repeat_the_write(runtime, bank, flow_of):
    asked = []

    async def slow_look_up(cents):
        asked.append(cents)
        if len(asked) > 1:
            await anyio.sleep_forever()

    pay = bank.tool("lose", reconcile=slow_look_up)
    flow = flow_of(impatient(pay), pay)
    run = await runtime.run(flow)
    assert run.status == "waiting"
    run = await runtime.resume(run.id, flow)
    assert (run.status, bank.paid) == ("waiting", [5])


@in_virtual_time
async def test_a_write_that_always_outlasts_the_timeout_is_not_sent_for_ever(
    runtime, bank, flow_of
):
    pay = bank.tool(*["stall"] * 15, reconcile=bank.look_up)
    run = await runtime.run(flow_of(impatient(pay, tries=1), pay))
    assert bank.paid == [], f"{run.status} after {len(bank.sent)} sends"


@in_virtual_time
async def test_a_write_given_up_before_it_was_sent_resumes_and_replays(
    runtime, bank, flow_of, replays, carry_on
):
    pay, guarded = bank.tool(), []

    async def work(ctx: af.Context):
        return [await impatient(pay)(), await ctx.ask("Done?")]

    flow = flow_of(work, pay)

    @flow.guard(tools=[pay])
    async def slow_at_first(call, calls):
        guarded.append(call)
        await anyio.sleep(0.25 if len(guarded) == 1 else 0)
        return True

    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, bank.paid) == ("accepted", [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_timeout_cannot_hide_a_divergence(runtime, bank, flow_of, carry_on):
    pay, amounts, tries = bank.tool(), [5, 6], []

    async def work(ctx: af.Context):
        cents = amounts.pop(0)
        while len(tries) < 30:
            tries.append(cents)
            with anyio.move_on_after(0.2):
                await pay(cents)
                break
        else:
            raise TimeoutError
        await ctx.ask("Done?")

    flow = flow_of(work, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, run.failure.code, bank.sent) == ("interrupted", "resume.diverged", [5])


@in_virtual_time
async def test_a_polling_task_cannot_hide_a_divergence(runtime, bank, flow_of, carry_on):
    pay, amounts = bank.tool(), [5, 6]

    @af.tool(effect="read")
    async def progress():
        return "busy"

    async def poll():
        while True:
            await progress()
            await anyio.sleep(0.05)

    async def work(ctx: af.Context):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(poll)
            await pay(amounts.pop(0))
            tasks.cancel_scope.cancel()
        await ctx.ask("Done?")

    flow = flow_of(work, pay, progress)
    run = await runtime.run(flow)
    with anyio.fail_after(8):
        run = await carry_on(runtime, run, flow)
    assert (run.status, bank.sent) == ("interrupted", [5])


@in_virtual_time
async def test_a_read_that_the_step_timed_out_times_out_again(
    runtime, bank, flow_of, replays, carry_on
):
    pay, reads = bank.tool(approval=True), []

    @af.tool(effect="read")
    async def price():
        reads.append(1)
        await anyio.sleep(60 if len(reads) == 1 else 0)
        return 9

    async def work():
        cents = 5
        with anyio.move_on_after(0.2):
            cents = await price()
        return await pay(cents)

    flow = flow_of(work, price, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, bank.paid) == ("accepted", [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_race_has_the_same_winner_on_resume(runtime, bank, flow_of, replays, carry_on):
    pay = bank.tool(approval=True)

    @af.tool(effect="read")
    async def quote(cents: int):
        await anyio.sleep(0.02 if cents == 7 else 60)
        return cents

    async def work():
        quotes = []

        async def enter(cents):
            quotes.append(await quote(cents))
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for cents in (6, 7, 8):
                tasks.start_soon(enter, cents)
        return await pay(quotes[0])

    flow = flow_of(work, quote, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, bank.paid) == ("accepted", [7])
    await replays(runtime, run, flow)


@pytest.mark.parametrize("stop", [{"approval": True}, {}], ids=["approval", "unknown"])
async def test_a_catch_all_handler_cannot_get_past_a_stop(runtime, bank, flow_of, stop):
    pay, other = bank.tool("lose", **stop), bank.tool(name="other")

    async def work():
        for tool in (pay, pay, other):
            with suppress(BaseException), anyio.CancelScope(shield=tool is other):
                await tool(5)
        return "all is well"

    run = await runtime.run(flow_of(work, pay, other))
    assert (run.status, run.outputs, len(run.waiting_on)) == ("waiting", {}, 1)
    assert bank.sent == ([] if stop else [5])


async def test_a_catch_all_in_a_thread_cannot_get_past_a_stop(runtime, flow_of, carry_on, replays):
    paid = []

    @af.tool(effect="write", approval=lambda cents: cents > 1)
    def pay(cents: int):
        paid.append(cents)

    def work():
        for cents in (5, 1):
            with suppress(BaseException):
                pay(cents)
        return "all is well"

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    assert (run.status, run.outputs, paid) == ("waiting", {}, [])
    run = await carry_on(runtime, run, flow)
    assert (run.status, paid) == ("accepted", [5, 1])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_write_cancelled_by_a_failing_sibling_is_unknown(runtime, bank, flow_of, replays):
    pay = bank.tool("hang")

    async def work():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pay, 5)
            await bank.receives(1)
            await anyio.sleep(0.1)
            raise ValueError("sibling")

    flow = flow_of(work, pay, retry=af.Retry(2, backoff_seconds=0))
    run = await runtime.run(flow)
    assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]
    await runtime.resolve(run.id, happened=True, result="seen", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, bank.sent) == ("failed", [5])
    await replays(runtime, run, flow)


@on_asyncio
async def test_gather_cannot_collect_a_stop_as_a_result(runtime, bank, flow_of, replays):
    pay = bank.tool("succeed", "lose")

    async def work():
        for _ in range(3):
            results = await asyncio.gather(pay(1), pay(2), pay(3), return_exceptions=True)
            if all(isinstance(result, str) for result in results):
                return results

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    await runtime.resolve(run.id, happened=True, result="seen", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, sorted(bank.paid)) == ({"work": ["paid 1", "seen", "paid 3"]}, [1, 2, 3])
    await replays(runtime, run, flow)


@on_asyncio
@in_virtual_time
async def test_wait_for_and_a_retry_loop_do_not_repeat_a_write(runtime, bank, flow_of, replays):
    pay = bank.tool("hang", reconcile=bank.look_up)

    async def work():
        for _ in range(3):
            with suppress(TimeoutError):
                return await asyncio.wait_for(pay(5), 0.2)

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    assert (run.outputs, bank.sent) == ({"work": "found 5"}, [5])
    await replays(runtime, run, flow)


@on_asyncio
async def test_a_forgotten_task_cannot_hide_an_unknown_write(runtime, bank, flow_of):
    tasks, returning = [], anyio.Event()

    @af.tool(effect="write")
    async def pay():
        bank.sent.append(5)
        await returning.wait()
        raise ConnectionError

    async def work():
        tasks.append(asyncio.create_task(pay()))
        await bank.receives(1)
        returning.set()

    run = await runtime.run(flow_of(work, pay))
    await asyncio.gather(*tasks, return_exceptions=True)
    assert (run.status, run.outputs) == ("waiting", {})


async def test_a_timeout_while_a_large_receipt_is_read_does_not_repeat_the_write(
    runtime, bank, flow_of, carry_on
):
    receipts = []

    @af.tool(effect="write")
    async def export():
        bank.paid.append(5)
        return "x" * 3_000_000

    async def fetch():
        receipts.append(await export())

    async def work(ctx: af.Context):
        # The second pass cancels the call at each turn of the event loop, until it is too late.
        for turns in range(100 if receipts else 0):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(fetch)
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
            if len(receipts) == 2:
                break
        else:
            await fetch()
        await ctx.ask("Done?")

    flow = flow_of(work, export)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, bank.paid) == ("accepted", [5])


def slow_child(pay):
    child = af.Flow("child")

    @child.step(tools=[pay])
    async def inner():
        paid = await pay(5)
        await anyio.sleep(0.5)
        return paid

    return child


@in_virtual_time
async def test_a_timeout_and_retry_loop_joins_the_child_that_it_left(
    runtime, bank, flow_of, replays
):
    pay = bank.tool()
    child = slow_child(pay)

    async def work(ctx: af.Context):
        while True:
            with anyio.move_on_after(0.2):
                return (await ctx.run(child)).outputs["inner"]

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    assert (run.status, run.outputs, bank.sent) == ("accepted", {"work": "paid 5"}, [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_resent_tool_joins_the_child_of_its_earlier_send(runtime, bank, flow_of):
    pay = bank.tool()
    child = slow_child(pay)

    @af.tool(effect="write", idempotent=True, timeout=0.2, retry=af.Retry(50, backoff_seconds=0))
    async def settle(ctx: af.Context) -> str:
        return (await ctx.run(child)).outputs["inner"]

    async def work():
        return await settle()

    run = await runtime.run(flow_of(work, pay, settle))
    assert (run.status, run.outputs, bank.sent) == ("accepted", {"work": "paid 5"}, [5])


async def test_a_try_that_was_never_sent_approves_no_other_arguments(runtime, flow_of):
    paid = []

    @af.tool(effect="write", identity=lambda order: order, approval=lambda cents: cents > 100)
    async def pay(order: str, cents: int) -> None:
        paid.append(cents)

    async def work():
        # Enough turns of the loop for the intent to be granted, and too few for it to be synced.
        with anyio.CancelScope() as scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(pay, "A", 5)
                while not intended:
                    await anyio.lowlevel.checkpoint()
                scope.cancel()
        await pay("A", 50_000)

    intended = []
    grant = CallGate._grant

    def spy(self, message, **options):
        intended.append(message.call)
        grant(self, message, **options)

    flow = flow_of(work, pay)
    with patch.object(CallGate, "_grant", spy):
        run = await runtime.run(flow)
        assert (run.status, paid) == ("waiting", [])
        assert [request.arguments for request in run.waiting_on] == [
            {"order": "A", "cents": 50_000}
        ]


@pytest.mark.slow
@in_virtual_time
async def test_a_long_timeout_that_left_an_unsent_write_runs_out_again(
    reopen, bank, flow_of, carry_on
):
    pay, confirm = bank.tool(), bank.tool(name="confirm", approval=True)
    slow = True

    async def work():
        with anyio.move_on_after(1):
            await pay(5)
        return await confirm(7)

    flow = flow_of(work, pay, confirm)

    @flow.guard(tools=[pay])
    async def dawdles(call, calls):
        await anyio.sleep(1.2 if slow else 0)
        return True

    async with reopen() as runtime:
        run = await runtime.run(flow)
        slow = False
        run = await carry_on(runtime, run, flow)
    assert (run.status, bank.sent) == ("accepted", [7])
