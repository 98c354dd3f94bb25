"""A receipt from a host that lost the run overrules whoever said that the write didn't happen."""

from decimal import Decimal

import pytest

import affidavit as af
from tests.actors.store.fleet.hosts import Shop, two_hosts, until_status
from tests.event_loops import on_asyncio
from tests.waiting import until, until_run

pytestmark = [pytest.mark.anyio, on_asyncio]


async def overrule(shop, far, near, proxy):
    """Run "a" is left paused, with its receipt."""
    shop.before.set()
    await far.start(shop.flow, {"n": 1}, run_id="a")
    await until(lambda: shop.begun)
    proxy.cut()
    await until_status(near, "a", "interrupted")
    await near.resume("a", shop.flow)
    await near.resolve("a", happened=False, by="ops")
    proxy.mend()
    shop.inside.set()
    await until_run(near, "a", lambda run: run.warnings)


async def test_the_write_is_not_sent_again_and_its_step_gets_the_result(postgres_url):
    shop = Shop()
    async with two_hosts(postgres_url) as (far, near, proxy):
        await overrule(shop, far, near, proxy)
        run = await near.resume("a", shop.flow)
        assert (run.status, run.outputs["payment"], shop.begun) == ("accepted", "paid", [1])
        assert ["It was not sent again" in each for each in run.warnings] == [True]
        assert (await near.replay("a", shop.flow)).verdict == "acceptable"
        assert (await near.audit()).ok


async def test_it_takes_back_its_key_and_is_charged_to_its_quota(postgres_url):
    shop = Shop(
        once_per=lambda n: n, reserve=af.Cost(usd="3"), cost=lambda result: af.Cost(usd="2")
    )
    async with two_hosts(postgres_url) as (far, near, proxy):
        await near.set_quota(af.Quota("all", usd="10"), by="ops")
        await overrule(shop, far, near, proxy)
        other = await near.run(shop.flow, {"n": 1})
        assert (other.status, other.outputs["payment"], shop.begun) == ("accepted", "paid", [1])
        run = await near.resume("a", shop.flow)
        [report] = await near.quotas()
        assert (run.status, len(run.warnings), shop.begun) == ("accepted", 1, [1])
        assert [(use.calls, use.usd) for use in report.use] == [(1, Decimal(2))]
        assert (await near.spending()).total.usd == 2
        assert (await near.audit()).ok


async def test_it_is_undone_with_the_rest_of_a_run_that_is_cancelled(postgres_url):
    refunded = []

    @af.tool(effect="write")
    async def refund(n: int) -> None:
        refunded.append(n)

    shop = Shop(undo=refund)
    async with two_hosts(postgres_url) as (far, near, proxy):
        await overrule(shop, far, near, proxy)
        await near.cancel("a")
        assert (await near.resume("a", shop.flow)).status == "cancelled"
    assert (shop.begun, refunded) == ([1], [1])
