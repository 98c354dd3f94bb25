"""Which calls a quota counts and stops, and what becomes of their runs."""

from contextlib import suppress
from decimal import Decimal

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.host.runtime.quotas.spenders import Model, calling, kinds_of, use_of
from tests.waiting import until

pytestmark = pytest.mark.anyio


async def test_runs_share_a_limit_and_the_one_that_does_not_fit_fails(runtime):
    model = Model()
    await runtime.set_quota(af.Quota("all", usd="2.50"), by="ann")
    runs = [await runtime.run(model.flow, {"cents": 60}) for _ in range(4)]
    assert [run.status for run in runs] == ["accepted"] * 3 + ["failed"]
    failure = runs[-1].failure
    assert (failure.code, failure.quota, failure.step) == ("quota.exhausted", "all", "spend")
    assert "has used $1.80 of $2.50" in failure.message
    assert (model.sent, runs[-1].spent.calls, runs[-1].spent.usd) == ([60] * 3, 0, 0)
    assert await use_of(runtime, "all") == af.QuotaUse(
        value=None, calls=3, tokens=180, usd=Decimal("1.80")
    )


async def test_each_value_of_per_has_an_allowance_and_runs_without_it_share_one(runtime):
    model = Model()
    await runtime.set_quota(af.Quota("each", calls=1, per="customer"), by="ann")
    given = [{"customer": "a"}, {"customer": "b"}, {"customer": "a"}, None, {"plan": "free"}]
    statuses = [(await runtime.run(model.flow, labels=labels)).status for labels in given]
    assert statuses == ["accepted", "accepted", "failed", "accepted", "failed"]
    [report] = await runtime.quotas(limit=2)
    assert (report.allowances, [use.value for use in report.use]) == (3, [None, "a"])


async def test_a_quota_binds_only_its_tenants_runs_with_all_the_labels_in_where(runtime):
    model, where = Model(), {"plan": "free", "region": "eu"}
    await runtime.set_quota(af.Quota("stop", calls=0, where=where), by="ann")
    assert (await runtime.run(model.flow, labels={**where, "more": "x"})).status == "failed"
    assert (await runtime.run(model.flow, labels={"plan": "free"})).status == "accepted"
    assert (await runtime.run(model.flow, labels=where, tenant="other")).status == "accepted"
    assert await runtime.quotas(tenant="other") == await runtime.quotas(labels={}) == []


async def test_a_call_that_one_quota_withholds_counts_in_no_other(runtime):
    model = Model()
    await runtime.set_quota(af.Quota("wide", tokens=10_000), by="ann")
    await runtime.set_quota(af.Quota("narrow", tokens=250), by="ann")
    run = await runtime.run(model.flow, {"times": 5})
    assert (run.failure.quota, (await use_of(runtime, "wide")).tokens) == ("narrow", 200)


async def test_calls_stops_free_reads_and_def_steps_but_not_a_sleep(runtime):
    read = []

    @af.tool(effect="read")
    def look(number: int) -> None:
        read.append(number)

    flow = af.Flow("looking")

    @flow.step
    async def rest(ctx: af.Context) -> None:
        await ctx.sleep(0)

    @flow.step(tools=[look])
    def looks(rest: None) -> None:
        for number in range(3):
            with suppress(Exception):
                look(number)

    await runtime.set_quota(af.Quota("two", calls=2), by="ann")
    assert ((await runtime.run(flow)).failure.quota, read) == ("two", [0, 1])


async def test_a_child_flows_call_fails_the_whole_run(runtime):
    model, parent = Model(), af.Flow("parent")

    @parent.step(tools=[model.ask])
    async def delegate(ctx: af.Context) -> str:
        return (await ctx.run(model.flow, {"times": 2})).status

    await runtime.set_quota(af.Quota("one", calls=1, per="customer"), by="ann")
    run = await runtime.run(parent, labels={"customer": "a"})
    assert (run.status, run.failure.quota, model.sent) == ("failed", "one", [100])


