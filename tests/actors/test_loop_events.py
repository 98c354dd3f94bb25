"""The event that replies and calls wait on behaves alike on both event loops."""

import anyio

from affidavit.actors.mail import loop
from tests.event_loops import in_virtual_time


@in_virtual_time
async def test_an_event_wakes_each_waiter_once_and_passes_over_those_that_gave_up():
    event, woken = loop.new_event(), []

    async def wait(name, seconds):
        with anyio.move_on_after(seconds):
            await event.wait()
            woken.append(name)
        await anyio.sleep(10)  # A stray waking would end this early.
        woken.append((name, round(anyio.current_time() - began)))

    began = anyio.current_time()
    async with anyio.create_task_group() as tasks:
        for name, seconds in (("first", 9), ("hasty", 1), ("last", 9)):
            tasks.start_soon(wait, name, seconds)
        await anyio.sleep(2)
        assert not event.is_set()
        event.set()
        event.set()
    assert set(woken) == {"first", "last", ("hasty", 11), ("first", 12), ("last", 12)}
    await event.wait()


@in_virtual_time
async def test_waits_that_time_out_differ_from_each_other_and_leave_nothing_behind():
    event, task, waits = loop.new_event(), loop.current_task(), []

    async def look():
        await anyio.sleep(0.5)
        waits.append(loop.wait_of(task))

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(look)
            with anyio.move_on_after(1):
                await event.wait()
    assert len(set(waits)) == 3
    if loop.on_trio():
        assert event.statistics().tasks_waiting == 0
    else:
        assert len(event._waiters) == 1  # The last, which the next wait would drop.
