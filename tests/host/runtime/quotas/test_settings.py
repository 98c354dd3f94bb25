"""Declaring, changing and listing quotas, and what their use outlives."""

from decimal import Decimal

import anyio
import pytest

import affidavit as af
from affidavit.actors.store import quotas as keeper
from affidavit.contracts.quotas import rules
from affidavit.storage.local.tables import quotas as tables
from tests.event_loops import in_virtual_time
from tests.host.runtime.quotas.spenders import Model, use_of

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "limits nothing"),
        ({"usd": 0.5}, "exact amount"),
        ({"usd": "1e12"}, "at most"),
        ({"calls": -1}, "zero or more"),
        ({"calls": 10**30}, "at most"),
        ({"calls": 1, "per": "label:customer"}, "key alone: 'customer'"),
        ({"calls": 1, "where": {"plan ": "free"}}, "a space at one end"),
        ({"tokens": True}, "whole number"),
        ({"calls": 1, "period": "week"}, "'minute', 'hour', 'day', 'month'"),
        ({"calls": 1, "per": "a=b"}, "label's key"),
        ({"calls": 1, "where": "free"}, "Give a dict"),
        ({"calls": 1, "where": {"customer": 42}}, "Give a str"),
        ({"calls": 1, "on_exhaustion": "ask"}, "'fail' or 'wait'"),
    ],
)
def test_a_quota_that_makes_no_sense_is_refused(options, said):
    with pytest.raises(af.Refusal, match=said):
        af.Quota("limit", **options)


async def test_a_change_that_does_not_fit_is_refused_and_changes_nothing(runtime, monkeypatch):
    monkeypatch.setattr(rules, "MAX_QUOTAS", 1)
    quota = af.Quota("daily", usd="2", period="day", per="customer", where={"plan": "free"})
    await runtime.set_quota(quota, by="ann")
    with pytest.raises(af.Refusal, match="Did you mean 'daily'") as unknown:
        await runtime.remove_quota("dayly", by="bob")
    with pytest.raises(af.Refusal, match="can't be divided"):
        await runtime.set_quota(af.Quota("daily", usd="2"), by="bob")
    with pytest.raises(af.Refusal, match="which is the limit"):
        await runtime.set_quota(af.Quota("another", usd="2"), by="bob")
    with pytest.raises(af.Refusal, match="is no quota"):
        await runtime.set_quota(af.Budget(usd="2"), by="bob")
    [report] = await runtime.quotas()
    assert (unknown.value.code, report.quota, report.by) == ("quota.unknown", quota, "ann")


@in_virtual_time
async def test_it_counts_from_when_it_was_first_set_and_until_it_is_removed(runtime):
    model = Model()
    await runtime.run(model.flow)
    await runtime.set_quota(af.Quota("all", calls=5, period="minute"), by="ann")
    await runtime.run(model.flow)
    await anyio.sleep(60)
    await runtime.run(model.flow)
    assert (await use_of(runtime, "all")).calls == 1
    await runtime.set_quota(af.Quota("all", usd="2.50"), by="bob")
    assert (await use_of(runtime, "all")).usd == 2
    assert (await runtime.run(model.flow)).failure.quota == "all"
    await runtime.remove_quota("all", by="ann")
    await runtime.set_quota(af.Quota("all", usd="2.50"), by="ann")
    assert (await runtime.run(model.flow, {"times": 2})).status == "accepted"
    query = "SELECT kind, body ->> 'by' FROM events WHERE kind LIKE 'quota.%' ORDER BY at_us"
    assert sorted((await runtime.sql(query)).rows) == [
        ("quota.removed", "ann"),
        *[("quota.set", by) for by in ("ann", "ann", "bob")],
    ]


@in_virtual_time
async def test_a_call_settles_in_the_period_of_its_intent(runtime):
    model = Model()
    model.hold()
    await runtime.set_quota(af.Quota("all", usd="5", period="minute"), by="ann")
    run = await runtime.start(model.flow, {"cents": 30})
    await anyio.sleep(1)
    assert (await use_of(runtime, "all")).usd == 1
    await anyio.sleep(60)
    model.go_on.set()
    await runtime.wait(run.id)
    assert await use_of(runtime, "all") == af.QuotaUse(value=None)
    await runtime.set_quota(af.Quota("all", usd="5"), by="ann")
    assert (await use_of(runtime, "all")).usd == Decimal("0.30")


async def test_use_outlives_an_erasure_a_drop_and_a_restart_and_a_backup_has_its_own(
    store, tmp_path
):
    model, labels = Model(), {"customer": "a"}
    async with af.open_runtime(store) as runtime:
        await runtime.set_quota(af.Quota("each", calls=2, per="customer"), by="ann")
        await runtime.run(model.flow, labels=labels)
        await runtime.backup(tmp_path / "backup")
        await runtime.run(model.flow, {"times": 2}, labels=labels)
        await runtime.erase(everything=True, by="ann")
        assert (await runtime.archive(tmp_path / "archive", drop=True, by="ann")).dropped == 2
        assert not (await runtime.sql("FROM events WHERE kind = 'intent.withheld'")).rows
        assert (await runtime.run(model.flow, labels=labels)).failure.quota == "each"
    async with af.open_runtime(store) as runtime:
        assert (await runtime.run(model.flow, labels=labels)).failure.quota == "each"
        assert (await runtime.audit()).ok
    async with af.open_runtime(tmp_path / "backup") as restored:
        assert (await use_of(restored, "each", **labels)).calls == 1


async def test_use_is_right_when_memory_is_let_go_and_the_table_is_sorted(store, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_KEPT", 2)
    monkeypatch.setattr(tables, "LEAST_UNSORTED", 3)
    model = Model()
    async with af.open_runtime(store) as runtime:
        await runtime.set_quota(af.Quota("each", usd="1.30", per="customer"), by="ann")
        await runtime.set_quota(af.Quota("all", calls=99), by="ann")
        for status in ("accepted", "accepted", "failed"):
            for customer in "abcdef":
                run = await runtime.run(model.flow, {"cents": 20}, labels={"customer": customer})
                assert run.status == status
        everyone, each = await runtime.quotas()
    assert (everyone.use[0].calls, {use.usd for use in each.use}) == (12, {Decimal("0.40")})


async def test_every_values_use_is_found_again_after_a_restart(store):
    model, customers = Model(), [{"customer": str(number)} for number in range(24)]
    for status in ("accepted", "failed"):
        async with af.open_runtime(store) as runtime:
            await runtime.set_quota(af.Quota("each", calls=1, per="customer"), by="ann")
            runs = [await runtime.run(model.flow, labels=labels) for labels in customers]
        assert {run.status for run in runs} == {status}


def test_the_sync_runtime_has_quotas(store):
    with af.open_sync_runtime(store) as runtime:
        runtime.set_quota(af.Quota("stop", calls=0), by="ann")
        assert runtime.run(Model().flow).failure.quota == "stop"
        runtime.remove_quota("stop", by="ann")
        assert runtime.quotas() == []