@pytest.mark.parametrize("on_exhaustion", ["fail", "wait"])
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"effect": "model"}, "reserves no usd"),
        ({"effect": "model", "reserve": af.Cost(tokens=5)}, "reserves no usd"),
        ({"effect": "read", "cost": lambda _: af.Cost(usd="1")}, "reserves no usd"),
        ({"effect": "write", "reserve": af.Cost(usd="3")}, "above the whole limit of $2.00"),
    ],
)
async def test_a_call_that_can_never_fit_fails_either_way(runtime, options, said, on_exhaustion):
    @af.tool(**options)
    async def costly(cents: int) -> int:
        raise AssertionError

    quota = af.Quota("all", usd="2", period="day", on_exhaustion=on_exhaustion)
    await runtime.set_quota(quota, by="ann")
    run = await runtime.run(calling(costly))
    assert (run.status, run.failure.code, run.failure.quota) == ("failed", "quota.exhausted", "all")
    assert said in run.failure.message


async def test_a_cost_above_its_reserve_counts_in_full_and_stops_only_paid_calls(runtime):
    @af.tool(effect="read")
    async def free(cents: int) -> int:
        return cents

    model = Model()
    await runtime.set_quota(af.Quota("all", usd="2"), by="ann")
    run = await runtime.run(model.flow, {"cents": 250, "times": 2})
    assert (run.failure.quota, (await use_of(runtime, "all")).usd) == ("all", Decimal("2.50"))
    assert (await runtime.run(calling(free))).status == "accepted"


@in_virtual_time
@pytest.mark.parametrize(("cents", "accepted"), [(10, 21), (100, 3)])
async def test_calls_wait_in_line_for_reservations_in_flight(runtime, cents, accepted):
    model = Model()
    model.hold()
    await runtime.set_quota(af.Quota("all", usd="3"), by="ann")
    started = [await runtime.start(model.flow, {"cents": cents}) for _ in range(30)]
    await anyio.sleep(60)
    assert (len(model.sent), {run.status for run in await runtime.runs()}) == (3, {"running"})
    model.go_on.set()
    ended = [await runtime.wait(run.id) for run in started]
    assert sum(run.status == "accepted" for run in ended) == len(model.sent) == accepted
    assert {run.failure.quota for run in ended if run.failure} == {"all"}
    refusals = await runtime.sql("SELECT count(*) FROM events WHERE kind = 'call.withheld'")
    assert refusals.rows[0][0] <= 2 * len(started)


async def test_a_call_in_line_is_sent_though_nothing_else_follows_the_receipt(runtime):
    model, flow = Model(), af.Flow("pair")
    model.hold()

    @flow.step(tools=[model.ask])
    async def both() -> None:
        async with anyio.create_task_group() as tasks:
            for cents in (1, 2):
                tasks.start_soon(model.ask, cents)

    await runtime.set_quota(af.Quota("all", usd="1.50"), by="ann")
    run = await runtime.start(flow)

    async def is_in_line():
        return "call.withheld" in await kinds_of(runtime, run.id)

    await until(is_in_line)
    model.go_on.set()
    await until(lambda: len(model.sent) == 2)  # To ask the store anything would wake it.


async def test_a_call_waits_for_another_runtimes_reservation_only_while_that_lives(runtime, store):
    model = Model()
    model.hold()
    await runtime.set_quota(af.Quota("all", usd="1.50"), by="ann")
    async with af.open_runtime(store) as client:
        async with af.open_runtime(store, grace_seconds=0) as leaving:
            await leaving.start(model.flow)
            await until(lambda: model.sent)
            run = await client.start(model.flow)

            async def is_in_line():
                return "call.withheld" in await kinds_of(client, run.id)

            await until(is_in_line)
            assert (await client.get(run.id)).status == "running"
        assert ((await client.wait(run.id)).failure.quota, model.sent) == ("all", [100])


@in_virtual_time
async def test_a_call_in_line_can_be_cancelled_and_goes_on_in_the_next_period(runtime):
    model = Model()
    model.hold()
    await runtime.set_quota(af.Quota("all", usd="1", period="hour"), by="ann")
    runs = [await runtime.start(model.flow, {"cents": cents}) for cents in (1, 2, 3)]
    await anyio.sleep(1)
    assert (await runtime.cancel(runs[1].id, by="ann")).status == "cancelled"
    await anyio.sleep(3600)
    assert model.sent == [1, 3]
    model.go_on.set()
    assert [(await runtime.wait(run.id)).status for run in runs[::2]] == ["accepted"] * 2
    assert (await use_of(runtime, "all")).usd == Decimal("0.03")


