"""Child flows that a step or a tool reaches again, on a resume, a retry, a resend or in a fork."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


@pytest.fixture
def paying_if_due(flow_of):
    def build(pay):
        async def work(due: int):
            return await pay(due) if due else None

        return flow_of(work, pay, name="child")

    return build


@pytest.mark.parametrize("way_on", ["resume", "fork"])
async def test_a_child_that_made_no_call_is_not_taken_for_a_new_one(
    runtime, bank, flow_of, paying_if_due, carry_on, way_on
):
    pay = bank.tool()

    async def work(ctx: af.Context):
        await ctx.run(paying_if_due(pay), {"due": 0})
        await pay(5)
        await ctx.ask("Done?")

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    for _ in range(2 if way_on == "fork" else 0):
        run = await runtime.fork(run.id, flow)
    run = await carry_on(runtime, run, flow)
    assert (run.status, bank.sent) == ("accepted", [5])


@pytest.mark.parametrize(
    ("dues", "status"), [([5, 5], "accepted"), ([5, 6], "interrupted")], ids=["same", "changed"]
)
async def test_a_resent_tool_is_held_to_the_child_that_it_ran(
    runtime, bank, flow_of, paying_if_due, dues, status
):
    pay, dues = bank.tool(), list(dues)

    @af.tool(effect="write", idempotent=True)
    async def settle() -> None:
        await af.current().run(paying_if_due(pay), {"due": dues.pop(0)})
        if dues:
            raise ConnectionError

    async def work():
        await settle()

    run = await runtime.run(flow_of(work, settle, pay))
    assert (run.status, bank.sent) == (status, [5])


@in_virtual_time
async def test_a_tool_is_not_resent_while_its_child_is_still_writing(runtime, bank, flow_of):
    pay, dues = bank.tool(), [5, 6]

    async def slow(due: int):
        await anyio.sleep(0.6)
        await pay(due)

    @af.tool(effect="write", idempotent=True, timeout=0.2, retry=af.Retry(2, backoff_seconds=0))
    async def settle() -> None:
        await af.current().run(flow_of(slow, pay, name="child"), {"due": dues.pop(0)})

    async def work():
        await settle()

    run = await runtime.run(flow_of(work, settle, pay))
    assert (run.status.sealed, dues, bank.sent) == (False, [], [5])


async def test_a_resent_tool_gets_past_its_child_to_the_write_that_followed(
    runtime, bank, flow_of, paying_if_due
):
    pay, faults = bank.tool(), [ConnectionError()]

    @af.tool(effect="write", idempotent=True)
    async def settle() -> None:
        await af.current().run(paying_if_due(pay), {"due": 5})
        await pay(6)
        if faults:
            raise faults.pop()

    async def work():
        await settle()

    run = await runtime.run(flow_of(work, settle, pay))
    assert (run.status, bank.sent) == ("accepted", [5, 6])


@pytest.mark.parametrize(
    ("began", "status", "paid"), [("before", "accepted", [6, 5]), ("after", "failed", [6])]
)
async def test_a_child_can_replace_a_failed_write_only_if_it_began_after_the_failure(
    runtime, bank, flow_of, began, status, paid
):
    pay, other = bank.tool("decline"), bank.tool(name="other")
    started, declined = anyio.Event(), anyio.Event()

    async def late():
        started.set()
        await declined.wait()
        await other(6)

    child = flow_of(late, other, name="child")

    async def work(ctx: af.Context):
        error = None
        async with anyio.create_task_group() as tasks:
            if began == "before":
                tasks.start_soon(ctx.run, child)
                await started.wait()
            try:
                await pay(5)
            except af.ToolError as raised:
                error = raised
                declined.set()
            if began == "after":
                await ctx.run(child)
        if error:
            raise error

    run = await runtime.run(flow_of(work, pay, other, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, bank.paid) == (status, paid)
