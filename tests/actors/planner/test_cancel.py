import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


async def test_a_cancel_that_races_the_finish_reports_the_one_outcome(runtime, bank, paying):
    flow = paying(bank.tool(), 5)
    for milliseconds in range(12):
        run = await runtime.start(flow)
        await anyio.sleep(milliseconds / 2000)
        told = await runtime.cancel(run.id)
        assert told.status in ("accepted", "cancelled")
        assert (await runtime.resume(run.id, flow)).status == told.status
    assert (await runtime.audit()).ok


@in_virtual_time
async def test_a_write_in_flight_gets_its_grace_and_nothing_follows(store, bank, paying, replays):
    @af.tool(effect="write")
    async def pay(cents: int):
        bank.sent.append(cents)
        await anyio.sleep(0.2)

    flow = paying(pay, 1, 2)
    async with af.open_runtime(store, grace_seconds=20) as runtime:
        run = await runtime.start(flow)
        await bank.receives(1)
        run = await runtime.cancel(run.id, by="ops")
        [step] = (await runtime.trace(run.id)).steps
        assert (run.status, [call.status for call in step.calls]) == ("cancelled", ["returned"])
        await replays(runtime, run, flow)


async def test_a_write_cut_by_a_cancel_is_unknown_until_resolved(runtime, bank, paying, replays):
    flow = paying(bank.tool("stall", idempotent=True), 5)
    run = await runtime.start(flow)
    await bank.receives(1)
    run = await runtime.cancel(run.id)
    assert (run.status, run.failure.code) == ("waiting", "run.cancelled")
    assert (await runtime.resume(run.id, flow)).status == "waiting"
    run = await runtime.resolve(run.id, happened=False, by="ops")
    assert (run.status, bank.sent) == ("cancelled", [5])
    await replays(runtime, run, flow)


async def test_a_write_cut_by_a_cancel_is_reconciled(runtime, bank, paying, replays):
    flow = paying(bank.tool("hang", reconcile=bank.look_up), 5, 6)
    run = await runtime.start(flow)
    await bank.receives(1)
    run = await runtime.cancel(run.id)
    assert (run.status, bank.sent) == ("cancelled", [5])
    await replays(runtime, run, flow)


@pytest.mark.parametrize("approved", [False, True])
async def test_a_cancelled_run_never_sends_what_it_waited_for(
    runtime, bank, paying, replays, approved
):
    flow = paying(bank.tool(approval=True), 5)
    run = await runtime.run(flow)
    if approved:
        await runtime.approve(run.id, by="ops")
    assert (await runtime.cancel(run.id)).waiting_on == ()
    with pytest.raises(af.Refusal):
        await runtime.approve(run.id, by="ops")
    assert ((await runtime.resume(run.id, flow)).status, bank.sent) == ("cancelled", [])
    await replays(runtime, run, flow)


async def test_a_step_that_swallows_its_cancellation_is_not_accepted(runtime, bank, flow_of):
    pay, entered = bank.tool(), anyio.Event()

    async def work():
        try:
            entered.set()
            await anyio.sleep_forever()
        except BaseException:
            with anyio.CancelScope(shield=True), pytest.raises(af.Refusal):
                await pay(5)
        return "all is well"

    run = await runtime.start(flow_of(work, pay))
    await entered.wait()
    run = await runtime.cancel(run.id)
    assert (run.status, run.outputs, bank.sent) == ("cancelled", {}, [])
