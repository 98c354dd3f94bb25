"""Answers, signals, cancels, sessions' turns and notices, when a run is on another host."""

import threading
from functools import partial

import anyio
import pytest

import affidavit as af
from tests.actors.store.fleet.hosts import Shop, events_of, keep, two_hosts, until_status
from tests.event_loops import on_asyncio
from tests.waiting import until, until_run

pytestmark = [pytest.mark.anyio, on_asyncio]


def asking(done):
    """One of its steps keeps it running while the others wait."""
    flow = af.Flow("asking")

    @flow.step
    async def question(ctx: af.Context) -> str:
        return await ctx.ask("Which?", choices=["this", "that"])

    @flow.step
    async def parcel(ctx: af.Context) -> int:
        return await ctx.receive("parcel", int)

    @flow.step
    async def busy() -> None:
        await until(done.is_set)

    return flow


async def started(host, flow):
    await host.start(flow, run_id="a")
    await until_run(host, "a", lambda run: len(run.waiting_on) == 2)


@pytest.mark.parametrize("owner_dies", [False, True])
async def test_an_answer_and_a_signal_reach_a_run_on_another_host(postgres_url, owner_dies):
    flow = asking(done := threading.Event())
    async with two_hosts(postgres_url) as (far, near, proxy):
        await started(far, flow)
        if owner_dies:
            proxy.cut()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(near.answer, "a", "that", by="ann"))
            tasks.start_soon(near.signal, "a", "parcel", 7)
        proxy.mend()
        done.set()
        run = await near.resume("a", flow)
        assert len(await events_of(near, "a", "request.answered", "signal.sent")) == 2
    assert (run.outputs["question"], run.outputs["parcel"]) == ("that", 7)


@pytest.mark.parametrize("owner_dies", [False, True])
async def test_a_cancel_reaches_a_run_on_another_host(postgres_url, owner_dies):
    async with two_hosts(postgres_url) as (far, near, proxy):
        await started(far, asking(threading.Event()))
        if owner_dies:
            proxy.cut()
        assert (await near.cancel("a", by="ann")).status == "cancelled"
        proxy.mend()
        assert (await far.wait("a")).status == "cancelled"


async def test_a_sender_whose_own_lease_lapses_still_gets_its_reply(postgres_url):
    flow, replies = asking(done := threading.Event()), []
    async with two_hosts(postgres_url) as (far, near, proxy), anyio.create_task_group() as tasks:
        await far.start(Shop().flow, {"n": 1}, run_id="witness")
        await started(near, flow)
        proxy.cut_after(b"letters")
        tasks.start_soon(keep, replies, far.signal, "a", "parcel", 7)
        await until_status(near, "witness", "interrupted")
        proxy.mend()
        await until(lambda: replies, seconds=15)
        await near.answer("a", "this", by="ann")
        done.set()
        assert (await near.resume("a", flow)).outputs["parcel"] == 7
        assert len(await events_of(near, "a", "signal.sent")) == 1


def chat(entered, done):
    flow = af.Flow("chat")

    @flow.step
    async def turn(ctx: af.Context, n: int) -> list[int]:
        entered.append(n)
        await until(lambda: n in done)
        await ctx.session.append(n)
        return await ctx.session.items(int)

    return flow


async def test_the_runs_of_a_session_take_turns_across_hosts(postgres_url):
    flow = chat(entered := [], done := {1, 2, 3})
    async with two_hosts(postgres_url, {"lease_seconds": 30}) as (far, near, _):
        for n, host in enumerate([far, near, near, far]):
            await host.start(flow, {"n": n}, run_id=f"run-{n}", session="chat")
        assert await until(lambda: entered) == [0]
        done.add(0)
        assert (await near.wait("run-3")).outputs["turn"] == [0, 1, 2, 3]


async def test_a_turn_passes_on_only_once_its_lapsed_host_has_lost_the_run(postgres_url):
    flow = chat(entered := [], done := {1})
    async with two_hosts(postgres_url) as (far, near, proxy):
        await far.start(flow, {"n": 0}, run_id="first", session="chat")
        await until(lambda: entered)
        proxy.cut()
        done.add(0)
        assert (await near.run(flow, {"n": 1}, session="chat")).outputs["turn"] == [1]
        proxy.mend()
        assert (await far.resume("first", flow)).outputs["turn"] == [1, 0]
    assert entered == [0, 1, 0]


async def test_one_host_at_a_time_sends_notices(postgres_url):
    flow, sending, sent = Shop().open().flow, [], []

    async def notify(notice):
        sending.append(notice)
        await anyio.sleep(0.05)
        sent.append((notice.run.id, len(sending)))
        sending.remove(notice)

    far = {"lease_seconds": 30, "notify": notify}
    async with two_hosts(postgres_url, far, notify=notify) as (*hosts, _):
        runs = [await hosts[n % 2].run(flow, {"n": n}) for n in range(8)]
        await until(lambda: len(sent) >= 8)
    assert sent == [(run.id, 1) for run in runs]


async def test_another_host_sends_the_notices_of_one_whose_lease_lapses(postgres_url):
    flow, held, sent = Shop().open().flow, [], []

    async def hang(notice):
        held.append(notice.id)
        await anyio.sleep_forever()

    async with two_hosts(postgres_url, {"notify": hang}) as (far, _, proxy):
        await far.run(flow, {"n": 1})
        await until(lambda: held)
        proxy.cut()
        async with af.open_runtime(postgres_url, notify=lambda notice: sent.append(notice.id)):
            assert await until(lambda: sent) == held
