import threading

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.waiting import until, until_run

pytestmark = pytest.mark.anyio

QUICKLY = af.Retry(3, backoff_seconds=0)


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def blocking(bank, release):
    """A write whose thread pays only once it is released."""

    def build(**options):
        @af.tool(effect="write", **options)
        def pay(cents: int) -> str:
            bank.sent.append(cents)
            release.wait(30)
            bank.paid.append(cents)
            return "late"

        return pay

    return build


@pytest.mark.parametrize("fault", ["lose", "hang"])
@in_virtual_time
async def test_no_retry_resends_an_unknown_write(runtime, bank, paying, replays, fault):
    flow = paying(bank.tool(fault, timeout=0.1, retry=QUICKLY), 5, 6, retry=QUICKLY)
    run = await runtime.resume((await runtime.run(flow)).id, flow)
    [request] = run.waiting_on
    assert (request.kind, request.tool, bank.sent) == ("unknown_outcome", "pay", [5])
    await runtime.resolve(run.id, happened=True, result="seen", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, bank.sent) == ({"work": ["seen", "paid 6"]}, [5, 6])
    await replays(runtime, run, flow)


async def test_a_write_resolved_as_not_happened_is_sent_once_more(
    runtime, bank, paying, refused, replays
):
    flow = paying(bank.tool("drop", "drop"), 5)
    run = await runtime.run(flow)
    await runtime.resolve(run.id, happened=False, by="ops")
    with refused("request.answered"):
        await runtime.resolve(run.id, happened=True, by="ops")
    [request] = (await runtime.resume(run.id, flow)).waiting_on
    with refused("request.ambiguous"):
        await runtime.resolve(run.id, happened=False, by="ops")
    await runtime.resolve(run.id, happened=False, by="ops", request=request.id)
    run = await runtime.resume(run.id, flow)
    assert (run.status, bank.sent, len(set(bank.keys))) == ("accepted", [5, 5, 5], 1)
    await replays(runtime, run, flow)


async def test_a_result_that_cannot_be_stored_leaves_the_write_unknown(runtime, bank, paying):
    @af.tool(effect="write", retry=QUICKLY)
    async def pay(cents: int):
        bank.paid.append(cents)
        return object()

    run = await runtime.run(paying(pay, 5, retry=QUICKLY))
    assert (run.status, bank.paid) == ("waiting", [5])


@in_virtual_time
async def test_an_idempotent_write_is_resent_with_its_key(runtime, bank, paying, replays):
    flow = paying(bank.tool("drop", "stall", idempotent=True, timeout=0.1, retry=QUICKLY), 5)
    run = await runtime.run(flow)
    assert (run.status, len(bank.keys), len(set(bank.keys))) == ("accepted", 3, 1)
    await replays(runtime, run, flow)


async def test_a_declined_resend_does_not_prove_that_the_first_send_failed(runtime, bank, paying):
    pay = bank.tool("lose", "decline", "decline", idempotent=True, retry=QUICKLY)
    run = await runtime.run(paying(pay, 5))
    assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]


@pytest.mark.parametrize(
    ("fault", "result", "sent"), [("lose", "found 5", [5]), ("drop", "paid 5", [5, 5])]
)
async def test_reconcile_says_what_happened(runtime, bank, paying, replays, fault, result, sent):
    flow = paying(bank.tool(fault, reconcile=bank.look_up), 5)
    run = await runtime.run(flow)
    assert (run.outputs, bank.sent, bank.paid) == ({"work": [result]}, sent, [5])
    await replays(runtime, run, flow)


async def test_any_other_answer_from_reconcile_leaves_it_to_a_person(runtime, bank, paying):
    answers = [None, False, True, af.NotHappened]

    def unsure():
        return answers.pop()

    flow = paying(bank.tool("lose", reconcile=unsure), 5)
    for _ in range(5):  # the last time, it raises
        run = await runtime.run(flow, run_id="order-1")
        assert (run.status, bank.sent) == ("waiting", [5])
    assert answers == []


async def test_a_failed_run_is_not_sealed_over_an_unknown_write(runtime, bank, paying, replays):
    flow = paying(bank.tool("lose"), 5)

    @flow.step
    async def other():
        await bank.receives(1)
        raise ValueError("broken")

    run = await runtime.run(flow)
    assert (run.status, run.failure.code) == ("waiting", "step.failed")
    run = await runtime.resolve(run.id, happened=False, by="ops")
    assert (run.status, bank.sent) == ("failed", [5])
    await replays(runtime, run, flow)


async def test_a_thread_past_its_timeout_cannot_be_resolved_and_its_receipt_is_kept(
    runtime, bank, paying, blocking, release, refused, replays
):
    flow = paying(blocking(timeout=0.1, retry=QUICKLY), 5)
    run = await runtime.run(flow)
    with refused("run.busy"):
        await runtime.resolve(run.id, happened=False, by="ops")
    assert (await runtime.resume(run.id, flow)).status == "waiting"
    release.set()
    await until_run(runtime, run.id, lambda run: not run.waiting_on)
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, bank.sent) == ({"work": ["late"]}, [5])
    await replays(runtime, run, flow)


@pytest.mark.parametrize("recovery", ["idempotent", "reconcile"])
async def test_recovery_waits_for_a_thread_that_is_still_executing(
    runtime, bank, paying, blocking, release, recovery
):
    options = {"idempotent": True} if recovery == "idempotent" else {"reconcile": bank.look_up}
    run = await runtime.start(paying(blocking(timeout=0.1, retry=QUICKLY, **options), 5))
    await bank.receives(1)
    with anyio.move_on_after(0.3):
        await runtime.wait(run.id)
    release.set()
    assert ((await runtime.wait(run.id)).outputs, bank.sent) == ({"work": ["late"]}, [5])


@pytest.mark.slow
async def test_a_thread_that_outlives_its_runtime_keeps_the_run_from_the_next(
    reopen, bank, paying, blocking, release, refused
):
    flow = paying(blocking(reconcile=bank.look_up), 5)
    async with reopen() as runtime:
        await runtime.start(flow, run_id="order-1")
        await bank.receives(1)
    async with reopen() as runtime:
        with refused("run.busy"):
            await runtime.resume("order-1", flow)
        with refused("run.busy"):
            await runtime.resolve("order-1", happened=False, by="ops")
        release.set()

        async def resumed():
            run = (await runtime.resume_all(flow))["order-1"]
            return None if isinstance(run, af.Refusal) else run

        run = await until(resumed)
    assert (run.status, bank.sent) == ("accepted", [5])
