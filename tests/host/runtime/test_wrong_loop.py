"""A runtime that is used from another thread, loop or process works or refuses."""

import asyncio
import subprocess
import sys
from functools import partial

import anyio
import pytest

import affidavit as af

backends = pytest.mark.parametrize("other", ["trio", "asyncio"])


def one_step():
    flow = af.Flow("one")
    flow.step(lambda: 1, id="one")
    return flow


async def refusal_of(call):
    with anyio.fail_after(30), pytest.raises(af.Refusal) as refused:
        await call()
    return refused.value


@pytest.mark.anyio
@backends
async def test_another_threads_loop_is_refused_and_the_runtime_goes_on(runtime, other):
    flow = one_step()
    await runtime.run(flow, run_id="done")
    calls = [
        partial(runtime.run, flow),
        partial(runtime.start, flow),
        partial(runtime.resume, "done", flow),
        partial(runtime.resume_all, flow),
        partial(runtime.replay, "done", flow),
        partial(runtime.deny, "done", by="ops", reason="no"),
        partial(runtime.wait, "done"),
        partial(runtime.cancel, "done"),
        partial(runtime.sql, "SELECT 1"),
        partial(anext, runtime.follow("done")),
        runtime.runs,
        runtime.audit,
    ]
    for call in calls:
        elsewhere = partial(anyio.run, refusal_of, call, backend=other)
        refusal = await anyio.to_thread.run_sync(elsewhere)
        assert refusal.code == "call.on_loop" and "af.open_sync_runtime" in refusal.message
    assert (await runtime.run(flow)).status == "accepted"
    assert len(await runtime.runs()) == 2


@pytest.mark.anyio
@backends
@pytest.mark.parametrize("place", ["step", "tool"])
async def test_a_plain_def_that_awaits_the_runtime_on_its_own_loop_fails(runtime, other, place):
    def count() -> int:
        return len(anyio.run(runtime.runs, backend=other))

    counting, flow = af.tool(effect="read")(count), af.Flow("inside")
    flow.step(count if place == "step" else lambda: counting(), id="s", tools=[counting])
    with anyio.fail_after(30):
        run = await runtime.run(flow)
    assert run.status == "failed" and "another event loop" in run.failure.message


@pytest.mark.anyio
async def test_a_thread_can_hand_a_call_to_the_runtimes_own_loop(runtime):
    run = await anyio.to_thread.run_sync(anyio.from_thread.run, runtime.run, one_step())
    assert run.status == "accepted"


@backends
def test_a_runtime_that_closed_says_so_on_any_loop(store, other):
    async def leaked():
        async with af.open_runtime(store) as runtime:
            return runtime

    runtime = asyncio.run(leaked())
    for call in (runtime.runs, partial(runtime.run, one_step())):
        assert anyio.run(refusal_of, call, backend=other).code == "runtime.closed"


def test_a_second_loop_in_the_runtimes_own_thread_is_refused(store):
    async def host(opened, leave):
        async with af.open_runtime(store) as runtime:
            opened.set_result(runtime)
            await leave

    loop = asyncio.new_event_loop()
    opened, leave = loop.create_future(), loop.create_future()
    hosting = loop.create_task(host(opened, leave))
    runtime = loop.run_until_complete(opened)
    try:
        assert asyncio.run(refusal_of(runtime.runs)).code == "call.on_loop"
        assert loop.run_until_complete(runtime.runs()) == []
    finally:
        leave.set_result(None)
        loop.run_until_complete(hosting)
        loop.close()


@backends
def test_a_plain_def_step_and_another_loop_can_call_a_sync_runtime(store, other):
    flow = af.Flow("inside")
    flow.step(lambda: len(runtime.runs()), id="count")

    async def from_a_loop():
        return runtime.run(flow).outputs

    with af.open_sync_runtime(store, backend=other) as runtime:
        assert asyncio.run(from_a_loop()) == {"count": 1}


PRELUDE = """
import asyncio, os, sys, anyio, affidavit as af
store, backend = sys.argv[1:]
flow = af.Flow("one")
flow.step(lambda: 1, id="one")

def refused(call):
    try:
        call()
    except af.Refusal as refusal:
        print(refusal.code, flush=True)
"""


def printed_by(script, store, backend):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script, store, backend]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60).stdout.split()


@backends
def test_a_runtime_whose_loop_was_closed_under_it_is_refused(store, other):
    script = """
loop, opening = asyncio.new_event_loop(), af.open_runtime(store)
runtime = loop.run_until_complete(opening.__aenter__())
loop.close()
refused(lambda: anyio.run(runtime.runs, backend=backend))
os._exit(0)
"""
    assert printed_by(script, store, other) == ["runtime.closed"]


@backends
def test_a_forked_child_is_refused_and_its_parent_goes_on(store, other):
    script = """
def fork(runtime):
    if (child := os.fork()) == 0:
        refused(lambda: asyncio.run(runtime.run(flow)))
        os._exit(0)
    os.waitpid(child, 0)

async def main():
    async with af.open_runtime(store) as runtime:
        await anyio.to_thread.run_sync(fork, runtime)
        print((await runtime.run(flow)).status, len(await runtime.runs()))

anyio.run(main, backend=backend)
"""
    assert printed_by(script, store, other) == ["runtime.closed", "accepted", "1"]


@backends
def test_a_forked_child_can_leave_a_sync_runtimes_block_and_closes_nothing(store, other):
    script = """
import signal
with af.open_sync_runtime(store, backend=backend) as runtime:
    runtime.run(flow)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        refused(runtime.runs)
        sys.exit(0)
    print(os.waitpid(child, 0)[1], runtime.run(flow).status, runtime.audit().ok)
"""
    assert printed_by(script, store, other) == ["runtime.closed", "0", "accepted", "True"]
