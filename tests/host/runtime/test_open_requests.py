"""`runtime.requests` lists what is open, oldest first."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.host.runtime.parked import approved, interview, payment
from tests.storage.either import sql

pytestmark = pytest.mark.anyio


async def test_requests_are_the_tenants_open_ones_oldest_first(runtime):
    flow, talk = payment([]), interview()
    asking = await runtime.run(talk)
    paying = await runtime.run(flow, {"cents": 1})
    await approved(runtime, flow, 2)
    await runtime.cancel((await runtime.run(flow, {"cents": 3})).id)
    await runtime.run(flow, {"cents": 4}, tenant="other")
    assert await runtime.requests() == [*asking.waiting_on, *paying.waiting_on]
    await runtime.answer(asking.id, "Ann", by="ann")
    asking = await runtime.resume(asking.id, talk)
    assert await runtime.requests() == [*paying.waiting_on, *asking.waiting_on]
    assert await runtime.requests(limit=1) == [*paying.waiting_on]
    assert await runtime.requests(kind="question") == [*asking.waiting_on]
    assert await runtime.requests(session="none") == await runtime.requests(limit=0) == []
    for bad in ({"kind": "approvals"}, {"limit": -1}, {"session": 3}):
        with pytest.raises(af.Refusal):
            await runtime.requests(**bad)


@in_virtual_time
async def test_a_sessions_request_is_listed_until_its_deadline_even_with_no_host(store):
    flow = af.Flow("brief")

    @flow.step
    async def ask(ctx: af.Context) -> str:
        return await ctx.ask("There?", timeout=60)

    async with af.open_runtime(store) as runtime:
        await runtime.run(flow)
        run = await runtime.run(flow, session="chat")
        assert [request.run_id for request in await runtime.requests(session="chat")] == [run.id]
        await anyio.sleep(61)
        assert await runtime.requests() == []
        assert await runtime.request_count() == 0


@pytest.mark.slow
async def test_a_row_whose_request_has_ended_is_passed_over(store):
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(payment([]), {"cents": 1})
    row = f"('default', '{run.id}', 1, 'old', 'approval')"
    sql(store, f"INSERT INTO open_requests (tenant, run_id, position, id, kind) VALUES {row}")
    async with af.open_runtime(store) as runtime:
        assert await runtime.requests(limit=1) == [*run.waiting_on]
