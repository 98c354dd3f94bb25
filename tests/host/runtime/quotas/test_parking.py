"""Runs that wait for room in a quota, and all that wakes them."""

from collections import Counter
from datetime import timedelta

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.host.runtime.quotas.spenders import Model, calling, kinds_of
from tests.waiting import until_run

pytestmark = pytest.mark.anyio


def waiting(**limits):
    return af.Quota("pace", on_exhaustion="wait", **limits)


@in_virtual_time
async def test_calls_a_minute_is_a_rate_limit(store):
    model, notices = Model(), []

    async def notify(notice):
        notices.append(notice.kind)

    async with af.open_runtime(store, flows=[model.flow], notify=notify) as host:
        await host.set_quota(waiting(calls=2, period="minute"), by="ann")
        runs = [await host.run(model.flow, {"times": 2}) for _ in range(3)]
        [request], [report] = runs[-1].waiting_on, await host.quotas()
        assert (request.kind, request.tool, request.step) == ("quota", "ask", "spend")
        figures = {"quota": "pace", "value": None, "dimension": "calls", "limit": 2, "used": 2}
        assert request.arguments == figures
        assert (runs[-1].due_at, request.expires_at) == (None, report.resets_at)
        assert "waits for room in a quota" in runs[-1].reason
        assert [each.run_id for each in await host.requests(kind="quota")] == [
            run.id for run in runs[1:]
        ]
        await anyio.sleep(150)
        assert {run.status for run in await host.runs()} == {"accepted"}
        sent = await host.sql("SELECT at_us // 60000000 FROM events WHERE kind = 'call.receipt'")
        assert list(Counter(sent.rows).values()) == [2, 2, 2]
        for run in runs:
            assert (await host.replay(run.id, model.flow)).verdict == "acceptable"
    assert set(notices) == {"run.sealed"}


@in_virtual_time
@pytest.mark.parametrize("stop", [{"calls": 0}, {"usd": "0", "period": "minute"}])
@pytest.mark.parametrize("lifted_by", ["raise", "removal"])
async def test_a_limit_of_zero_parks_runs_until_it_is_lifted(store, stop, lifted_by):
    model = Model()
    async with af.open_runtime(store, flows=[model.flow]) as host:
        await host.set_quota(waiting(**stop), by="ann")
        run = await host.run(model.flow)
        await host.set_quota(waiting(**stop), by="a restarted host")
        await anyio.sleep(3600)
        assert (run.status, run.due_at, model.sent) == ("waiting", None, [])
        assert "run.resumed" not in await kinds_of(host, run.id)
        if lifted_by == "raise":
            await host.set_quota(waiting(calls=1), by="ann")
        else:
            await host.remove_quota("pace", by="ann")
        assert ((await host.wait(run.id)).status, model.sent) == ("accepted", [100])


async def test_a_raise_while_no_host_is_up_is_not_missed(store):
    model = Model()
    async with af.open_runtime(store) as runtime:
        await runtime.set_quota(waiting(calls=0), by="ann")
        first, second = [await runtime.run(model.flow) for _ in range(2)]
        assert (await runtime.resume(first.id, model.flow)).status == "waiting"
    async with af.open_runtime(store) as operator:
        await operator.set_quota(waiting(calls=2), by="ann")
    async with af.open_runtime(store, flows=[model.flow]) as host:
        for run in (first, second):
            await until_run(host, run.id, lambda run: run.status == "accepted")


async def test_resume_all_takes_the_runs_that_a_raise_has_freed(runtime):
    model = Model()
    await runtime.set_quota(waiting(calls=0), by="ann")
    await runtime.run(model.flow)
    await runtime.set_quota(waiting(calls=1), by="ann")
    await runtime.resume_all([model.flow])
    assert [run.status for run in await runtime.runs()] == ["accepted"]


@in_virtual_time
@pytest.mark.parametrize("raised", [False, True])
async def test_a_parked_step_goes_on_while_another_keeps_its_run_running(runtime, raised):
    model = Model()

    @model.flow.step
    async def slow() -> None:
        await anyio.sleep(timedelta(days=2).total_seconds())

    await runtime.set_quota(waiting(calls=1, period="day"), by="ann")
    run = await runtime.start(model.flow, {"times": 2})
    await anyio.sleep(1)
    assert len(model.sent) == len(await runtime.requests(kind="quota")) == 1
    if raised:
        await runtime.set_quota(waiting(calls=2, period="day"), by="ann")
    await anyio.sleep(1 if raised else 86_400)
    assert (len(model.sent), await runtime.requests()) == (2, [])
    assert (await runtime.wait(run.id)).status == "accepted"


