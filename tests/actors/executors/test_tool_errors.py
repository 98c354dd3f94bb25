"""Tools' errors, timeouts and retries, where the outcome is known."""

import gc
from contextlib import suppress

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.waiting import until

pytestmark = pytest.mark.anyio

QUICKLY = af.Retry(3, backoff_seconds=0)


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code


async def test_the_step_gets_the_same_copy_of_an_error_on_every_pass(
    runtime, flow_of, carry_on, replays
):
    raised, caught = [], []

    @af.tool(effect="write", raises=[Declined])
    async def pay():
        raised.append(Declined(code=51))
        raise raised[0]

    async def work(ctx: af.Context):
        try:
            await pay()
        except Declined as error:
            caught.append((error is raised[0], str(error), error.code))
        await ctx.ask("Done?")

    flow = flow_of(work, pay)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (len(raised), caught) == (1, [(False, "declined with 51", 51)] * 2)
    await replays(runtime, run, flow)


async def test_an_error_whose_class_is_gone_becomes_a_tool_error(runtime, flow_of, carry_on):
    classes, caught = [type("Vanishing", (Exception,), {})], []

    @af.tool(effect="read")
    async def fetch():
        raise classes[0]("no luck")

    async def work(ctx: af.Context):
        try:
            await fetch()
        except Exception as error:
            caught.append((type(error).__name__, str(error)))
        await ctx.ask("Done?")

    flow = flow_of(work, fetch)
    run = await runtime.run(flow)
    classes.pop().__qualname__ = "Renamed"
    gc.collect()
    await carry_on(runtime, run, flow)
    assert caught == [("Vanishing", "no luck"), ("ToolError", "Vanishing: no luck")]


async def test_a_declined_write_is_retried_with_one_key_up_to_its_attempts(
    runtime, bank, paying, replays
):
    flow = paying(bank.tool("decline", "decline", "succeed", *["decline"] * 9, retry=QUICKLY), 1, 2)
    run = await runtime.run(flow)
    assert (run.status, bank.sent, len(set(bank.keys))) == ("failed", [1, 1, 1, 2, 2, 2], 2)
    assert run.spent.calls == 6
    await replays(runtime, run, flow)


@pytest.mark.parametrize("level", ["tool", "step"])
@in_virtual_time
async def test_a_retry_waits_out_its_backoff(runtime, bank, paying, level):
    slowly = {"retry": af.Retry(2, backoff_seconds=30)}
    pay = bank.tool("decline", **(slowly if level == "tool" else {}))
    run = await runtime.start(paying(pay, 5, **(slowly if level == "step" else {})))
    with anyio.move_on_after(0.3):
        await runtime.wait(run.id)
    assert ((await runtime.cancel(run.id)).status, bank.sent) == ("cancelled", [5])


@in_virtual_time
async def test_a_read_that_times_out_is_retried_and_then_raises(runtime, flow_of, replays):
    tries = []

    @af.tool(effect="read", timeout=0.05, retry=QUICKLY)
    async def fetch():
        tries.append(1)
        await anyio.sleep_forever()

    async def work():
        try:
            return await fetch()
        except TimeoutError:
            return "timed out"

    flow = flow_of(work, fetch)
    run = await runtime.run(flow)
    assert (run.outputs, len(tries)) == ({"work": "timed out"}, 3)
    await replays(runtime, run, flow)


async def test_a_step_retry_makes_only_its_failed_calls_anew(runtime, bank, paying, replays):
    flow = paying(bank.tool("succeed", "decline"), 1, 2, 3, retry=QUICKLY)
    run = await runtime.run(flow)
    assert (run.status, bank.sent, bank.paid) == ("accepted", [1, 2, 2, 3], [1, 2, 3])
    assert bank.keys[1] == bank.keys[2]
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_step_retry_that_changes_its_write_diverges(runtime, bank, flow_of):
    pay = bank.tool()

    async def work():
        await pay(5 + len(bank.sent))
        raise ValueError

    run = await runtime.run(flow_of(work, pay, retry=QUICKLY))
    assert (run.status, run.failure.code, bank.sent) == ("interrupted", "resume.diverged", [5])


