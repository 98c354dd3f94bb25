"""A host with `flows` wakes the runs that are due, and only those."""

import threading
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import anyio
import pytest

import affidavit as af
from affidavit.actors.settings import system_time_us
from affidavit.runtime import waker
from affidavit.storage.local.run_locks import FileRunLocks
from tests.event_loops import in_virtual_time
from tests.host.runtime.parked import approved, interview, payment
from tests.storage.either import class_of, sql
from tests.waiting import until_run

pytestmark = pytest.mark.anyio
A_DAY = 86400


@pytest.fixture
def reads(store, monkeypatch):
    """The ids of the runs that the store has read, and `None` for each look at what is due."""
    kind = class_of(store)
    found, entries_of, due_runs = [], kind.entries_of, kind.due_runs

    def read(store, tenant, run_ids):
        found.extend(run_ids)
        return entries_of(store, tenant, run_ids)

    def look(*arguments):
        found.append(None)
        return due_runs(*arguments)

    monkeypatch.setattr(kind, "entries_of", read)
    monkeypatch.setattr(kind, "due_runs", look)
    return found


async def test_wait_and_follow_after_an_answer_go_on_to_the_next_state(store):
    flow = interview()
    async with af.open_runtime(store, flows=[flow]) as host:
        run = await host.run(flow)
        assert (await host.wait(run.id)).waiting_on == run.waiting_on
        await host.answer(run.id, "Ann", by="ann")
        [second] = (await host.wait(run.id)).waiting_on
        assert second.arguments["question"] == "City?"
        await host.answer(run.id, "Oslo", by="ann", request=second.id)
        kinds = [event.kind async for event in host.follow(run.id)]
    assert (kinds.count("run.resumed"), kinds[-1]) == (2, "run.sealed")


@in_virtual_time
async def test_a_host_reads_only_its_due_runs_and_then_leaves_the_store_alone(
    store, reads, monkeypatch, caplog
):
    monkeypatch.setattr(waker, "_PAGE", 2)
    paid = []
    flow, old = payment(paid), payment(paid)
    old.step(lambda: None, id="removed")
    async with af.open_runtime(store, tenant="acme") as runtime:
        await runtime.run(flow, {"cents": 0})
        await approved(runtime, payment(paid, "another"), 0)
        await approved(runtime, flow, 0, tenant="not-granted")
        changed = await approved(runtime, old, 0)
        due = [await approved(runtime, flow, cents) for cents in range(1, 6)]
    grant = af.Grant(tenants=["acme"])
    async with af.open_runtime(store, tenant=None, grant=grant, flows=[flow]) as host:
        await anyio.sleep(1)
        assert sorted(paid) == [1, 2, 3, 4, 5]
        assert sorted(filter(None, reads)) == sorted(run.id for run in (changed, *due))
        reads.clear()
        await anyio.sleep(A_DAY)
        assert reads == []
        await approved(host, flow, 6, tenant="acme")
        await anyio.sleep(1)
        assert (paid[-1], caplog.text.count("was not resumed")) == (6, 1)
        assert (await host.wait(changed.id, tenant="acme")).status == "waiting"


def reminder(woken):
    flow = af.Flow("reminder")

    @flow.step
    async def remind(ctx: af.Context, hours: int) -> None:
        with suppress(TimeoutError):
            await ctx.receive("early", timeout=timedelta(hours=hours))
        woken.append((hours, round(anyio.current_time() / 3600)))

    return flow


@pytest.mark.slow
@in_virtual_time
async def test_a_run_that_is_upgraded_beside_a_host_keeps_its_timer(store):
    old, new = reminder(woken := []), reminder(woken)
    new.step(lambda: None, id="added")
    async with af.open_runtime(store, flows=[new]) as host:
        run = await host.run(old, {"hours": 1})
        await anyio.sleep(60)
        assert await host.upgrade(new, by="ops") == {run.id: None}
        await anyio.sleep(3600)
        assert (await host.get(run.id)).status == "accepted"


@pytest.mark.slow
@in_virtual_time
async def test_a_due_run_is_woken_once_its_payload_store_is_back(store, tmp_path):
    class Flaky(af.FolderPayloadStore):
        def get(self, tenant, refs):
            if bucket.is_down:
                raise OSError("down")
            return super().get(tenant, refs)

    flow, bucket = payment(paid := []), SimpleNamespace(is_down=False)
    async with af.open_runtime(store, payload_store=Flaky(tmp_path / "blobs")) as runtime:
        await approved(runtime, flow, 1)
    bucket.is_down = True
    async with af.open_runtime(store, payload_store=Flaky(tmp_path / "blobs"), flows=[flow]):
        await anyio.sleep(60)
        assert paid == []
        bucket.is_down = False
        await anyio.sleep(11)
    assert paid == [1]


@in_virtual_time
async def test_a_run_is_woken_at_its_deadline_or_by_its_signal(store):
    flow = reminder(woken := [])
    async with af.open_runtime(store) as runtime:
        await runtime.run(flow, {"hours": 3})
    async with af.open_runtime(store, flows=[flow]) as host:
        _, early, _ = [await host.run(flow, {"hours": hours}) for hours in (2, 4, 1)]
        await host.signal(early.id, "early")
        assert (await host.wait(early.id)).status == "accepted"
        await anyio.sleep(5 * 3600)
    assert woken == [(4, 0), (1, 1), (2, 2), (3, 3)]


