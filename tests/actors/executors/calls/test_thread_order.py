"""Threads end in the order in which they had their recorded answers."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context

import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import assert_accepted, assert_replays, flow_of
from tests.event_loops import on_asyncio

ORDER = "bdca"


@on_asyncio
@pytest.mark.parametrize("style", ["to_thread", "pool", "threads"])
async def test_a_slow_thread_is_not_overtaken(runtime, style):
    paid, live, seen = [], [True], {who: threading.Event() for who in ORDER}

    @af.tool(effect="write")
    def pay(who: str) -> str:
        if turn := ORDER.index(who):
            assert seen[ORDER[turn - 1]].wait(30)
            time.sleep(0.25)
        paid.append(who)
        return who

    def job(who):
        pay(who)
        if who == ORDER[0] and not live:
            time.sleep(0.03)
        return who

    def note(who):
        seen[who].set()
        return who

    async def to_thread():
        jobs = [asyncio.create_task(asyncio.to_thread(job, who)) for who in "abcd"]
        return "".join([note(await each) for each in asyncio.as_completed(jobs)])

    def pool():
        with ThreadPoolExecutor(4) as workers:
            jobs = [workers.submit(copy_context().run, job, who) for who in "abcd"]
            return "".join(note(each.result()) for each in as_completed(jobs))

    def threads():
        done = []
        jobs = [
            threading.Thread(
                target=copy_context().run, args=[lambda w=w: done.append(note(job(w)))]
            )
            for w in "abcd"
        ]
        for each in jobs:
            each.start()
        for each in jobs:
            each.join()
        return "".join(done)

    flow = flow_of({"to_thread": to_thread, "pool": pool, "threads": threads}[style], pay)
    run = await runtime.run(flow, {})
    assert_accepted(run, ORDER)
    live.clear()
    await assert_replays(runtime, run, flow)
    assert_accepted(await runtime.fork(run.id, flow), ORDER)
    assert "".join(paid) == ORDER
