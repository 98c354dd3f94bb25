"""Opening and closing a runtime, and what becomes of its runs."""

import asyncio
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

import affidavit as af
from affidavit.actors.mail.channels import Inbox
from affidavit.storage.local.store import FolderStore
from tests.storage.either import sql

pytestmark = pytest.mark.anyio


class Held:
    """A flow that writes once, and then waits to be released."""

    def __init__(self):
        self.entered, self.release, self.writes = anyio.Event(), anyio.Event(), []
        self.flow = af.Flow("held")

        @af.tool(effect="write")
        async def pay() -> int:
            self.writes.append(1)
            return 7

        @self.flow.step(tools=[pay])
        async def payment() -> int:
            receipt = await pay()
            self.entered.set()
            await self.release.wait()
            return receipt

    async def start(self, runtime):
        await runtime.start(self.flow, run_id="held")
        await self.entered.wait()

    async def is_interrupted_and_resumes(self, store):
        self.release.set()
        async with af.open_runtime(store) as runtime:
            assert (await runtime.get("held")).status == "interrupted"
            run = await runtime.resume("held", self.flow)
            assert (run.status, run.outputs, self.writes) == ("accepted", {"payment": 7}, [1])
            assert (await runtime.audit()).ok


async def test_cancelling_the_hosts_await_does_not_stop_the_run(runtime):
    held = Held()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: runtime.run(held.flow, run_id="held"))
        await held.entered.wait()
        tasks.cancel_scope.cancel()
    assert (await runtime.get("held")).status == "running"
    held.release.set()
    assert (await runtime.wait("held")).status == "accepted"


async def test_closing_interrupts_runs_and_leaves_no_task_file_or_lock(anyio_backend, store):
    held = Held()
    tasks_before = {task.id for task in anyio.get_running_tasks()}
    async with af.open_runtime(store) as runtime:
        await held.start(runtime)
    assert {task.id for task in anyio.get_running_tasks()} <= tasks_before
    if isinstance(store, Path):
        assert sorted(os.listdir(store)) == ["head", "store.duckdb"]
    else:
        assert sql(store, "SELECT id FROM hosts UNION SELECT host FROM leases") == []
    for late in (lambda: runtime.run(held.flow), runtime.runs, runtime.audit):
        with pytest.raises(af.Refusal) as refused:
            await late()
        assert refused.value.code == "runtime.closed"
    await held.is_interrupted_and_resumes(store)


async def test_a_waiter_outside_the_block_gets_the_interrupted_run_or_a_refusal(
    anyio_backend, store
):
    held, outcomes = Held(), []

    async def wait(runtime):
        try:
            outcomes.append((await runtime.run(held.flow, run_id="held")).status)
        except af.Refusal as refusal:
            outcomes.append(refusal.code)

    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks, af.open_runtime(store) as runtime:
            tasks.start_soon(wait, runtime)
            await held.entered.wait()
    assert outcomes in (["interrupted"], ["runtime.closed"])


@pytest.mark.parametrize(
    "make", [KeyError, SystemExit, lambda: ExceptionGroup("mine", [KeyError()])]
)
async def test_the_hosts_own_exception_leaves_the_block_as_it_was(anyio_backend, store, make):
    held, error = Held(), make()
    with pytest.raises(type(error)) as raised:
        async with af.open_runtime(store) as runtime:
            await held.start(runtime)
            raise error
    assert raised.value is error
    assert error.__context__ is None
    await held.is_interrupted_and_resumes(store)


async def test_a_cancelled_host_still_closes_the_store(anyio_backend, store):
    held = Held()
    with anyio.CancelScope() as scope:
        async with af.open_runtime(store) as runtime:
            await held.start(runtime)
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    await held.is_interrupted_and_resumes(store)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("insists", [False, True])
async def test_a_host_task_cancelled_by_asyncio_still_closes_the_store(
    anyio_backend, store, insists
):
    held = Held()

    async def host():
        async with af.open_runtime(store) as runtime:
            await runtime.run(held.flow, run_id="held")

    task = asyncio.create_task(host())
    await held.entered.wait()
    while task.cancel() and insists:
        await anyio.lowlevel.checkpoint()
    with pytest.raises(asyncio.CancelledError):
        await task
    await held.is_interrupted_and_resumes(store)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.folder_only