@pytest.mark.slow
@in_virtual_time
async def test_timers_follow_the_system_clock_when_it_jumps(store):
    flow, ahead_hours = reminder(woken := []), 0

    def now_us():
        return system_time_us() + ahead_hours * 3600 * 10**6

    async with af.open_runtime(store, flows=[flow], _now_us=now_us) as host:
        await host.run(flow, {"hours": 24})
        await anyio.sleep(600)
        ahead_hours = 24
        await anyio.sleep(61)
        assert woken == [(24, 0)]
        ahead_hours = 0
        await host.run(flow, {"hours": 1})
        await anyio.sleep(3601)
    assert woken == [(24, 0), (1, 1)]


@pytest.mark.slow
@in_virtual_time
async def test_woken_runs_keep_to_max_runs(store):
    flow, running, counts = af.Flow("slow"), set(), []

    @flow.step
    async def work(ctx: af.Context, cents: int) -> None:
        await ctx.ask("Go?")
        running.add(cents)
        counts.append(len(running))
        await anyio.sleep(10)
        running.remove(cents)

    async with af.open_runtime(store) as runtime:
        for cents in range(5):
            await runtime.answer((await runtime.run(flow, {"cents": cents})).id, "yes", by="ann")
    async with af.open_runtime(store, flows=[flow], max_runs=2) as host:
        await anyio.sleep(60)
        assert {run.status for run in await host.runs()} == {"accepted"}
    assert (len(counts), max(counts)) == (5, 2)


@pytest.mark.slow
@in_virtual_time
@pytest.mark.folder_only
async def test_a_run_that_is_locked_elsewhere_holds_up_no_other_and_is_woken_once_free(store):
    flow = payment(paid := [])
    async with af.open_runtime(store) as runtime:
        locked, _ = [await approved(runtime, flow, cents) for cents in (1, 2)]
    elsewhere = FileRunLocks(store)
    elsewhere.acquire(("default", locked.id))
    async with af.open_runtime(store, flows=[flow], max_runs=1):
        await anyio.sleep(5)
        assert paid == [2]
        elsewhere.release(("default", locked.id))
        elsewhere.close()
        await anyio.sleep(30)
    assert paid == [2, 1]


@pytest.mark.slow
@in_virtual_time
async def test_a_run_that_diverges_is_woken_once(store):
    flow, amounts = af.Flow("fickle"), iter(range(10))

    @af.tool(effect="write")
    async def pay(cents: int) -> None: ...

    @flow.step(tools=[pay])
    async def ask(ctx: af.Context) -> str:
        await pay(next(amounts))
        return await ctx.ask("Go on?")

    async with af.open_runtime(store, flows=[flow]) as host:
        run = await host.answer((await host.run(flow)).id, "yes", by="ann")
        await anyio.sleep(A_DAY)
        assert (await host.wait(run.id)).failure.code == "resume.diverged"
    assert next(amounts) == 2


@pytest.mark.slow
@in_virtual_time
async def test_an_index_that_was_changed_resumes_nothing(store):
    flow = payment([])
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow, {"cents": 1})
    sql(store, "UPDATE open_runs SET due_us = 0")
    async with af.open_runtime(store, flows=[flow]) as host:
        await anyio.sleep(60)
        assert "run.resumed" not in [event.kind async for event in host.follow(run.id)]


@pytest.mark.slow
async def test_two_hosts_wake_a_run_once_and_one_goes_on_after_a_takeover(store):
    flow = payment(paid := [])
    async with anyio.create_task_group() as tasks:
        gone, closed = anyio.Event(), anyio.Event()

        async def hold(task_status):
            async with af.open_runtime(store, flows=[flow]):
                task_status.started()
                await gone.wait()
            closed.set()

        await tasks.start(hold)
        async with af.open_runtime(store, flows=[flow]) as host:
            first = await approved(host, flow, 1)
            assert (await host.wait(first.id)).status == "accepted"
            assert [e.kind async for e in host.follow(first.id)].count("run.resumed") == 1
            gone.set()
            await closed.wait()
            second = await approved(host, flow, 2)
            await until_run(host, second.id, lambda run: run.status == "accepted")
    assert paid == [1, 2]


@pytest.mark.slow
async def test_a_late_receipt_makes_a_run_due_for_resume_all_too(runtime):
    flow, lands = af.Flow("late"), threading.Event()

    @af.tool(effect="write", timeout=0.2)
    def pay() -> int:
        lands.wait()
        return 1

    @flow.step(tools=[pay])
    async def settle(ctx: af.Context) -> int:
        return await ctx.call(pay)

    @flow.step
    async def listen(ctx: af.Context) -> None:
        await ctx.receive("never")

    run = await runtime.run(flow)
    lands.set()
    assert len(run.waiting_on) == 2
    await until_run(runtime, run.id, lambda run: len(run.waiting_on) == 1)
    assert (await runtime.resume_all(flow))[run.id].outputs["settle"] == 1
