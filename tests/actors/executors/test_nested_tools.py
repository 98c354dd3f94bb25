import threading
from contextlib import suppress

import anyio
import pytest

import affidavit as af
from affidavit.actors.executors.calls import recovery
from tests.event_loops import in_virtual_time
from tests.waiting import until, until_run

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("effect", ["read", "model"])
async def test_only_a_write_may_call_a_write(runtime, bank, flow_of, effect):
    pay = bank.tool()

    @af.tool(effect=effect)
    async def innocent():
        return await pay(5)

    async def work():
        return await innocent()

    run = await runtime.run(flow_of(work, innocent, pay))
    assert (run.status, run.failure.code, bank.sent) == ("failed", "call.nested_write", [])


async def test_a_resent_write_does_not_repeat_the_writes_inside_it(runtime, bank, paying, flow_of):
    pay, faults = bank.tool(), [ConnectionError()]

    @af.tool(effect="write", idempotent=True)
    async def book():
        receipt = await pay(5)
        if faults:
            raise faults.pop()
        return receipt

    async def work():
        return [await book(), await pay(5)]

    flow = flow_of(work, book, pay)
    run = await runtime.run(flow)
    assert (run.status, bank.paid, len(set(bank.keys))) == ("accepted", [5, 5], 2)
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_an_inner_tools_error_does_not_say_that_the_outer_write_did_nothing(
    runtime, bank, flow_of
):
    faults = [af.ToolError("no such receipt yet")]

    @af.tool(effect="read")
    async def receipt():
        if faults:
            raise faults.pop()

    @af.tool(effect="write", retry=af.Retry(2, backoff_seconds=0))
    async def book():
        bank.paid.append(5)
        return await receipt()

    async def work():
        return await book()

    run = await runtime.run(flow_of(work, book, receipt))
    assert (run.status, bank.paid) == ("waiting", [5])


async def test_a_write_whose_inner_write_happened_cannot_say_that_nothing_did(
    runtime, bank, flow_of
):
    pay, seats = bank.tool(), [True, False]

    @af.tool(effect="write")
    async def book():
        await pay(5)
        if not seats.pop():
            raise af.ToolError("no seat")

    async def work():
        for _ in range(2):
            with suppress(af.ToolError):
                return await book()

    run = await runtime.run(flow_of(work, book, pay))
    assert (run.status, bank.paid) == ("waiting", [5])


async def test_an_inner_write_needs_its_own_approval(runtime, bank, flow_of, replays):
    pay = bank.tool(approval=True)

    @af.tool(effect="write", idempotent=True)
    async def book():
        with suppress(Exception):
            return await pay(5)

    async def work():
        return await book()

    flow = flow_of(work, book, pay)
    run = await runtime.run(flow)
    assert (run.status, bank.sent) == ("waiting", [])
    [approval] = [request for request in run.waiting_on if request.kind == "approval"]
    await runtime.approve(run.id, by="ops", request=approval.id)
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, bank.paid) == ({"work": "paid 5"}, [5])
    await replays(runtime, run, flow)


async def test_an_inner_unknown_write_is_not_sent_again_with_its_outer(
    runtime, bank, flow_of, replays
):
    pay = bank.tool("lose")

    @af.tool(effect="write", idempotent=True)
    async def book():
        return await pay(5)

    async def work():
        return await book()

    flow = flow_of(work, book, pay)
    run = await runtime.resume((await runtime.run(flow)).id, flow)
    [inner] = [request for request in run.waiting_on if request.tool == "pay"]
    await runtime.resolve(run.id, happened=True, result="seen", by="ops", request=inner.id)
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, bank.sent) == ({"work": "seen"}, [5])
    await replays(runtime, run, flow)


@pytest.mark.parametrize("asked_again", ["by a resend", "by its tool"])
@pytest.mark.parametrize("settled_by", [{"idempotent": True}, {"reconcile": af.NotHappened}])
async def test_an_inner_write_is_not_sent_again_while_its_thread_runs(
    reopen, flow_of, monkeypatch, asked_again, settled_by
):
    monkeypatch.setattr(recovery, "RECOVERY_SECONDS", 0.05)
    lands, sent = threading.Event(), []

    @af.tool(effect="write", **settled_by)
    def pay() -> str:
        sent.append(1)
        if len(sent) == 1:
            lands.wait()
        return "paid"

    @af.tool(effect="write", idempotent=True, timeout=0.3 if asked_again == "by a resend" else None)
    async def book(ctx: af.Context) -> str:
        if asked_again == "by its tool" and not sent:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ctx.call, pay)
                await until(lambda: sent)
                tasks.cancel_scope.cancel()
        return await ctx.call(pay)

    flow = flow_of(lambda: book(), book, pay)
    async with reopen() as runtime:
        try:
            run = await runtime.run(flow)
        finally:
            lands.set()
        assert (run.status, sent) == ("waiting", [1])
        await until_run(runtime, run.id, lambda run: "pay" not in [r.tool for r in run.waiting_on])
        run = await runtime.resume(run.id, flow)
    assert (run.status, run.outputs["work"], sent) == ("accepted", "paid", [1])


@in_virtual_time
async def test_a_tool_is_resent_only_once_the_write_that_was_cut_inside_it_is_reconciled(
    store, bank, flow_of
):
    pay = bank.tool("stall", reconcile=bank.look_up)

    @af.tool(effect="write", idempotent=True, timeout=60)
    async def book() -> str:
        return await pay(5)

    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow_of(lambda: book(), book, pay))
    assert (run.status, bank.sent, bank.paid) == ("accepted", [5, 5], [5])


@in_virtual_time
async def test_a_write_that_a_tool_gives_up_and_asks_for_again_is_settled_once(
    runtime, bank, flow_of
):
    faults = [ConnectionError()]

    async def look_up(cents):
        if faults:
            raise faults.pop()
        return await bank.look_up(cents)

    pay = bank.tool("drop", "hang", reconcile=look_up)

    @af.tool(effect="write", idempotent=True)
    async def book() -> str:
        with anyio.move_on_after(30):
            return await pay(5)
        return await pay(5)

    flow = flow_of(lambda: book(), book, pay)
    run = await runtime.resume((await runtime.run(flow)).id, flow)
    assert (run.status, run.outputs["work"], bank.paid) == ("accepted", "found 5", [5])
