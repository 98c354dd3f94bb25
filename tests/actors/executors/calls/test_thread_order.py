"""Threads end in the order in which they had their recorded answers."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextvars import copy_context

import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import assert_accepted, assert_replays, flow_of
from tests.event_loops import on_asyncio
from tests.waiting import PATIENCE_SECONDS

ORDER = "bdca"


@on_asyncio
@pytest.mark.parametrize("style", ["to_thread", "pool", "threads"])
async def test_a_slow_thread_is_not_overtaken(anyio_backend, store, monkeypatch, style):
    paid, live, seen = [], [True], {who: threading.Event() for who in ORDER}
    # A later pass waits for a thread as long as the run did, so the record gets long gaps.
    time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + len(paid) * PATIENCE_SECONDS * 10**9)

    @af.tool(effect="write")
    def pay(who: str) -> str:
        if turn := ORDER.index(who):
            assert seen[ORDER[turn - 1]].wait(PATIENCE_SECONDS)
        paid.append(who)
        return who

    def job(who):
        pay(who)
        if who == ORDER[0] and not live:
            time.sleep(0.03)  # The chance to overtake, which no thread may take.
        return who

    def note(who):
        seen[who].set()
        return who

    async def to_thread():
        jobs = [asyncio.create_task(asyncio.to_thread(job, who)) for who in "abcd"]
        return "".join([note(await each) for each in asyncio.as_completed(jobs)])

    def pool():
        # `as_completed` keeps the order only of jobs that end after its first item.
        first, watched = Future(), threading.Event()
        first.set_result(None)

        def watched_job(who):
            assert watched.wait(PATIENCE_SECONDS)
            return job(who)

        with ThreadPoolExecutor(4) as workers:
            jobs = [workers.submit(copy_context().run, watched_job, who) for who in "abcd"]
            next(ended := as_completed([first, *jobs]))
            watched.set()
            return "".join(note(each.result()) for each in ended)

    def threads():
        done = []

        def noted_job(who):
            done.append(job(who))
            note(who)

        jobs = [threading.Thread(target=copy_context().run, args=[noted_job, w]) for w in "abcd"]
        for each in jobs:
            each.start()
        for each in jobs:
            each.join()
        return "".join(done)

    flow = flow_of({"to_thread": to_thread, "pool": pool, "threads": threads}[style], pay)
    async with af.open_runtime(store, divergence_seconds=PATIENCE_SECONDS) as runtime:
        run = await runtime.run(flow, {})
        assert_accepted(run, ORDER)
        live.clear()
        await assert_replays(runtime, run, flow)
        assert_accepted(await runtime.fork(run.id, flow), ORDER)
    assert "".join(paid) == ORDER
