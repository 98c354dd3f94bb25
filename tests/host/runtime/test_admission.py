"""Callers who wait while a runtime has `max_runs` runs in flight."""

import asyncio

import anyio
import pytest

import affidavit as af
from affidavit.actors.admission import AdmissionQueue
from tests.event_loops import in_virtual_time
from tests.waiting import until

pytestmark = pytest.mark.anyio
by_either_method = pytest.mark.parametrize("method", ["run", "start"])


class Held:
    """A flow whose runs all wait for `release`, and what became of those who asked for one."""

    def __init__(self):
        self.flow, self.release = af.Flow("held"), anyio.Event()
        self.entered, self.refusals = [], []

        @self.flow.step
        async def held(number: int) -> int:
            self.entered.append(number)
            await self.release.wait()
            return number

    async def call(self, method, inputs):
        try:
            await method(self.flow, inputs)
        except af.Refusal as refusal:
            self.refusals.append(refusal.code)

    async def queue(self, tasks, method, inputs):
        tasks.start_soon(self.call, method, inputs)
        await anyio.sleep(0.1)


@in_virtual_time
async def test_callers_of_run_and_start_are_served_in_order_of_arrival(anyio_backend, store):
    held = Held()
    async with af.open_runtime(store, max_runs=1) as runtime, anyio.create_task_group() as tasks:
        await runtime.start(held.flow, {"number": 0})
        for number in range(1, 8):
            await held.queue(tasks, (runtime.run, runtime.start)[number % 2], {"number": number})
        held.release.set()
        await until(lambda: len(held.entered) == 8)
    assert held.entered == list(range(8))


@by_either_method
@in_virtual_time
async def test_a_caller_who_gives_up_waiting_leaves_no_run(anyio_backend, store, method):
    held = Held()
    async with af.open_runtime(store, max_runs=1) as runtime:
        await runtime.start(held.flow, {"number": 0})
        with anyio.move_on_after(1):
            await getattr(runtime, method)(held.flow, {"number": 1})
        held.release.set()
        await runtime.run(held.flow, {"number": 2})
        assert len(await runtime.runs()) == 2
    assert held.entered == [0, 2]


@by_either_method
@in_virtual_time
async def test_closing_the_runtime_refuses_all_who_wait(anyio_backend, store, method):
    held = Held()
    async with anyio.create_task_group() as tasks, af.open_runtime(store, max_runs=1) as runtime:
        await runtime.start(held.flow, {"number": 0})
        for number in range(1, 6):
            await held.queue(tasks, getattr(runtime, method), {"number": number})
    assert (held.entered, held.refusals) == ([0], ["runtime.closed"] * 5)


@in_virtual_time
async def test_bad_inputs_are_refused_without_waiting(anyio_backend, store):
    held = Held()
    async with af.open_runtime(store, max_runs=1) as runtime:
        await runtime.start(held.flow, {"number": 0})
        with anyio.fail_after(30):
            await held.call(runtime.run, {"number": "one"})
    assert held.refusals == ["input.invalid"]


@in_virtual_time
async def test_a_run_that_waits_has_its_inputs_as_they_were_at_the_call(anyio_backend, store):
    held, flow, inputs = Held(), af.Flow("pays"), {"order": {"cents": [5]}}
    flow.step(lambda order: order, id="paid")
    async with af.open_runtime(store, max_runs=1) as runtime, anyio.create_task_group() as tasks:
        await runtime.start(held.flow, {"number": 0})
        tasks.start_soon(lambda: runtime.run(flow, inputs, run_id="waits"))
        await anyio.sleep(0.1)
        inputs["order"]["cents"][0] = 500
        inputs.clear()
        held.release.set()
        await runtime.run(held.flow, {"number": 1})
        assert (await runtime.get("waits")).outputs == {"paid": {"cents": [5]}}


@in_virtual_time
async def test_to_join_a_started_run_takes_no_place(anyio_backend, store):
    held = Held()
    async with af.open_runtime(store, max_runs=1) as runtime:
        started = await runtime.start(held.flow, {"number": 0})
        with anyio.fail_after(30):
            joined = await runtime.start(held.flow, {"number": 0}, run_id=started.id)
    assert (joined.id, joined.status) == (started.id, "running")


async def test_a_run_that_another_runtime_executes_keeps_no_place(anyio_backend, store):
    held, quick = Held(), af.Flow("quick")
    quick.step(lambda: 1, id="one")
    async with af.open_runtime(store) as owner, af.open_runtime(store, max_runs=1) as other:
        await owner.start(held.flow, {"number": 0}, run_id="theirs")
        with anyio.fail_after(30):
            joined = await other.start(held.flow, {"number": 0}, run_id="theirs")
            assert joined.status == "running"
            assert (await other.run(quick)).status == "accepted"


def test_a_place_that_comes_together_with_a_cancellation_goes_to_the_next():
    async def main():
        queue, claimant = AdmissionQueue(1), ("default", None)
        queue.take(claimant)
        first, second = (asyncio.create_task(queue.wait(claimant)) for _ in range(2))
        await asyncio.sleep(0)
        queue.give_back(claimant)
        first.cancel()
        await asyncio.wait_for(second, 30)
        assert first.cancelled() and queue.is_full
        queue.give_back(claimant)
        assert not (queue.is_full or queue.has(claimant))

    asyncio.run(main())