async def test_a_host_task_cancelled_while_the_store_opens_leaves_no_lock(
    anyio_backend, store, monkeypatch
):
    opening, cancelled, opened = threading.Event(), threading.Event(), threading.Event()
    real_open = FolderStore.open

    def slow_open(*args, **kwargs):
        opening.set()
        cancelled.wait(30)
        try:
            return real_open(*args, **kwargs)
        finally:
            opened.set()

    async def host():
        async with af.open_runtime(store):
            await anyio.sleep_forever()

    monkeypatch.setattr(FolderStore, "open", slow_open)
    task = asyncio.create_task(host())
    await anyio.to_thread.run_sync(opening.wait)
    task.cancel()
    await asyncio.sleep(0)
    cancelled.set()
    with suppress(asyncio.CancelledError):
        await task
    await anyio.to_thread.run_sync(opened.wait)
    async with af.open_runtime(store) as runtime:
        assert await runtime.runs() == []


@pytest.mark.parametrize("actor", ["planner", "executors", "recorder", "verifier", "store"])
async def test_an_actors_death_gives_every_waiter_an_error(
    anyio_backend, store, monkeypatch, actor
):
    held, codes, doomed = Held(), [], []
    receive = Inbox.receive_batch

    async def receive_or_die(inbox):
        batch = await receive(inbox)
        if inbox in doomed:
            raise ZeroDivisionError("planted")
        return batch

    async def follow():
        async for _ in runtime.follow("held"):
            pass

    async def expect_refusal(call):
        with pytest.raises(af.Refusal, match="planted") as refused:
            await call()
        codes.append(refused.value.code)

    other = af.Flow("other")
    other.step(lambda: 1, id="one")
    monkeypatch.setattr(Inbox, "receive_batch", receive_or_die)
    async with af.open_runtime(store) as runtime:
        await held.start(runtime)
        await runtime.get("held")
        with anyio.fail_after(30):
            async with anyio.create_task_group() as tasks:
                doomed.append(getattr(runtime._system.inboxes, actor))
                for call in (lambda: runtime.wait("held"), follow, lambda: runtime.run(other)):
                    tasks.start_soon(expect_refusal, call)
            await expect_refusal(runtime.runs)
    assert codes == ["runtime.broken"] * 4
    await held.is_interrupted_and_resumes(store)


async def test_closing_does_not_wait_for_a_stuck_thread_which_can_then_write_nothing(
    anyio_backend, store
):
    stuck, release, ended = threading.Event(), threading.Event(), threading.Event()
    writes = []
    pay = af.tool(effect="write", name="pay")(lambda: writes.append(1))
    flow = af.Flow("stuck")

    @flow.step(tools=[pay])
    def payment():
        stuck.set()
        try:
            release.wait(60)
            pay()
        finally:
            ended.set()

    async with af.open_runtime(store) as runtime:
        await runtime.start(flow)
        await anyio.to_thread.run_sync(stuck.wait)
    assert not ended.is_set()
    release.set()
    assert await anyio.to_thread.run_sync(ended.wait, 30)
    assert writes == []


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_ctrl_c_inside_a_step_reaches_the_script_and_leaves_the_run_resumable(store, backend):
    passes = []
    flow = af.Flow("ctrl-c")

    @flow.step
    async def busy():
        passes.append(1)
        if len(passes) == 1:
            signal.raise_signal(signal.SIGINT)
            await anyio.sleep_forever()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            af.run(flow, store=store, run_id="id", backend=backend)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert af.run(flow, store=store, run_id="id", backend=backend).status == "accepted"


async def test_two_runtimes_in_one_process_share_nothing(runtime, tmp_path):
    flow = af.Flow("twice")
    flow.step(lambda n: n, id="same")
    async with af.open_runtime(tmp_path / "other") as other:
        await runtime.run(flow, {"n": 1}, run_id="id")
        assert (await other.run(flow, {"n": 2}, run_id="id")).outputs == {"same": 2}
    assert (await runtime.get("id")).outputs == {"same": 1}
