"""The command line beside a running host, and what a host leaves behind."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest
import trio

import affidavit as af
from tests.processes import python
from tests.storage.either import sql
from tests.waiting import until_run

pytestmark = pytest.mark.anyio
WHILE_OPEN = {"store.socket", "owners.lock", "journal"}


def shop(paid):
    flow = af.Flow("shop")

    @af.tool(effect="write", approval=True)
    def pay(cents: int) -> None:
        paid.append(cents)

    @flow.step(tools=[pay])
    async def payment(cents: int, ctx: af.Context) -> None:
        await (ctx.call(pay, cents) if cents else anyio.sleep_forever())

    return flow


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_command_line_lists_shows_approves_and_cancels_beside_a_host(
    store, anyio_backend
):
    async def affidavit(*words):
        command = [sys.executable, "-m", "affidavit", *words, "--store", store, "--json"]
        done = await anyio.run_process(command, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    flow = shop(paid := [])
    async with af.open_runtime(store, flows=[flow]) as host:
        await host.run(flow, {"cents": 5}, run_id="asks")
        await host.start(flow, {"cents": 0}, run_id="hangs")
        listed = {run["id"]: run["status"] for run in await affidavit("list")}
        assert listed == {"asks": "waiting", "hangs": "running"}
        assert (await affidavit("show", "asks"))["waiting_on"][0]["arguments"] == {"cents": 5}
        assert (await affidavit("cancel", "hangs"))["status"] == "cancelled"
        assert paid == []
        await affidavit("approve", "asks", "--by", "ops")
        await until_run(host, "asks", lambda run: run.status == "accepted")
        assert (await host.audit()).ok
    assert paid == [5]


def is_held(store):
    if isinstance(store, Path):
        return bool(WHILE_OPEN & set(os.listdir(store)))
    return bool(sql(store, "SELECT id FROM hosts UNION SELECT host FROM leases"))


def tasks_now(backend):
    if backend == "asyncio":
        return asyncio.all_tasks()
    found = [trio.lowlevel.current_root_task()]
    for task in found:
        found += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return set(found)


def threads_now():
    """All but the event loop's own idle workers, which it reuses and ends by itself."""
    return {t for t in threading.enumerate() if not t.name.startswith(("AnyIO", "Trio"))}


def descriptors_now(store):
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return {t for t in map(os.readlink, links) if t.startswith(("socket:", str(store)))}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_closing_a_client_or_a_holder_leaves_no_task_thread_socket_or_lock(
    store, anyio_backend
):
    def in_use():
        return tasks_now(anyio_backend), threads_now(), descriptors_now(store)

    flow, before = shop([]), in_use()
    async with AsyncExitStack() as opened:
        for name in ("holder", "client"):
            runtime = await opened.enter_async_context(af.open_runtime(store, flows=[flow]))
            await runtime.start(flow, {"cents": 0}, run_id=name)
            asking = await runtime.run(flow, {"cents": 5})
            await runtime.approve(asking.id, by="ops")
            assert (await runtime.resume(asking.id, flow)).status == "accepted"
        assert all(now - was for now, was in zip(in_use()[::2], before[::2], strict=True))
    assert [now - was for now, was in zip(in_use(), before, strict=True)] == [set()] * 3
    assert not is_held(store)


HOST = """
import sys, threading, anyio, affidavit as af

flow = af.Flow("nap", version="1")

@flow.step
async def nap() -> None:
    await anyio.sleep_forever()

async def main():
    async with af.open_runtime(sys.argv[1]) as runtime:
        await runtime.start(flow, run_id="one")
        print(flush=True)
        await runtime.wait("one")

try:
    anyio.run(main, backend=sys.argv[2])
except KeyboardInterrupt:
    print("stopped", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("role", ["holder", "client"])
async def test_ctrl_c_lets_go_of_the_store_and_of_a_run_that_then_resumes(
    store, anyio_backend, role
):
    flow = af.Flow("nap", version="1")

    @flow.step
    async def nap() -> None:
        pass

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with AsyncExitStack() as opened:
        if role == "client":
            await opened.enter_async_context(af.open_runtime(store))
        host = opened.enter_context(python("-c", HOST, store, anyio_backend, **pipes))
        await anyio.to_thread.run_sync(host.stdout.readline)
        host.send_signal(signal.SIGINT)
        assert await anyio.to_thread.run_sync(host.stdout.readline) == "stopped\n"
        # The process lives on, so its death can't be what frees anything.
        assert role == "client" or not is_held(store)
        async with af.open_runtime(store) as runtime:
            assert (await runtime.get("one")).status == "interrupted"
            assert (await runtime.resume("one", flow)).status == "accepted"
        host.stdin.close()
        assert host.wait(30) == 0
