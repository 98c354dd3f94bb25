from datetime import timedelta
from decimal import Decimal

import pytest

import affidavit as af
from tests.host.ui import flows

pytestmark = pytest.mark.anyio


def paying():
    @af.tool(effect="model", reserve=af.Cost(tokens=7, usd="0.10"))
    async def think() -> None: ...

    flow = af.Flow("paying")

    @flow.step(tools=[think])
    async def thought(good: bool) -> bool:
        await think()
        return good

    @flow.check
    def is_good(thought: bool) -> bool:
        return thought

    return flow


async def totals(runtime, **filters):
    periods = (await runtime.activity(**filters)).periods
    statuses = sorted(status for p in periods for status, n in p.runs.items() for _ in range(n))
    return statuses, sum(p.tokens for p in periods), sum(p.usd for p in periods)


async def test_activity_adds_up_the_runs_that_match(runtime):
    assert await totals(runtime) == ([], 0, 0)
    flow = paying()
    runs = [await runtime.run(flow, {"good": good}) for good in (True, True, False)]
    await runtime.run(flow, {"good": True}, tenant="acme")
    await runtime.run(flows.asking())
    await runtime.replay(runs[0].id, flow)

    every = ["accepted", "accepted", "rejected", "waiting"]
    assert await totals(runtime) == (every, 21, Decimal("0.30"))
    assert await totals(runtime, status="rejected") == (["rejected"], 7, Decimal("0.10"))
    assert await totals(runtime, since=runs[2].started_at) == (every[2:], 7, Decimal("0.10"))
    assert await totals(runtime, flow="asking") == (["waiting"], 0, 0)
    assert (await runtime.activity()).flows == (await runtime.names()).flows == ("asking", "paying")


async def test_runs_are_listed_from_a_time_and_until_one(runtime):
    a, b, c = [await runtime.run(flows.chain(1)) for _ in range(3)]
    assert [run.id for run in await runtime.runs(since=b.started_at)] == [c.id, b.id]
    assert [run.id for run in await runtime.runs(until=b.started_at)] == [a.id]
    assert not await runtime.runs(since=c.started_at + timedelta(microseconds=1))


async def test_a_run_gives_its_plan_and_its_replays_newest_first(runtime):
    run = await runtime.run(flow := paying(), {"good": True})
    reports = [await runtime.replay(run.id, flow) for _ in range(2)]
    assert list(await runtime.replays(run.id)) == reports[::-1]
    assert (await runtime.recorded_plan(run.id)).fingerprint == run.fingerprint