@in_virtual_time
async def test_a_call_inside_a_tool_never_waits_for_a_reservation(runtime):
    model = Model()

    @af.tool(effect="read", reserve=af.Cost(usd="1"))
    async def outer(cents: int) -> int:
        return await model.ask(cents)

    flow = af.Flow("nested")

    @flow.step(tools=[outer, model.ask])
    async def go() -> int:
        return await outer(1)

    await runtime.set_quota(af.Quota("all", usd="1.50"), by="ann")
    with anyio.fail_after(60):
        assert ((await runtime.run(flow)).failure.quota, model.sent) == ("all", [])


@in_virtual_time
async def test_a_call_in_line_does_not_keep_its_step_from_parking_for_a_person(runtime):
    model, flow = Model(), af.Flow("both")

    @af.tool(effect="write", approval=True)
    async def sign() -> None: ...

    @af.tool(effect="write", reserve=af.Cost(usd="1"), cost=lambda _: af.Cost(usd="0"))
    async def deal() -> None:
        await anyio.sleep(1)
        await sign()

    @flow.step(tools=[deal, sign, model.ask])
    async def go() -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(deal)
            await anyio.sleep(0.5)
            await model.ask(1)

    await runtime.set_quota(af.Quota("all", usd="1.50"), by="ann")
    with anyio.fail_after(60):
        run = await runtime.run(flow)
    assert (run.status, model.sent) == ("waiting", [])
    assert "approval" in [request.kind for request in run.waiting_on]


@pytest.mark.parametrize(("happened", "usd"), [(True, "1"), (False, "0")])
async def test_an_unknown_outcome_counts_as_spent_until_it_is_found_not_to_have_happened(
    runtime, happened, usd
):
    @af.tool(effect="write", reserve=af.Cost(usd="1"))
    async def pay(cents: int) -> int:
        raise ConnectionError

    await runtime.set_quota(af.Quota("all", usd="1.50"), by="ann")
    run = await runtime.run(calling(pay))
    assert (await runtime.run(Model().flow)).failure.quota == "all"
    await runtime.resolve(run.id, happened=happened, result=1 if happened else None, by="ann")
    assert (await use_of(runtime, "all")).usd == Decimal(usd)
    assert (await runtime.run(Model().flow)).status == ("failed" if happened else "accepted")


async def test_a_quota_binds_an_open_run_from_another_runtime_but_not_its_call_in_flight(
    runtime, store
):
    sent, go_on = [], anyio.Event()

    @af.tool(effect="read")
    async def look(cents: int) -> int:
        sent.append(cents)
        await go_on.wait()
        return cents

    async with af.open_runtime(store) as client, af.open_runtime(store) as operator:
        hosts = (runtime, client)
        runs = [await host.start(calling(look), {"times": 3}) for host in hosts]
        await until(lambda: len(sent) == 2)
        await operator.set_quota(af.Quota("one", calls=1), by="ann")
        go_on.set()
        ended = [await host.wait(run.id) for host, run in zip(hosts, runs, strict=True)]
        async with af.open_runtime(store) as late:
            ended.append(await late.run(calling(look)))
    assert ([run.failure.quota for run in ended], len(sent)) == (["one"] * 3, 3)


async def test_an_undo_counts_and_is_never_stopped(runtime):
    seats = []

    @af.tool(effect="write", reserve=af.Cost(usd="1"))
    async def release(cents: int) -> None:
        seats.remove(cents)

    @af.tool(effect="write", undo=release, reserve=af.Cost(usd="1"))
    async def book(cents: int) -> int:
        seats.append(cents)
        return cents

    await runtime.set_quota(af.Quota("all", calls=2, usd="2"), by="ann")
    run = await runtime.run(calling(book), {"times": 3})
    use = await use_of(runtime, "all")
    assert (run.failure.quota, seats, use.calls, use.usd) == ("all", [], 4, 4)


async def test_to_ask_for_an_undo_or_to_keep_writes_is_no_call_in_any_count(runtime):
    model, flow = Model(), af.Flow("marks")

    @flow.step(tools=[model.ask])
    async def marks(ctx: af.Context) -> None:
        await model.ask(1)
        await ctx.undo()
        await ctx.keep()

    await runtime.set_quota(af.Quota("all", calls=1), by="ann")
    run = await runtime.run(flow)
    counts = await runtime.sql("SELECT calls, (SELECT count(*) FROM charges) FROM runs")
    assert (run.status, run.spent.calls, counts.rows) == ("accepted", 1, ((1, 1),))
    assert (await use_of(runtime, "all")).calls == (await runtime.spending()).total.calls == 1


