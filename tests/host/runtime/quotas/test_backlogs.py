"""Which parked runs are woken, and how often, when there is room for only some."""

import re
from collections import Counter
from contextlib import closing

import anyio
import pytest

import affidavit as af
from affidavit.actors.store import quota_lines
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import Entry
from affidavit.storage.local.store import FolderStore
from tests.event_loops import in_virtual_time
from tests.host.runtime.quotas.spenders import Model, calling, kinds_of

pytestmark = pytest.mark.anyio


def waiting(**limits):
    return af.Quota("pace", on_exhaustion="wait", **limits)


async def resumes(runtime):
    rows = await runtime.sql("SELECT run_id FROM events WHERE kind = 'run.resumed'")
    return Counter(run_id for (run_id,) in rows.rows)


@pytest.mark.slow
@in_virtual_time
@pytest.mark.parametrize("thinking_seconds", [0, 3])
async def test_a_backlog_is_woken_once_each_and_oldest_first(store, thinking_seconds):
    model, flow = Model(), af.Flow("thinker")

    @flow.step(tools=[model.ask])
    async def spend(cents: int) -> int:
        await anyio.sleep(thinking_seconds)
        return await model.ask(cents)

    async with af.open_runtime(store, flows=[flow]) as host:
        await host.set_quota(waiting(calls=0), by="ann")
        runs = [await host.run(flow, {"cents": number}) for number in range(10)]
        await host.set_quota(waiting(calls=2, period="hour"), by="ann")
        await anyio.sleep(6 * 3600)
        assert [number // 2 for number in model.sent] == [number // 2 for number in range(10)]
        assert await resumes(host) == {run.id: 1 for run in runs}


@in_virtual_time
async def test_room_that_woken_runs_give_back_goes_to_the_next(store):
    model = Model()
    async with af.open_runtime(store, flows=[model.flow]) as host:
        await host.set_quota(waiting(usd="0"), by="ann")
        for _ in range(5):
            await host.run(model.flow, {"cents": 10})
        await host.set_quota(waiting(usd="1.25"), by="ann")
        await anyio.sleep(5)
        assert (len(model.sent), (await resumes(host)).total()) == (3, 3)


@in_virtual_time
@pytest.mark.parametrize("keeps_running", [False, True])
async def test_a_write_found_not_to_have_happened_makes_room(store, keeps_running):
    model = Model()

    @af.tool(effect="write", reserve=af.Cost(usd="1"))
    async def pay(cents: int) -> int:
        raise ConnectionError

    @model.flow.step
    async def other() -> None:
        await anyio.sleep(3600 * keeps_running)

    async with af.open_runtime(store, flows=[model.flow]) as host:
        await host.set_quota(waiting(usd="1"), by="ann")
        unsure = await host.run(calling(pay, "payer"))
        await host.start(model.flow)
        await anyio.sleep(60)
        assert model.sent == []
        await host.resolve(unsure.id, happened=False, by="ann")
        await anyio.sleep(1)
        assert model.sent == [100]


@in_virtual_time
async def test_runs_that_no_host_can_wake_hold_up_no_others(store):
    model = Model()
    changed = calling(model.ask)
    changed.step(lambda: None, id="added")
    async with af.open_runtime(store, flows=[model.flow]) as host:
        await host.set_quota(waiting(calls=0), by="ann")
        for cents, flow in enumerate([calling(model.ask, "retired"), changed, model.flow]):
            await host.run(flow, {"cents": cents})
        await host.set_quota(waiting(calls=1), by="ann")
        await anyio.sleep(15)
        assert model.sent == [2]


@in_virtual_time
@pytest.mark.parametrize(
    ("change", "status"),
    [
        (waiting(usd="0", where={"plan": "free"}), "accepted"),
        (waiting(usd="0", where={"plan": "paid"}), "waiting"),
        (waiting(calls=5), "accepted"),
        (waiting(usd="0.50"), "failed"),
        (af.Quota("pace", usd="0"), "failed"),
    ],
)
async def test_a_parked_run_follows_any_change_of_its_quota(store, change, status):
    model = Model()
    async with af.open_runtime(store, flows=[model.flow]) as host:
        await host.set_quota(waiting(usd="0"), by="ann")
        run = await host.run(model.flow, labels={"plan": "paid"})
        await host.set_quota(change, by="ann")
        await anyio.sleep(1)
        assert (await host.get(run.id)).status == status


@in_virtual_time
async def test_a_call_inside_a_tool_is_not_woken_by_what_that_tool_gives_back(store):
    model = Model()

    @af.tool(effect="read", reserve=af.Cost(usd="1"), cost=lambda _: af.Cost(usd="0"))
    async def research(cents: int) -> int:
        return await model.ask(cents)

    flow = af.Flow("nested")

    @flow.step(tools=[research, model.ask])
    async def spend() -> int:
        return await research(100)

    async with af.open_runtime(store, flows=[flow]) as host:
        await host.set_quota(waiting(usd="1.50"), by="ann")
        run = await host.run(flow)
        await anyio.sleep(60)
        assert (await resumes(host), model.sent) == ({}, [])
        await host.set_quota(waiting(usd="5"), by="ann")
        assert (await host.wait(run.id)).status == "accepted"


async def test_resume_all_takes_all_that_fit_and_no_more(runtime, monkeypatch):
    monkeypatch.setattr(quota_lines, "_PAGE", 1)
    model = Model()
    await runtime.set_quota(waiting(calls=0), by="ann")
    runs = [await runtime.run(model.flow) for _ in range(5)]
    await runtime.set_quota(waiting(calls=4), by="ann")
    assert set(await runtime.resume_all(model.flow)) == {run.id for run in runs[:4]}


@pytest.mark.parametrize("check", [False, True])
async def test_an_upgrades_trial_sends_no_paid_read_past_a_quota(runtime, check):
    model, searched, newer = Model(), [], af.Flow("spender")

    @af.tool(effect="read", reserve=af.Cost(usd="1"))
    async def search() -> None:
        searched.append(1)

    @newer.step(tools=[model.ask, search])
    async def spend(cents: int = 100, times: int = 1) -> int:
        await search()
        return sum([await model.ask(cents) for _ in range(times)])

    await runtime.set_quota(waiting(usd="1"), by="ann")
    run = await runtime.run(model.flow, {"times": 2})
    refusal = (await runtime.upgrade(newer, by="ann", check=check))[run.id]
    assert searched == []
    assert "without a paid call to search" in refusal.message
    assert "flow.upgraded" not in await kinds_of(runtime, run.id)


@pytest.mark.slow
@pytest.mark.folder_only
async def test_a_trial_after_a_crash_knows_that_a_withheld_write_was_never_sent(store, tmp_path):
    paid = []

    @af.tool(effect="write")
    async def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    flow, newer = calling(pay), calling(pay)
    newer.step(lambda: None, id="added")
    async with af.open_runtime(store) as runtime:
        await runtime.set_quota(waiting(calls=0), by="ann")
        run = await runtime.run(flow)
        rows = await runtime.sql(
            "SELECT tenant, run_id, seq, at_us, kind, body, hash FROM events ORDER BY position"
        )
    entries = list(map(Entry._make, rows.rows))
    cut = [entry.kind for entry in entries].index("intent.withheld") + 1
    with (
        closing(FolderStore.open(store)) as whole,
        closing(FolderStore.open(tmp_path / "cut")) as crashed,
    ):
        refs = {ref for entry in entries for ref in re.findall(r"sha256:[0-9a-f]{64}", entry.body)}
        found = whole.payloads("default", refs, missing_ok=True)
        crashed.write(entries[:cut], [("default", Payload(*each)) for each in found.items()])
    async with af.open_runtime(tmp_path / "cut") as runtime:
        assert await runtime.upgrade(newer, by="ann") == {run.id: None}
        assert "call.unknown" not in await kinds_of(runtime, run.id)
        await runtime.remove_quota("pace", by="ann")
        assert ((await runtime.resume(run.id, newer)).status, paid) == ("accepted", [100])


@in_virtual_time
@pytest.mark.parametrize("lifted_by", ["raise", "removal"])
async def test_runs_that_have_diverged_hold_up_no_others(store, monkeypatch, lifted_by):
    monkeypatch.setattr(quota_lines, "_PAGE", 1)
    model, flow, asked = Model(), af.Flow("fickle"), Counter()

    @af.tool(effect="write")
    async def note(times: int) -> None: ...

    @flow.step(tools=[model.ask])
    async def spend() -> int:
        return await model.ask(1)

    @flow.step(tools=[note, model.ask])
    async def wander(name: str) -> None:
        asked[name] += 1
        await anyio.sleep(1)
        await note(1 if name == "c" else asked[name])
        await model.ask(1)

    async with af.open_runtime(store) as runtime:
        await runtime.set_quota(waiting(usd="0"), by="ann")
        for name in "abc":
            await runtime.run(flow, {"name": name}, run_id=name)
        for name in "ab":
            run = await runtime.resume(name, flow)
            assert run.status == "interrupted"
            assert "quota" in [request.kind for request in run.waiting_on]
    async with af.open_runtime(store, flows=[flow]) as host:
        if lifted_by == "raise":
            await host.set_quota(waiting(usd="2"), by="ann")
        else:
            await host.remove_quota("pace", by="ann")
        await anyio.sleep(60)
        assert model.sent == [1, 1]
