"""A call runs in a task of its own, so nothing in it holds up or changes the code that asked."""

from contextvars import ContextVar

import anyio

import affidavit as af
from tests.actors.executors.calls.rigs import assert_accepted, flow_of
from tests.event_loops import in_virtual_time


def timing(tool):
    async def work() -> int:
        began = anyio.current_time()
        with anyio.move_on_after(1):
            await tool()
        return round(anyio.current_time() - began)

    return flow_of(work, tool)


@in_virtual_time
async def test_a_timeout_fires_while_a_guard_judges_a_write_which_is_then_not_sent(store):
    paid = []

    @af.tool(effect="write")
    async def pay() -> None:
        paid.append(1)

    flow = timing(pay)

    @flow.guard(tools=[pay])
    async def slow(call, calls):
        await anyio.sleep(5)
        return True

    async with af.open_runtime(store) as runtime:
        assert_accepted(await runtime.run(flow), 1)
    assert paid == []


@in_virtual_time
async def test_a_timeout_does_not_wait_for_a_read_that_shields_itself(store):
    @af.tool(effect="read")
    async def look() -> None:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(5)

    async with af.open_runtime(store) as runtime:
        assert_accepted(await runtime.run(timing(look)), 1)


@in_virtual_time
async def test_a_tool_sees_its_callers_context_variables_and_cannot_change_them(store):
    """A replay runs no tool, so a change would make the step differ there."""
    user = ContextVar("user")

    @af.tool(effect="read")
    async def look() -> str:
        seen = user.get()
        user.set("tool")
        return seen

    async def work() -> list[str]:
        user.set("step")
        return [await look(), user.get()]

    async with af.open_runtime(store) as runtime:
        assert_accepted(await runtime.run(flow_of(work, look)), ["step", "step"])