@in_virtual_time
async def test_a_map_under_a_rate_limit_sends_each_item_once_and_replays(store):
    model, flow = Model(), af.Flow("many")

    @flow.step(tools=[model.ask], budget=af.Budget(calls=7))
    async def each(ctx: af.Context) -> list[int]:
        async def one(cents: int) -> int:
            return await model.ask(cents)

        return await ctx.map(one, range(7))

    async with af.open_runtime(store, flows=[flow]) as host:
        await host.set_quota(waiting(calls=3, period="minute"), by="ann")
        run = await host.run(flow)
        assert len(run.waiting_on) == 1
        await anyio.sleep(200)
        assert (await host.get(run.id)).outputs == {"each": sorted(model.sent)}
        assert (await host.replay(run.id, flow)).verdict == "acceptable"


@in_virtual_time
async def test_an_approved_write_that_parks_needs_no_second_approval(store):
    paid = []

    @af.tool(effect="write", approval=True)
    async def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    flow = calling(pay)
    async with af.open_runtime(store, flows=[flow]) as host:
        await host.set_quota(waiting(calls=0), by="ann")
        run = await host.run(flow)
        await host.approve(run.id, by="ann")
        [request] = (await host.wait(run.id)).waiting_on
        with pytest.raises(af.Refusal, match="is of kind quota"):
            await host.approve(run.id, by="ann", request=request.id)
        await host.remove_quota("pace", by="ann")
        assert ((await host.wait(run.id)).status, paid) == ("accepted", [100])


@in_virtual_time
@pytest.mark.parametrize("on_exhaustion", ["fail", "wait"])
async def test_a_withheld_write_is_made_once_for_its_key_and_a_reuse_counts_nothing(
    store, on_exhaustion
):
    paid = []

    @af.tool(effect="write", once_per=lambda cents: cents)
    async def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    flow = calling(pay)
    async with af.open_runtime(store, flows=[flow]) as host:
        await host.set_quota(af.Quota("pace", calls=0, on_exhaustion=on_exhaustion), by="ann")
        early = [await host.run(flow) for _ in range(2)]
        await host.set_quota(waiting(calls=1), by="ann")
        await anyio.sleep(60)
        assert [(await host.run(flow)).status for _ in range(2)] == ["accepted"] * 2
        statuses = {(await host.get(run.id)).status for run in early}
    assert (statuses, paid) == ({"failed" if on_exhaustion == "fail" else "accepted"}, [100])


async def test_a_parked_run_can_be_upgraded_forked_and_cancelled(runtime):
    model = Model()
    await runtime.set_quota(waiting(calls=1), by="ann")
    run = await runtime.run(model.flow, {"times": 2})
    newer = calling(model.ask)
    newer.step(lambda: None, id="added")
    assert await runtime.upgrade(newer, by="ann") == {run.id: None}
    assert [request.kind for request in (await runtime.get(run.id)).waiting_on] == ["quota"]
    fork = await runtime.fork(run.id, newer)
    assert [request.kind for request in fork.waiting_on] == ["quota"]
    assert (await runtime.cancel(fork.id, by="ann")).status == "cancelled"
    assert (await runtime.requests(), model.sent) == ([], [100])


async def test_an_upgraded_run_is_still_woken_by_a_raise(store):
    model = Model()
    newer = calling(model.ask)
    newer.step(lambda: None, id="added")
    async with af.open_runtime(store, flows=[newer]) as host:
        await host.set_quota(waiting(calls=1), by="ann")
        run = await host.run(model.flow, {"times": 2})
        assert await host.upgrade(newer, by="ann") == {run.id: None}
        await host.set_quota(waiting(calls=2), by="ann")
        await until_run(
            host,
            run.id,
            lambda run: run.status == "accepted",
        )


@in_virtual_time
async def test_an_upgraded_run_is_still_woken_by_the_next_period(store):
    model = Model()
    newer = calling(model.ask)
    newer.step(lambda: None, id="added")
    async with af.open_runtime(store, flows=[newer]) as host:
        await host.set_quota(waiting(calls=1, period="hour"), by="ann")
        run = await host.run(model.flow, {"times": 2})
        assert await host.upgrade(newer, by="ann") == {run.id: None}
        await anyio.sleep(3601)
        assert (await host.get(run.id)).status == "accepted"