@in_virtual_time
async def test_a_step_that_times_out_is_retried_without_its_write(runtime, bank, flow_of, replays):
    pay, naps = bank.tool(), [60]

    async def work():
        receipt = await pay(5)
        await anyio.sleep(naps.pop() if naps else 0)
        return receipt

    flow = flow_of(work, pay, timeout=0.3, retry=QUICKLY)
    run = await runtime.run(flow)
    assert (run.outputs, bank.sent) == ({"work": "paid 5"}, [5])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_a_step_timeout_that_cuts_a_write_does_not_resend_it(runtime, bank, paying, replays):
    flow = paying(bank.tool("hang"), 5, timeout=0.3, retry=QUICKLY)
    run = await runtime.run(flow)
    await runtime.resolve(run.id, happened=True, result="seen", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, bank.sent) == ({"work": ["seen"]}, [5])
    await replays(runtime, run, flow)


async def test_a_step_retry_does_not_redo_a_write_that_a_fallback_replaced(
    runtime, bank, flow_of, replays
):
    pay, faults = bank.tool("decline"), [ValueError()]

    async def work():
        try:
            await pay(5)
        except af.ToolError:
            await pay(5)
        if faults:
            raise faults.pop()

    flow = flow_of(work, pay, retry=af.Retry(2, backoff_seconds=0))
    run = await runtime.run(flow)
    assert (run.status, bank.paid) == ("accepted", [5])
    await replays(runtime, run, flow)


async def test_a_step_retry_does_not_redo_a_mapped_write_that_a_fallback_replaced(
    runtime, bank, flow_of
):
    pay, faults = bank.tool("decline"), [ValueError()]

    async def work(ctx: af.Context):
        try:
            await ctx.map(pay, [5])
        except af.ToolError:
            await pay(5)
        if faults:
            raise faults.pop()

    run = await runtime.run(flow_of(work, pay, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, bank.paid) == ("accepted", [5])


async def test_a_step_retry_does_not_redo_a_write_that_a_second_round_replaced(
    runtime, bank, flow_of
):
    pay, faults = bank.tool("decline"), [ValueError()]

    async def work(ctx: af.Context):
        for _ in range(2):
            with suppress(af.ToolError):
                await ctx.map(pay, [5])
                break
        if faults:
            raise faults.pop()

    run = await runtime.run(flow_of(work, pay, retry=af.Retry(2, backoff_seconds=0)))
    assert (run.status, bank.paid) == ("accepted", [5])


@pytest.mark.parametrize("sent", ["ab", "ba"])
@pytest.mark.parametrize("at_first", ["ab", "ba"])
@pytest.mark.parametrize("at_last", ["ab", "ba"])
@in_virtual_time
async def test_every_pass_meets_a_retrys_errors_in_the_order_of_its_last_attempt(
    runtime, bank, flow_of, carry_on, replays, sent, at_first, at_last
):
    note = bank.tool(name="note", approval=True)
    orders, seen = [at_first, at_last], []

    @af.tool(effect="read")
    async def look(name: str):
        await until(lambda: orders[0][len(seen)] == name)
        raise af.ToolError(name)

    async def tries(name):
        with pytest.raises(af.ToolError):
            await look(name)
        seen.append(name)

    async def work():
        seen.clear()
        async with anyio.create_task_group() as tasks:
            for name in sent:
                tasks.start_soon(tries, name)
        if len(orders) > 1:
            raise LookupError(orders.pop(0))
        return await note("ab".index(seen[0]) + 1)

    flow = flow_of(work, look, note, retry=QUICKLY)
    run = await carry_on(runtime, await runtime.run(flow), flow)
    assert (run.status, bank.sent) == ("accepted", ["ab".index(at_last[0]) + 1])
    await replays(runtime, run, flow)


@pytest.mark.parametrize(
    ("raises", "status"), [(OSError, "waiting"), ((OSError, TimeoutError), "failed")]
)
async def test_a_timeout_proves_nothing_for_being_an_os_error(runtime, raises, status):
    @af.tool(effect="write", raises=raises)
    async def pay() -> None:
        raise TimeoutError

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def payment():
        await pay()

    assert (await runtime.run(flow)).status == status
