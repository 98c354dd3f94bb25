import errno
import os
from contextlib import suppress

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("effect", ["write", "model"])
@pytest.mark.folder_only
async def test_nothing_is_sent_or_reported_when_its_sync_fails(
    reopen, flow_of, monkeypatch, effect
):
    sent, ready = [], anyio.Event()

    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    @af.tool(effect=effect)
    async def act():
        sent.append(1)

    async def work():
        await ready.wait()
        await act()

    with suppress(af.Refusal):
        async with reopen() as runtime:
            run = await runtime.start(flow_of(work, act))
            monkeypatch.setattr(os, "fdatasync", fail, raising=False)
            ready.set()
            with pytest.raises(af.Refusal):
                await runtime.wait(run.id)
    assert sent == []


async def test_a_write_cut_by_a_crash_is_never_blindly_resent(runtime, bank, paying, crash_image):
    flow = paying(bank.tool("succeed", "hang"), 1, 2, 3)
    run = await runtime.start(flow)
    await bank.receives(2)
    async with af.open_runtime(crash_image()) as restarted:
        assert (await restarted.get(run.id)).status == "interrupted"
        for _ in range(2):
            [request] = (await restarted.resume(run.id, flow)).waiting_on
        assert (request.kind, request.arguments) == ("unknown_outcome", {"cents": 2})
        await restarted.resolve(run.id, happened=True, result="seen", by="ops")
        run = await restarted.resume(run.id, flow)
        assert (await restarted.audit()).ok
    assert (run.outputs["work"], bank.sent) == (["paid 1", "seen", "paid 3"], [1, 2, 3])


async def test_a_receipt_is_written_before_the_step_sees_it(runtime, bank, flow_of, crash_image):
    pay, images = bank.tool(), []

    async def work():
        receipt = await pay(5)
        if not images:
            images.append(crash_image())
        return receipt

    flow = flow_of(work, pay)
    run = await runtime.run(flow)
    async with af.open_runtime(images[0]) as restarted:
        run = await restarted.resume(run.id, flow)
    assert (run.outputs, bank.sent) == ({"work": "paid 5"}, [5])


async def test_a_result_given_to_the_host_survives_a_crash(runtime, bank, paying, crash_image):
    run = await runtime.run(paying(bank.tool(), 5))
    async with af.open_runtime(crash_image()) as restarted:
        kept = await restarted.get(run.id)
    assert (kept.status, kept.outputs) == ("accepted", run.outputs)


@in_virtual_time
async def test_a_slow_write_has_one_owner_and_is_sent_once(runtime, bank, paying):
    @af.tool(effect="write", idempotent=True)
    async def pay(cents: int):
        bank.sent.append(cents)
        await anyio.sleep(0.5)

    flow = paying(pay, 5)
    run = await runtime.start(flow, run_id="order-1")
    await bank.receives(1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.resume, run.id, flow)
        tasks.start_soon(runtime.resume_all, flow)
        run = await runtime.run(flow, run_id="order-1")
    assert (run.status, bank.sent) == ("accepted", [5])
