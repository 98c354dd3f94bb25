"""A host loses a run only when another takes it, and then starts no call of it."""

import threading
import time
from datetime import timedelta
from functools import partial

import anyio
import pytest

import affidavit as af
from tests.actors.store.fleet.hosts import Shop, events_of, keep, two_hosts, until_status
from tests.event_loops import on_asyncio
from tests.waiting import until

pytestmark = [pytest.mark.anyio, on_asyncio]


async def test_a_host_whose_lease_lapsed_with_no_taker_goes_on(postgres_url):
    shop = Shop()
    async with two_hosts(postgres_url) as (far, near, proxy):
        await far.start(shop.flow, {"n": 1}, run_id="a")
        proxy.cut()
        shop.open()
        await until_status(near, "a", "interrupted")
        proxy.mend()
        assert (await far.wait("a")).status == "accepted"
        assert await events_of(near, "a", "run.taken", "run.paused") == []
    assert shop.entered == shop.paid == [1]


async def test_a_blocked_event_loop_keeps_its_lease(postgres_url):
    shop, seen = Shop(), set()

    def watch():
        with af.open_sync_runtime(postgres_url, flows=[shop.flow], recover=True) as other:
            end = time.monotonic() + 3
            while time.monotonic() < end:
                seen.add(other.get("a").status)
                time.sleep(0.1)

    async with af.open_runtime(postgres_url, lease_seconds=2) as host:
        await host.start(shop.flow, {"n": 1}, run_id="a")
        watch()
        shop.open()
        assert (await host.wait("a")).status == "accepted"
    assert (seen, shop.entered, shop.paid) == ({"running"}, [1], [1])


@pytest.mark.parametrize("days_ahead", [-1, 1])
async def test_a_lease_holds_and_lapses_whatever_its_hosts_clock_says(postgres_url, days_ahead):
    def now_us():
        return time.time_ns() // 1000 + days_ahead * 86_400 * 10**6

    shop, skewed = Shop(), {"_now_us": now_us}
    async with (
        two_hosts(postgres_url, skewed) as (far, near, proxy),
        af.open_runtime(postgres_url, lease_seconds=3600, **skewed) as steady,
    ):
        await steady.start(shop.flow, {"n": 1}, run_id="held")
        await near.start(shop.flow, {"n": 2}, run_id="watched")
        await far.start(shop.flow, {"n": 3}, run_id="lapsed")
        proxy.cut()
        await until_status(near, "lapsed", "interrupted")
        seen = [await near.get("held"), await steady.get("watched")]
        shop.open()
    assert [run.status for run in seen] == ["running"] * 2


async def test_the_loser_goes_on_with_its_other_runs_and_its_caller_gets_the_end(postgres_url):
    shop, ends = Shop(), []
    async with two_hosts(postgres_url) as (far, near, proxy), anyio.create_task_group() as tasks:
        tasks.start_soon(keep, ends, far.run, shop.flow, {"n": 1})
        await far.start(shop.flow, {"n": 2}, run_id="other")
        await until(lambda: len(shop.entered) == 2)
        [lost] = {run.id for run in await far.runs()} - {"other"}
        proxy.cut()
        shop.open()
        await until_status(near, lost, "interrupted")
        await near.resume(lost, shop.flow)
        proxy.mend()
        assert (await far.wait("other")).status == "accepted"
    assert [(run.id, run.status, run.outputs["payment"]) for run in ends] == [
        (lost, "accepted", "paid")
    ]
    assert (shop.begun, sorted(shop.entered)) == ([1, 2], [1, 1, 2])


async def test_the_loser_starts_no_call_whose_intent_it_had_committed(postgres_url):
    shop = Shop(timeout=0.5).open()
    async with two_hosts(postgres_url, flows=[shop.flow], recover=True) as (far, near, proxy):
        shop.before.clear()
        await far.start(shop.flow, {"n": 1}, run_id="a")
        proxy.cut_after(b"call.intent")
        shop.open()
        await until_status(near, "a", "accepted")
        proxy.mend()
        assert (await far.wait("a")).status == "accepted"
        assert len(await events_of(near, "a", "call.intent")) == 2
    assert shop.begun == [1]


async def test_the_loser_starts_no_call_that_was_waiting_for_a_thread(postgres_url):
    flow, free, begun = af.Flow("shop"), threading.Event(), []

    @af.tool(effect="write")
    def pay(n: int) -> None:
        begun.append(n)
        assert n != 1 or free.wait(60)

    @flow.step(tools=[pay])
    async def payment(n: int) -> None:
        await anyio.to_thread.run_sync(pay, n)

    async with two_hosts(postgres_url, {"max_threads": 1}) as (far, near, proxy):
        await far.start(flow, {"n": 1}, run_id="first")
        await until(lambda: begun)
        await far.start(flow, {"n": 2}, run_id="a")
        async for event in far.follow("a"):
            if event.kind == "call.intent":
                break
        proxy.cut()
        await until_status(near, "a", "interrupted")
        await near.resume("a", flow)
        await near.resolve("a", happened=False, by="ann")
        await near.resume("a", flow)
        free.set()
        proxy.mend()
        assert [(await far.wait(run)).status for run in ("first", "a")] == ["accepted"] * 2
    assert begun == [1, 2]


