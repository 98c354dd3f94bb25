"""An inbox behaves alike on both event loops, and the planner holds back only what can wait."""

import gc

import anyio
import pytest

import affidavit as af
from affidavit.actors.mail import channels
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, InboxClosed, Reply
from tests.event_loops import in_virtual_time


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(channels, "INBOX_SIZE", 2)


async def fill(inbox, tasks, messages, send=Inbox.send):
    for message in messages:
        tasks.start_soon(send, inbox, message)
        await anyio.sleep(1)


@in_virtual_time
async def test_a_reply_can_be_waited_for_again_after_a_timeout():
    reply = Reply()
    for _ in range(2):
        with anyio.move_on_after(1):
            await reply.wait()
    reply.send("late")
    assert await reply.wait() == "late"


@in_virtual_time
async def test_a_late_sender_does_not_overtake_those_that_wait(small):
    inbox = Inbox()
    async with anyio.create_task_group() as tasks:
        await fill(inbox, tasks, range(3))
        received = await inbox.receive_batch()
        await inbox.send(3)
        while len(received) < 4:
            received += await inbox.receive_batch()
    assert received == [0, 1, 2, 3]


@in_virtual_time
async def test_a_cancelled_send_sends_nothing(small):
    inbox = Inbox()
    await inbox.send(0)
    await inbox.send(1)
    with anyio.move_on_after(1):
        await inbox.send("cancelled")
    assert await inbox.receive_batch() == [0, 1]
    await inbox.send(2)
    assert await inbox.receive_batch() == [2]


@in_virtual_time
async def test_closing_turns_away_every_sender_that_waits(small):
    inbox, refused = Inbox(), []

    async def send(inbox, message):
        try:
            await inbox.send(message)
        except InboxClosed:
            refused.append(message)

    async with anyio.create_task_group() as tasks:
        await fill(inbox, tasks, range(9), send)
        inbox.close()
    await send(inbox, 9)
    assert sorted(refused) == [*range(2, 10)]


def waiting_after_one_step():
    flow, entered = af.Flow("waits"), anyio.Event()

    @flow.step
    async def first() -> int:
        return 1

    @flow.step
    async def second(first: int) -> None:
        entered.set()
        await anyio.sleep_forever()

    return flow, entered


@in_virtual_time
async def test_the_host_reads_the_events_that_the_planner_holds(runtime):
    flow, entered = waiting_after_one_step()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: runtime.run(flow, run_id="held"))
        await entered.wait()
        assert (await runtime.get("held")).outputs == {"first": 1}
        await runtime.cancel("held", by="test")


@in_virtual_time
async def test_held_events_reach_the_store_though_no_one_asks(runtime, monkeypatch):
    kinds, send = [], Inbox.send

    def spy(inbox, message):
        if isinstance(message, sm.Commit):
            kinds.extend(entry.kind for entry in message.entries)
        return send(inbox, message)

    monkeypatch.setattr(Inbox, "send", spy)
    flow, entered = waiting_after_one_step()
    run = await runtime.start(flow)
    await entered.wait()
    await anyio.sleep(0.011)
    assert kinds[-3:] == ["step.started", "step.finished", "step.started"]
    await runtime.cancel(run.id, by="test")


@pytest.mark.anyio
async def test_a_finished_run_leaves_nothing_of_ours_to_the_garbage_collector(runtime):
    @af.tool(effect="write")
    async def pay(cents: int) -> int:
        return cents

    flow = af.Flow("tidy", budget=af.Budget(seconds=600))
    flow.guard(lambda call, calls: True, tools=[pay], name="allowed")

    @flow.step(tools=[pay])
    async def paid() -> int:
        return await pay(1)

    await runtime.run(flow)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert (await runtime.run(flow)).status == "accepted"
        gc.collect()
        left = {str(type(each)) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert [name for name in left if "affidavit." in name] == []
