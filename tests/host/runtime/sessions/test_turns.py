"""One run of a session executes at a time, in the order admitted."""

from collections import defaultdict

import anyio
import pytest

import affidavit as af
from affidavit.actors.store.sharing.client import StoreClient
from tests.event_loops import in_virtual_time
from tests.waiting import until

pytestmark = pytest.mark.anyio


class Turns:
    """A flow whose runs each wait to be let go, and then append their name."""

    def __init__(self, budget=None):
        self.flow, self.entered = af.Flow("turns", budget=budget), []
        self.gates = defaultdict(anyio.Event)

        @self.flow.step
        async def turn(ctx: af.Context, name: str) -> None:
            if name.endswith("?"):
                await ctx.ask("Go on?")
            self.entered.append(name)
            await self.gates[name].wait()
            await ctx.session.append(name)

    async def start(self, runtime, name, session="s"):
        return await runtime.start(self.flow, {"name": name}, session=session, run_id=name)

    async def finish(self, runtime, *names):
        for name in names:
            self.gates[name].set()
        return [(await runtime.wait(name)).status for name in names]


@in_virtual_time
async def test_a_queued_run_holds_no_place_and_spends_no_seconds(anyio_backend, store):
    turns, hurried = Turns(), Turns(af.Budget(seconds=5))
    async with af.open_runtime(store, max_runs=2) as runtime:
        await turns.start(runtime, "a")
        assert (await hurried.start(runtime, "b")).status == "running"
        await turns.start(runtime, "c")
        await turns.start(runtime, "x", session="other")
        assert await turns.finish(runtime, "x") == ["accepted"]
        await anyio.sleep(60)
        assert (turns.entered, hurried.entered) == (["a", "x"], [])
        hurried.gates["b"].set()
        assert await turns.finish(runtime, "a", "c", "b") == ["accepted"] * 3
        assert await runtime.session_items("s") == ["a", "b", "c"]


@in_virtual_time
async def test_callers_who_wait_in_one_session_hold_up_no_other(anyio_backend, store):
    turns = Turns()
    async with af.open_runtime(store, max_runs=2) as runtime, anyio.create_task_group() as tasks:
        for name in "abcd":
            tasks.start_soon(lambda n=name: runtime.run(turns.flow, {"name": n}, session="s"))
        await anyio.sleep(1)
        await turns.start(runtime, "x", session="other")
        assert await turns.finish(runtime, "x") == ["accepted"]
        assert len(turns.entered) == 2
        for name in "abcd":
            turns.gates[name].set()


async def test_a_parked_run_gives_way_and_queues_again(runtime):
    turns = Turns()
    for name in ("a?", "b", "c"):
        await turns.start(runtime, name)
    await until(lambda: turns.entered)
    await runtime.answer("a?", "yes", by="ann")
    await runtime.start_resume("a?", turns.flow)
    await turns.finish(runtime, "a?", "c", "b")
    assert await runtime.session_items("s") == ["b", "c", "a?"]


async def test_a_queued_run_that_is_cancelled_never_executes(runtime):
    turns = Turns()
    for name in "abc":
        await turns.start(runtime, name)
    assert (await runtime.cancel("b")).status == "cancelled"
    await runtime.cancel("a")
    await turns.finish(runtime, "c")
    assert ("b" in turns.entered, await runtime.session_items("s")) == (False, ["c"])


@pytest.mark.slow
async def test_runs_that_were_queued_at_a_shutdown_are_resumed_in_order(anyio_backend, store):
    turns, names = Turns(), [*"abcdef"]
    async with af.open_runtime(store, grace_seconds=0) as runtime:
        for name in names:
            await turns.start(runtime, name)
    for name in names:
        turns.gates[name].set()
    async with af.open_runtime(store) as runtime:
        assert {run.status for run in await runtime.runs(session="s")} == {"interrupted"}
        await runtime.resume_all(turns.flow)
        assert await runtime.session_items("s") == names


@pytest.mark.slow
async def test_the_order_holds_across_runtimes_and_outlives_the_holder(anyio_backend, store):
    turns, close = Turns(), anyio.Event()

    async def hold(task_status):
        async with af.open_runtime(store, grace_seconds=0) as runtime:
            task_status.started(runtime)
            await close.wait()

    async with anyio.create_task_group() as tasks:
        holder = await tasks.start(hold)
        async with af.open_runtime(store) as one, af.open_runtime(store) as two:
            for runtime, name in zip((two, holder, one, two, one), "abcde", strict=True):
                await turns.start(runtime, name)
            await until(lambda: turns.entered)
            close.set()
            assert (await one.wait("b")).status == "interrupted"
            assert turns.entered == ["a"]
            assert await turns.finish(one, *"acde") == ["accepted"] * 4
            assert await two.session_items("s") == [*"acde"]


@pytest.mark.slow
@pytest.mark.folder_only
async def test_a_run_keeps_its_turn_when_its_commit_is_sent_again_to_a_new_holder(
    anyio_backend, store, tmp_path, monkeypatch
):
    before, turns, close, closed = Turns(), Turns(), anyio.Event(), anyio.Event()
    async with af.open_runtime(tmp_path / "original", grace_seconds=0) as runtime:
        await before.start(runtime, "a")
        await runtime.backup(store)
    deliver = StoreClient._deliver

    def lose_the_ack_of_a_recovery(client, number, *answer):
        entries = getattr(client._unacknowledged[number], "entries", ())
        if close.is_set() or not any(entry.kind == "run.paused" for entry in entries):
            deliver(client, number, *answer)

    async def hold(task_status):
        async with af.open_runtime(store) as runtime:
            await runtime.confirm_restore(by="ops")
            task_status.started()
            await close.wait()
        closed.set()

    monkeypatch.setattr(StoreClient, "_deliver", lose_the_ack_of_a_recovery)
    async with anyio.create_task_group() as tasks:
        await tasks.start(hold)
        async with af.open_runtime(store) as runtime, anyio.create_task_group() as resuming:
            resuming.start_soon(runtime.resume, "a", turns.flow)
            await until(lambda: turns.entered)
            await turns.start(runtime, "b")
            turns.gates["b"].set()
            close.set()
            await closed.wait()
            await turns.start(runtime, "x", session="other")
            await turns.finish(runtime, "x", "a", "b")
            assert await runtime.session_items("s") == ["a", "b"]
