"""Independent work overlaps, within the runtime's bounds."""

import threading
import time

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.waiting import until

pytestmark = pytest.mark.anyio


class Crowd:
    """Holds its visitors until `size` are inside together, and remembers the most it saw."""

    def __init__(self, size):
        self.size, self.inside, self.most = size, set(), 0
        self.full = threading.Event()

    def enter(self):
        self.inside.add(visitor := object())
        self.most = max(self.most, len(self.inside))
        if self.most >= self.size:
            self.full.set()
        return visitor

    async def visit(self):
        visitor = self.enter()
        # Lingering gives a visitor too many the chance to come in.
        await anyio.sleep(0.02)
        await until(self.full.is_set)
        self.inside.remove(visitor)

    def visit_in_thread(self):
        visitor = self.enter()
        assert self.full.wait(30)
        time.sleep(0.02)
        self.inside.remove(visitor)


def wide_flow(step, width, tools=()):
    flow = af.Flow("wide")
    for index in range(width):
        flow.step(step, id=f"s{index}", tools=tools)
    return flow


@in_virtual_time
async def test_steps_overlap_up_to_max_steps(anyio_backend, store):
    crowd = Crowd(3)
    async with af.open_runtime(store, max_steps=3) as runtime:
        runs = [await runtime.start(wide_flow(crowd.visit, 2)) for _ in range(5)]
        assert {(await runtime.wait(run.id)).status for run in runs} == {"accepted"}
    assert crowd.most == 3


@in_virtual_time
async def test_runs_overlap_up_to_max_runs(anyio_backend, store):
    crowd = Crowd(2)
    flow = wide_flow(crowd.visit, 1)
    async with af.open_runtime(store, max_runs=2) as runtime:
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(runtime.run, flow)
        assert [run.status for run in await runtime.runs()] == ["accepted"] * 8
    assert crowd.most == 2


async def test_plain_steps_overlap_up_to_max_threads(anyio_backend, store):
    crowd = Crowd(3)
    async with af.open_runtime(store, max_threads=3) as runtime:
        assert (await runtime.run(wide_flow(crowd.visit_in_thread, 9))).status == "accepted"
    assert crowd.most == 3


async def test_plain_tools_of_async_steps_overlap_up_to_max_threads(anyio_backend, store):
    crowd = Crowd(3)
    visit = af.tool(effect="read", name="visit")(lambda: crowd.visit_in_thread())

    async def step(ctx: af.Context):
        await ctx.call(visit)

    async with af.open_runtime(store, max_threads=3) as runtime:
        assert (await runtime.run(wide_flow(step, 20, [visit]))).status == "accepted"
    assert crowd.most == 3


async def test_the_smallest_bounds_still_let_nested_work_finish(anyio_backend, store):
    inner = af.tool(effect="read", name="inner")(lambda: 1)
    outer = af.tool(effect="read", name="outer")(lambda: inner() + 1)
    child = wide_flow(lambda: outer(), 2, [inner, outer])

    async def parent(ctx: af.Context):
        return sum((await ctx.run(child)).outputs.values()) + await ctx.call(outer)

    flow = wide_flow(parent, 2, [inner, outer])

    @flow.check
    def six(s0) -> bool:
        return s0 == 6

    async with af.open_runtime(store, max_runs=1, max_steps=1, max_threads=1) as runtime:
        with anyio.fail_after(30):
            run = await runtime.run(flow)
    assert (run.status, run.outputs) == ("accepted", {"s0": 6, "s1": 6})


async def test_a_hundred_blocked_threads_starve_neither_the_store_nor_the_host(
    anyio_backend, store
):
    release, blocked = threading.Event(), []

    def block():
        blocked.append(1)
        release.wait(60)

    @af.tool(effect="write")
    async def pay() -> int:
        return 1

    async def step():
        return await pay()

    async with af.open_runtime(store, max_threads=100) as runtime:
        try:
            with anyio.fail_after(30):
                slow = await runtime.start(wide_flow(block, 100))
                await until(lambda: len(blocked) >= 100)
                assert await anyio.to_thread.run_sync(len, blocked) == 100
                anyio.to_thread.current_default_thread_limiter().total_tokens = 1
                async with anyio.to_thread.current_default_thread_limiter():
                    assert (await runtime.run(wide_flow(step, 1, [pay]))).status == "accepted"
                    assert (await runtime.audit()).ok
        finally:
            anyio.to_thread.current_default_thread_limiter().total_tokens = 40
            release.set()
        assert (await runtime.wait(slow.id)).status == "accepted"


@pytest.mark.slow
@pytest.mark.parametrize(("inbox_size", "width"), [(1024, 2500), (1, 200)])
async def test_full_inboxes_do_not_deadlock(anyio_backend, store, monkeypatch, inbox_size, width):
    monkeypatch.setattr("affidavit.actors.mail.channels.INBOX_SIZE", inbox_size)
    keys = []

    @af.tool(effect="write")
    async def pay(ctx: af.Context) -> str:
        keys.append(ctx.idempotency_key)
        return ctx.step

    async def step():
        return await pay()

    async def allowed(call, calls):
        return True

    flow = wide_flow(step, width, [pay])
    flow.guard(tools=[pay])(allowed)
    async with af.open_runtime(store) as runtime:
        with anyio.fail_after(100):
            run = await runtime.run(flow)
    assert run.status == "accepted"
    assert len(keys) == len(set(keys)) == len(run.outputs) == width


async def test_a_run_that_waits_for_a_person_takes_up_no_room(anyio_backend, store):
    async def step(ctx: af.Context):
        return await ctx.ask("go on?")

    async with af.open_runtime(store, max_runs=1, max_steps=1) as runtime:
        with anyio.fail_after(30):
            runs = [await runtime.run(wide_flow(step, 2)) for _ in range(3)]
    assert [(run.status, len(run.waiting_on)) for run in runs] == [("waiting", 2)] * 3


async def test_a_full_runtime_still_answers_about_runs_that_it_already_has(anyio_backend, store):
    quick = wide_flow(lambda: 1, 1)

    async def forever():
        await anyio.sleep_forever()

    async with af.open_runtime(store, max_runs=1) as runtime:
        done = await runtime.run(quick)
        busy = await runtime.start(wide_flow(forever, 1))
        with anyio.fail_after(30):
            assert await runtime.get(done.id) == await runtime.wait(done.id) == done
            assert (await runtime.cancel(busy.id)).status == "cancelled"
            assert (await runtime.run(quick)).status == "accepted"


@in_virtual_time
async def test_a_caller_past_the_limit_runs_with_the_inputs_that_it_gave(anyio_backend, store):
    flow, release, seen = af.Flow("held"), anyio.Event(), []

    @flow.step
    async def held(notes: list[str]) -> None:
        seen.append(notes)
        await release.wait()

    notes = ["early"]
    async with af.open_runtime(store, max_runs=1) as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.run, flow, {"notes": ["first"]})
        await until(lambda: seen)
        tasks.start_soon(runtime.run, flow, {"notes": notes})
        await anyio.sleep(1)
        notes.append("late")
        release.set()
    assert seen == [["first"], ["early"]]