async def test_imported_calls_count_nothing_and_an_unsafe_run_is_bound(runtime):
    model = Model()
    await runtime.set_quota(af.Quota("stop", calls=0), by="ann")
    call = af.ObservedCall(tool="ask", effect="model", result=1, cost=af.Cost(usd="1"))
    await runtime.observe(af.Observation([af.ObservedStep(id="a", calls=[call])]))
    assert await use_of(runtime, "stop") == af.QuotaUse(value=None)
    run = await runtime.run(model.flow, mode="unsafe", reason="a test", drops=["budgets"])
    assert (run.failure.quota, model.sent) == ("stop", [])


async def test_dry_runs_replays_and_a_forks_inherited_calls_count_nothing(runtime):
    model = Model()
    await runtime.set_quota(af.Quota("two", calls=2), by="ann")
    await runtime.run(model.flow, mode="dry-run", simulators={model.ask: 5})
    stopped = await runtime.run(model.flow, {"times": 3})
    assert (stopped.failure.quota, len(model.sent)) == ("two", 2)
    await runtime.set_quota(af.Quota("two", calls=3), by="ann")
    report = await runtime.replay(stopped.id, model.flow)
    assert (report.verdict, len(model.sent)) == ("acceptable", 2)
    fork = await runtime.fork(stopped.id, model.flow)
    assert (fork.status, (await use_of(runtime, "two")).calls) == ("accepted", 3)
    assert (await runtime.replay(fork.id, model.flow)).verdict == "acceptable"


async def test_a_replays_fresh_calls_count_only_in_quotas_with_neither_where_nor_per(runtime):
    model, labels = Model(), {"customer": "a"}
    run = await runtime.run(model.flow, labels=labels)
    await runtime.set_quota(af.Quota("each", calls=0, per="customer"), by="ann")
    await runtime.set_quota(af.Quota("some", calls=0, where=labels), by="ann")
    await runtime.set_quota(af.Quota("all", calls=1, on_exhaustion="wait"), by="ann")
    assert (await runtime.replay(run.id, model.flow, fresh=["model"])).verdict == "acceptable"
    report = await runtime.replay(run.id, model.flow, fresh=["model"])
    assert (report.verdict, len(model.sent)) == ("non_certifiable", 2)
    assert "quota 'all'" in report.differences[0].message


async def test_a_packet_shows_the_stop_and_replays_it_with_no_store(runtime, tmp_path):
    model = Model()
    await runtime.set_quota(af.Quota("one", calls=1), by="ann")
    run = await runtime.run(model.flow, {"times": 2})
    await runtime.export(run.id, tmp_path / "run.zip")
    assert (await anyio.to_thread.run_sync(af.verify_packet, tmp_path / "run.zip")).ok
    async with af.open_packet(tmp_path / "run.zip") as (copy, _):
        assert (await copy.get(run.id)).failure == run.failure
    assert (await af.replay_packet(tmp_path / "run.zip", model.flow)).verdict == "acceptable"


async def test_the_views_do_not_count_a_withheld_call(runtime):
    await runtime.set_quota(af.Quota("one", calls=1), by="ann")
    run = await runtime.run(Model().flow, {"times": 2})
    assert (await runtime.sql("SELECT calls, usd FROM runs")).rows == ((1, 1),)
    calls = await runtime.sql("SELECT status, dispatches FROM calls ORDER BY seq")
    assert calls.rows == (("returned", 1),)
    assert (await kinds_of(runtime, run.id)).count("call.withheld") == 1


@pytest.mark.folder_only
async def test_a_tenant_with_no_quota_records_nothing_about_them(runtime):
    @af.tool(effect="read", cost=lambda _: af.Cost(usd="0"))
    async def look(cents: int) -> int:
        return cents

    await runtime.set_quota(af.Quota("theirs", calls=9), by="ann", tenant="other")
    await runtime.set_quota(af.Quota("gone", calls=9), by="ann")
    await runtime.remove_quota("gone", by="ann")
    run = await runtime.run(calling(look))
    [intent] = [event async for event in runtime.follow(run.id) if event.kind == "call.intent"]
    assert not {"gated", "paid"} & intent.body.keys()