async def test_not_happened_counts_only_once_the_tools_timeout_has_passed(postgres_url):
    shop = Shop(timeout=2)
    shop.before.set()
    async with two_hosts(postgres_url, flows=[shop.flow], recover=True) as (far, near, proxy):
        await far.start(shop.flow, {"n": 1}, run_id="a")
        await until(lambda: shop.begun)
        proxy.cut()
        await until_status(near, "a", "accepted")
        taken, void = await events_of(near, "a", "run.taken", "call.void")
    assert void.at - taken.at >= timedelta(seconds=1.99)
    assert (shop.begun, shop.paid) == ([1, 1], [1])


async def test_an_outage_does_not_put_off_the_timeout_of_a_write(postgres_url):
    flow, begun, ended = af.Flow("shop"), [], []

    @af.tool(effect="write", timeout=1)
    async def pay(n: int) -> None:
        begun.append(n)
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(n)

    @flow.step(tools=[pay])
    async def payments() -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pay, 1)
            await until(lambda: begun)
            proxy.cut()
            await pay(2)  # The run waits for the store from here on.

    async with two_hosts(postgres_url) as (far, _, proxy), anyio.create_task_group() as tasks:
        tasks.start_soon(far.start, flow)
        await until(lambda: ended, seconds=10)
        assert begun == ended == [1]
        proxy.mend()


@pytest.mark.parametrize("recover", [False, True])
async def test_with_no_timeout_a_person_decides_unless_a_late_receipt_comes(postgres_url, recover):
    shop = Shop(result="paid with AKIA" + "IOSFODNN7EXAMPLB")
    shop.before.set()
    async with two_hosts(postgres_url, flows=[shop.flow], recover=recover) as (far, near, proxy):
        await far.start(shop.flow, {"n": 1}, run_id="a")
        await until(lambda: shop.begun)
        proxy.cut()
        if not recover:
            await until_status(near, "a", "interrupted")
            await near.resume("a", shop.flow)
        run = await until_status(near, "a", "waiting")
        assert ([each.kind for each in run.waiting_on], shop.asked) == (["unknown_outcome"], [1])
        proxy.mend()
        shop.inside.set()
        run = await until_status(near, "a", "accepted")
    assert (run.outputs["payment"][:11], shop.begun) == ("paid with [", [1])
    assert ["redacted from a result of pay" in str(each) for each in run.warnings] == [True]


async def test_a_write_that_was_wrongly_sent_again_is_never_silent(postgres_url):
    sent, thaw = [], anyio.Event()

    @af.tool(effect="write")
    async def pay() -> str:
        sent.append(1)
        if len(sent) == 1:
            await thaw.wait()
        return "paid"

    flow = af.Flow("shop")

    @flow.step(tools=[pay])
    async def payment(ctx: af.Context) -> None:
        await pay()
        await ctx.receive("shipped")

    async def warnings():
        return (await near.get("a")).warnings

    async with two_hosts(postgres_url, flows=[flow], recover=True) as (far, near, proxy):
        await far.start(flow, run_id="a")
        await until(lambda: sent)
        proxy.cut()
        await until_status(near, "a", "waiting")
        await near.resolve("a", happened=False, by="ops")
        assert [each.kind for each in (await near.wait("a")).waiting_on] == ["signal"]
        proxy.mend()
        thaw.set()
        await until(warnings)
        [warning] = await warnings()
        assert sent == [1, 1] and "also returned" in warning and '"paid"' in warning
        assert (await near.audit()).ok


@pytest.mark.parametrize(("lands_first", "status"), [(True, "accepted"), (False, "waiting")])
async def test_the_losers_caller_is_answered_while_its_write_still_hangs(
    postgres_url, lands_first, status
):
    shop, ends = Shop(lands_first=lands_first), []
    shop.before.set()
    async with (
        two_hosts(postgres_url, flows=[shop.flow], recover=True) as (far, near, proxy),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(partial(keep, ends, far.run, shop.flow, {"n": 1}, run_id="a"))
        await until(lambda: shop.begun)
        proxy.cut()
        await until_status(near, "a", status)
        proxy.mend()
        await until(lambda: ends)
        shop.inside.set()
    assert ([run.status for run in ends], shop.begun) == ([status], [1])


async def test_a_host_that_closes_hands_over_its_runs_without_a_lapse(postgres_url):
    shop = Shop()
    async with af.open_runtime(postgres_url, flows=[shop.flow], recover=True) as staying:
        async with af.open_runtime(postgres_url, lease_seconds=3600, grace_seconds=0) as leaving:
            await leaving.start(shop.flow, {"n": 1}, run_id="a")
            await until(lambda: shop.entered)
        shop.open()
        await until_status(staying, "a", "accepted")
        assert await events_of(staying, "a", "run.taken") == []
    assert (shop.entered, shop.paid) == ([1, 1], [1])
