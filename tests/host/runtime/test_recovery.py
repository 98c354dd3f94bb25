"""A host with `recover=True` takes over the runs that were abandoned, and only those."""

import time

import anyio
import pytest
from attrs import evolve

import affidavit as af
from affidavit.actors.planner.run import OwnedRun
from affidavit.runtime import launcher
from affidavit.storage.local.store import FolderStore
from tests.event_loops import in_virtual_time
from tests.host.runtime.parked import payment
from tests.storage.either import class_of
from tests.waiting import until

pytestmark = pytest.mark.anyio
AN_HOUR = 3600


def slow_work(entered, name="work"):
    flow = af.Flow(name)

    @flow.step
    async def work(ctx: af.Context, n: int) -> int:
        entered.append(n)
        await anyio.sleep(AN_HOUR)
        return n

    return flow


def recovering(store, flow, **options):
    return af.open_runtime(store, flows=[flow], recover=True, **options)


@pytest.fixture
def looks(store, monkeypatch):
    """The ids that each look for abandoned runs was given."""
    kind = class_of(store)
    found, runnable_runs = [], kind.runnable_runs

    def look(*arguments):
        end, rows = runnable_runs(*arguments)
        found.append([row[1] for row in rows])
        return end, rows

    monkeypatch.setattr(kind, "runnable_runs", look)
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"recover": True},
        {"recover": "no", "flows": [af.Flow("any")]},
        {"secrets": "hunter2"},
        {"payload_store": "s3://ana:hunter2@payloads"},
    ],
)
async def test_a_bad_option_is_refused_by_name_before_a_store_is_made(store, options):
    with pytest.raises(af.Refusal, match=f"{next(iter(options))}=") as refused:
        async with af.open_runtime(store, **options):
            pass
    assert (refused.value.code, af.store_exists(store)) == ("option.invalid", False)
    assert "hunter2" not in refused.value.message


@in_virtual_time
async def test_any_number_of_deploys_count_as_no_failure(store):
    flow = slow_work(entered := [])
    async with af.open_runtime(store) as runtime:
        run = await runtime.start(flow, {"n": 1})
        await anyio.sleep(1)
    for _ in range(4):
        async with recovering(store, flow):
            await anyio.sleep(1)
    async with recovering(store, flow) as host:
        run = await host.wait(run.id)
    assert (run.status, run.warnings, len(entered)) == ("accepted", (), 6)


async def test_an_open_host_takes_the_runs_of_one_that_closes(store):
    flow = slow_work(entered := [])
    async with recovering(store, flow):
        async with recovering(store, flow) as leaving:
            await leaving.start(flow, {"n": 1})
            await until(lambda: entered)
        await until(lambda: entered == [1, 1])


@in_virtual_time
async def test_a_run_that_it_is_refused_is_tried_once(store, looks, caplog):
    flow = slow_work([])
    with pytest.MonkeyPatch.context() as patch:  # It closes as if it had died.
        patch.setattr(OwnedRun, "_pause", lambda *_: None)
        async with af.open_runtime(store) as runtime:
            await runtime.start(flow, {"n": 1}, run_id="a")
            await anyio.sleep(1)
    async with recovering(store, flow, grant=af.Grant(modes=["dry-run"])) as host:
        for _ in range(3):  # Each has the hosts look again.
            await host.signal_session("any", "ping")
            await anyio.sleep(1)
    assert looks.count(["a"]) >= 3
    assert caplog.text.count("was not resumed") == 1


@in_virtual_time
async def test_it_leaves_what_was_not_abandoned_or_is_not_its_own(
    store, looks, monkeypatch, caplog
):
    flow, old = slow_work(entered := []), slow_work(entered)
    old.step(lambda: None, id="removed")
    long = af.Flow("work")

    @long.step
    async def nap(ctx: af.Context) -> None:
        while True:
            await ctx.sleep(1)

    async with af.open_runtime(store, limits=af.Limits(max_run_events=16)) as runtime:
        assert (await runtime.run(long)).failure.code == "run.limit"
    async with af.open_runtime(store) as runtime:
        await runtime.run(payment([], "work"), {"cents": 0})
        await runtime.start(flow, {"n": 0}, tenant="other")
        await runtime.start(flow, {"n": 0}, mode="dry-run")
        await runtime.start(slow_work(entered, "another"), {"n": 0})
        await runtime.start(old, {"n": 0}, run_id="changed")
        await runtime.start(flow, {"n": 1}, run_id="ours")
        start = launcher.start_request
        with monkeypatch.context() as patch:  # As a fork in a session begins.
            patch.setattr(
                launcher, "start_request", lambda *a, **k: evolve(start(*a, **k), paused=True)
            )
            assert (await runtime.start(flow, {"n": 0})).status == "interrupted"
        await anyio.sleep(1)
    entered.clear()
    async with af.open_runtime(store, flows=[flow]):
        await anyio.sleep(1)
    assert entered == looks == []
    async with recovering(store, flow) as host:
        await anyio.sleep(1)
        assert (entered, looks[0]) == ([1], ["changed", "ours"])
        looks.clear()
        await anyio.sleep(24 * AN_HOUR)
        assert looks == []
        assert (await host.get("ours")).status == "accepted"
        [warning] = (await host.wait("changed")).warnings
    assert "its plan" in str(warning)
    assert caplog.text.count("was not resumed") == 1


@in_virtual_time
async def test_recovered_runs_wait_for_a_place(store):
    flow = slow_work(entered := [])
    async with af.open_runtime(store) as runtime:
        for n in range(7):
            await runtime.start(flow, {"n": n})
        await anyio.sleep(1)
    entered.clear()
    async with recovering(store, flow, max_runs=2) as host:
        await anyio.sleep(60)
        assert len(entered) == 2
        await anyio.sleep(4 * AN_HOUR)
        assert sorted(entered) == list(range(7))
        assert {run.status for run in await host.runs()} == {"accepted"}


@in_virtual_time
async def test_a_sessions_runs_go_on_oldest_first(store):
    flow = slow_work(entered := [])
    async with af.open_runtime(store) as runtime:
        for n in range(6):
            await runtime.start(flow, {"n": n}, session="chat")
        await anyio.sleep(1)
    entered.clear()
    async with recovering(store, flow):
        await anyio.sleep(7 * AN_HOUR)
    assert entered == list(range(6))


@pytest.mark.parametrize("session", [None, "chat"])
@pytest.mark.folder_only
async def test_no_code_runs_before_its_recovery_is_on_record(store, monkeypatch, session):
    flow, order, write = af.Flow("work"), [], FolderStore.write

    @flow.step
    async def work() -> None:  # To fetch an input would wait for the store too.
        order.append("entered")
        await anyio.sleep_forever()

    def write_slowly(store, entries, payloads):
        time.sleep(0.05)
        write(store, entries, payloads)
        order.extend(entry.kind for entry in entries if entry.kind == "run.resumed")

    async with af.open_runtime(store) as runtime:
        await runtime.start(flow, session=session)
        await until(lambda: order)
    monkeypatch.setattr(FolderStore, "write_nowait", lambda *_: False)
    monkeypatch.setattr(FolderStore, "write", write_slowly)
    async with recovering(store, flow):
        await until(lambda: len(order) == 3)
    assert order == ["entered", "run.resumed", "entered"]
