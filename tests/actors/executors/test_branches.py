"""Steps that do several things at once, of which one fails, waits or is stopped."""

from contextlib import aclosing

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


async def together(*branches):
    async with anyio.create_task_group() as tasks:
        for branch in branches:
            tasks.start_soon(branch)


async def test_a_retry_makes_a_failed_write_anew_past_later_writes_of_an_item_already_begun(
    runtime, bank, flow_of
):
    pay, other = bank.tool("decline"), bank.tool(name="other")
    begun, declined = anyio.Event(), anyio.Event()

    async def item(cents):
        if cents == 5:
            await begun.wait()
            try:
                return await pay(5)
            finally:
                declined.set()
        await other(6)
        begun.set()
        await declined.wait()
        return await af.current().map(other, [7])

    async def work(ctx: af.Context):
        await ctx.map(item, [5, 6])

    run = await runtime.run(flow_of(work, pay, other, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, bank.paid) == ("accepted", [6, 7, 5])


async def test_a_retry_sends_a_dropped_stream_anew_if_no_write_followed_its_last_send(
    runtime, bank, flow_of
):
    pay, sends, faults = bank.tool(), [], [ValueError()]
    opened, paid, heard = anyio.Event(), anyio.Event(), anyio.Event()

    @af.tool(effect="read", retry=af.Retry(2, backoff_seconds=0))
    async def words():
        sends.append(len(sends))
        if sends == [0]:
            opened.set()
            await paid.wait()
            raise ConnectionError
        yield "first"
        if faults or len(sends) == 2:
            await anyio.sleep_forever()

    async def listen():
        async with aclosing(words()) as stream:
            async for _ in stream:
                heard.set()

    async def pay_and_fail():
        await opened.wait()
        await pay(5)
        paid.set()
        await heard.wait()
        if faults:
            raise faults.pop()

    async def work():
        await together(listen, pay_and_fail)

    run = await runtime.run(flow_of(work, words, pay, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, sends, bank.sent) == ("accepted", [0, 1, 2], [5])


@in_virtual_time
async def test_a_replayed_stream_fails_only_after_the_answers_that_came_meanwhile(
    runtime, bank, flow_of, replays
):
    pay, paid = bank.tool(), anyio.Event()

    @af.tool(effect="read")
    async def words():
        yield "first"
        await paid.wait()
        raise ConnectionError

    async def listen():
        async for _ in words():
            pass

    async def pay_later():
        await anyio.sleep(0.05)
        await pay(5)
        paid.set()

    async def work():
        await together(listen, pay_later)

    flow = flow_of(work, words, pay)
    run = await runtime.run(flow)
    assert (run.status, bank.sent) == ("failed", [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_replay_goes_on_past_a_child_that_was_left_waiting(runtime, bank, flow_of, replays):
    pay, paid, parked = bank.tool(), anyio.Event(), anyio.Event()

    async def wait(ctx: af.Context):
        await paid.wait()
        try:
            await ctx.ask("Go on?")
        finally:
            parked.set()

    async def pay_later():
        if paid.is_set():
            await parked.wait()
            await anyio.sleep(0.02)
        await pay(5)
        paid.set()

    async def work(ctx: af.Context):
        await together(lambda: ctx.run(flow_of(wait, name="child")), pay_later)

    flow = flow_of(work, pay)
    run = await runtime.cancel((await runtime.run(flow)).id, by="ops")
    assert (run.status, bank.sent) == ("cancelled", [5])
    parked = anyio.Event()
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_replay_does_not_take_a_further_write_for_a_change_to_one_put_to_a_person(
    runtime, bank, flow_of, replays
):
    pay, pauses = bank.tool(approval=True), {5: 0, 6: 60}

    async def pay_after_pause(cents):
        await anyio.sleep(pauses[cents])
        await pay(cents)

    async def work():
        await together(lambda: pay_after_pause(5), lambda: pay_after_pause(6))

    flow = flow_of(work, pay)
    run = await runtime.cancel((await runtime.run(flow)).id, by="ops")
    pauses.update({5: 0.01, 6: 0})
    await replays(runtime, run, flow)


@pytest.mark.parametrize("waits_for", ["answer", "approval"])
@in_virtual_time
async def test_a_replay_passes_over_a_request_that_its_step_ended_without(
    runtime, bank, flow_of, replays, waits_for
):
    pay, pauses = bank.tool(approval=True), {"wait": 0, "fail": 60}

    async def wait():
        await anyio.sleep(pauses["wait"])
        await (pay(5) if waits_for == "approval" else af.current().ask("Go on?"))

    async def fail():
        await anyio.sleep(pauses["fail"])
        raise ValueError

    async def work():
        await together(wait, fail)

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    pauses.update(wait=60, fail=0)
    run = await runtime.resume(run.id, flow)
    assert run.status == "failed"
    pauses.update(wait=0, fail=0.05)
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_replay_does_not_show_a_step_a_refusal_that_came_too_late_for_it(
    runtime, bank, flow_of, replays
):
    pay, guarding, gone, pause = bank.tool(), anyio.Event(), anyio.Event(), [0]

    async def try_to_pay():
        try:
            await pay(5)
        finally:
            gone.set()

    async def fail():
        await anyio.sleep(pause[0])
        if not pause[0]:
            await guarding.wait()
        raise ValueError

    async def work():
        await together(try_to_pay, fail)

    flow = flow_of(work, pay)

    @flow.guard(tools=[pay])
    async def never(call, calls):
        guarding.set()
        await gone.wait()
        return False

    run = await runtime.run(flow)
    assert run.status == "failed"
    pause[0] = 0.05
    await replays(runtime, run, flow)
