"""While the database is away runs pause, and afterwards they go on as if it hadn't been."""

from functools import partial

import anyio
import pytest

import affidavit as af
from affidavit.actors.mail import channels
from tests.actors.store.fleet.hosts import Shop, events_of, keep, stay_away
from tests.event_loops import on_trio
from tests.postgres.proxy import Proxy
from tests.waiting import PATIENCE_SECONDS, until

pytestmark = [pytest.mark.anyio, on_trio]
BUDGET_SECONDS = 2


@pytest.fixture
def proxy(postgres_url):
    with Proxy(postgres_url) as opened:
        yield opened


async def test_a_commit_whose_answer_is_lost_is_stored_once(proxy):
    shop = Shop().open()
    kinds = ["run.started", "call.intent", "call.receipt", "run.sealed"]
    async with af.open_runtime(proxy.url) as host:
        for n, kind in enumerate(kinds):
            proxy.lose_answer(kind.encode())
            run = await host.run(shop.flow, {"n": n})
            assert run.status == "accepted" and proxy.answer
            assert [event.kind for event in await events_of(host, run.id, *kinds)] == kinds
    assert shop.begun == [0, 1, 2, 3]


async def test_a_commit_that_arrives_after_it_was_sent_again_is_refused(proxy):
    shop = Shop().open()
    async with af.open_runtime(proxy.url) as host:
        proxy.delay_statement(b"call.intent")
        run = await host.run(shop.flow, {"n": 1})
        proxy.deliver()
        assert b"AF001" in await until(lambda: proxy.answer)
        assert len(await events_of(host, run.id, "call.intent")) == 1
    assert (run.status, shop.begun) == ("accepted", [1])


async def test_no_wait_for_the_database_is_charged(proxy):
    flow, ends, ready = af.Flow("any", budget=af.Budget(seconds=BUDGET_SECONDS)), [], []
    away = anyio.Event()

    @af.tool(effect="read")
    async def look() -> None: ...

    @af.tool(effect="write")
    async def pay() -> None: ...

    @af.tool(effect="write", once_per=lambda: "all")
    async def greet() -> None: ...

    @flow.step(tools=[look, pay, greet])
    async def work(ctx: af.Context, what: str) -> None:
        ready.append(what)
        await away.wait()
        calls = {"read": look, "write": pay, "key": greet, "session": ctx.session.items}
        if what in calls:
            await calls[what]()

    async with af.open_runtime(proxy.url) as host, anyio.create_task_group() as tasks:

        def start(what):
            tasks.start_soon(partial(keep, ends, host.run, flow, {"what": what}, session=what))

        for what in ("read", "write", "key", "session", "seal"):
            start(what)
        await until(lambda: len(ready) == 5)
        proxy.cut()
        away.set()
        start("turn")
        await stay_away(BUDGET_SECONDS + 1)
        proxy.mend()
    assert {run.session: run.status for run in ends} == dict.fromkeys(ready, "accepted")
    assert [run.session for run in ends if run.spent.seconds >= BUDGET_SECONDS] == []


async def test_full_inboxes_lose_nothing_and_cost_no_seconds(proxy, monkeypatch):
    monkeypatch.setattr(channels, "INBOX_SIZE", 4)
    shop, ends, listed = Shop(), [], []
    shop.flow = flow = af.Flow("any", budget=af.Budget(seconds=BUDGET_SECONDS))

    @af.tool(effect="write")
    async def pay(n: int) -> None:
        shop.paid.append(n)

    @flow.step(tools=[pay])
    async def payment(n: int) -> None:
        shop.entered.append(n)
        await until(shop.before.is_set)
        await pay(n)

    async with af.open_runtime(proxy.url) as host, anyio.create_task_group() as tasks:
        tasks.start_soon(keep, ends, host.run, flow, {"n": 0})
        await until(lambda: shop.entered)
        proxy.cut()
        shop.open()
        for n in range(1, 31):
            tasks.start_soon(keep, ends, host.run, flow, {"n": n})
            tasks.start_soon(keep, listed, host.runs)
            await stay_away(0.02)
        await stay_away(BUDGET_SECONDS + 1)
        proxy.mend()
    assert [run.status for run in ends] == ["accepted"] * 31
    assert (sorted(shop.paid), len(listed)) == (list(range(31)), 30)


@pytest.mark.parametrize("is_connecting", [False, True])
async def test_closing_does_not_wait_for_a_database_that_is_away(
    proxy, postgres_url, is_connecting
):
    shop, url = Shop(), f"{proxy.url}&connect_timeout={2 * PATIENCE_SECONDS}"
    give_up_at = anyio.current_time() + PATIENCE_SECONDS
    async with af.open_runtime(url, lease_seconds=1, grace_seconds=0) as host:
        await host.start(shop.flow, {"n": 1}, run_id="a")
        proxy.cut()
        if is_connecting:
            proxy.hang_up()
    assert anyio.current_time() < give_up_at
    async with af.open_runtime(postgres_url) as host:
        assert (await host.resume("a", shop.open().flow)).status == "accepted"
    assert shop.paid == [1]
