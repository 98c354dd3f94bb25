"""Waiting for the store is not active time."""

import anyio
import pytest

import affidavit as af
from affidavit.actors.store.thread import StoreThread
from tests.actors.executors.calls.rigs import flow_of
from tests.event_loops import in_virtual_time


@pytest.fixture
def stalls(monkeypatch):
    """Each number of seconds that is put into it holds up one use of the store's thread."""
    coming, call = [], StoreThread.call

    async def slow_call(thread, work):
        if coming:
            await anyio.sleep(coming.pop())
        return await call(thread, work)

    monkeypatch.setattr(StoreThread, "call", slow_call)
    monkeypatch.setattr(StoreThread, "call_inline_if_fast", slow_call)
    return coming


def transfer(stalls, done, seconds_each, **options):
    @af.tool(effect="write")
    async def write(what: str) -> None:
        await anyio.sleep(seconds_each)
        done.append(what)
        stalls.append(60)

    async def work() -> None:
        await write("debit")
        await write("credit")

    return flow_of(work, write, **options)


@pytest.mark.parametrize("limit", [{"budget": af.Budget(seconds=5)}, {"timeout": 5}])
@in_virtual_time
async def test_a_stalled_store_uses_up_no_budget_or_timeout(store, stalls, limit):
    flow = transfer(stalls, done := [], 2, **limit)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (run.status, done) == ("accepted", ["debit", "credit"])
    assert 4 <= run.spent.seconds < 4.5


@in_virtual_time
async def test_the_rest_of_the_time_still_counts(store, stalls):
    flow = transfer(stalls, done := [], 3, budget=af.Budget(seconds=5))
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
    assert (run.failure.code, done) == ("budget.seconds", ["debit"])
    assert run.spent.seconds == pytest.approx(5, abs=0.01)
