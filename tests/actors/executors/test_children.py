"""`ctx.run`: a child flow lives within its step's tools, guards and budgets."""

from decimal import Decimal

import anyio
import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import CENT, HANG_SECONDS, assert_replays, ending, noting
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio

AT_ONCE = af.Retry(2, backoff_seconds=0)


def calling(tool, count=1, budget=None):
    child = af.Flow("child", budget=budget)

    @child.step(tools=[tool])
    async def inner():
        return [await tool(n) for n in range(count)]

    return child


def parent_of(child, tools=(), *, budget=None, step_budget=None, name="parent"):
    flow = af.Flow(name, budget=budget)

    @flow.step(tools=tools, budget=step_budget)
    async def outer(ctx: af.Context):
        run = await ctx.run(child)
        return {"id": run.id, "status": run.status.value, "code": ending(run)[1], **run.outputs}

    return flow


async def test_a_child_is_returned_as_a_run_and_can_be_read_by_its_id(runtime):
    model, _ = noting(reserve=CENT)
    flow = parent_of(calling(model, 2), [model])
    run = await runtime.run(flow)
    child = await runtime.get(run.outputs["outer"]["id"])
    assert (child.flow, child.status, child.parent) == ("child", "accepted", run.id)
    assert child.outputs == {"inner": [0, 1]}
    assert child.spent.usd == run.spent.usd == Decimal("0.02")
    assert (child.spent.steps, run.spent.steps) == (1, 2)
    assert [listed.id for listed in await runtime.runs()] == [run.id]
    with pytest.raises(af.Refusal) as refused:
        await runtime.get(child.id, tenant="other")
    assert refused.value.code == "run.unknown"
    await assert_replays(runtime, run, flow)


async def test_a_child_gets_no_tool_that_its_step_lacks_even_of_the_same_name(runtime):
    write, sent = noting("tool", "write")
    namesake, _ = noting("tool", "read")
    for tools in ([], [namesake]):
        flow = parent_of(calling(write), tools)
        run = await runtime.run(flow)
        assert (ending(run), sent) == (("failed", "child.tool"), [])
        await assert_replays(runtime, run, flow)


async def test_a_read_tool_cannot_write_through_a_child(runtime):
    write, sent = noting("write", "write")

    @af.tool(effect="read")
    async def look(ctx: af.Context, _):
        await ctx.run(calling(write))

    flow = af.Flow("indirect")

    @flow.step(tools=[look, write])
    async def work():
        await look(1)

    assert (ending(await runtime.run(flow)), sent) == (("failed", "call.nested_write"), [])


async def test_a_childs_inputs_are_checked(runtime):
    child = af.Flow("child")
    child.step(lambda needed: needed, id="inner")
    assert ending(await runtime.run(parent_of(child))) == ("failed", "input.missing")


async def test_a_child_that_exhausts_its_own_budget_fails_alone(runtime):
    model, sent = noting(reserve=CENT)
    flow = parent_of(calling(model, 5, af.Budget(usd="0.02")), [model], budget=af.Budget(usd="1"))
    run = await runtime.run(flow)
    assert (run.status, run.outputs["outer"]["code"], sent) == ("accepted", "budget.usd", [0, 1])
    await assert_replays(runtime, run, flow)


async def test_a_child_that_exhausts_an_enclosing_budget_stops_its_owner(runtime):
    for owner in ("budget", "step_budget"):
        model, sent = noting(reserve=CENT)
        child = calling(model, 5, af.Budget(usd="100"))
        flow = parent_of(child, [model], **{owner: af.Budget(usd="0.02")})
        run = await runtime.run(flow)
        assert (ending(run), sent, dict(run.outputs)) == (("failed", "budget.usd"), [0, 1], {})
        await assert_replays(runtime, run, flow)


async def test_a_grandchild_stops_the_flow_whose_budget_it_exhausts_and_no_other(runtime):
    read, sent = noting("read", "read")
    middle = parent_of(calling(read, 5), [read], budget=af.Budget(calls=2), name="middle")
    flow = parent_of(middle, [read])
    run = await runtime.run(flow)
    assert (run.status, run.outputs["outer"]["code"], sent) == ("accepted", "budget.calls", [0, 1])
    await assert_replays(runtime, run, flow)


async def test_a_steps_budget_ends_a_flow_that_runs_itself(runtime):
    flow = af.Flow("again")

    @flow.step
    async def recurse(ctx: af.Context):
        await ctx.run(flow)

    root = parent_of(flow, budget=af.Budget(steps=5))
    run = await runtime.run(root)
    assert (ending(run), run.spent.steps) == (("failed", "budget.steps"), 5)
    await assert_replays(runtime, run, root)


async def test_a_child_whose_model_reserves_no_tokens_under_a_token_budget_is_refused(runtime):
    model, sent = noting(reserve=af.Cost(usd="0.01"))
    flow = parent_of(calling(model, 1, af.Budget(tokens=10)), [model])
    assert (ending(await runtime.run(flow)), sent) == (("failed", "budget.unreserved"), [])


async def test_a_waiting_child_pauses_its_parent_where_each_request_is_answered(store):
    pay, sent = noting("pay", "write", approval=True)
    flow = parent_of(calling(pay, 2), [pay])
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
    async with af.open_runtime(store) as runtime:
        for n in range(2):
            (request,) = run.waiting_on
            assert (run.status, request.arguments, len(sent)) == ("waiting", {"item": n}, n)
            await runtime.approve(run.id, by="ops", request=request.id)
            run = await runtime.resume(run.id, flow)
        assert (run.status, run.outputs["outer"]["inner"], sent) == ("accepted", [0, 1], [0, 1])
        await assert_replays(runtime, run, flow)


async def test_a_childs_budget_is_raised_or_denied_on_its_parent(runtime):
    for raises, status, count in ((True, "accepted", 3), (False, "failed", 1)):
        read, sent = noting("read", "read")
        flow = parent_of(calling(read, 3, af.Budget(calls=1, on_exhaustion="wait")), [read])
        run = await runtime.run(flow)
        if raises:
            await runtime.raise_budget(run.id, af.Budget(calls=3), by="ops")
        else:
            await runtime.deny(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
        assert (run.outputs["outer"]["status"], len(sent)) == (status, count)
        await assert_replays(runtime, run, flow)


async def test_a_child_that_fails_or_is_rejected_is_returned_not_raised(runtime):
    failing, rejected = af.Flow("failing"), af.Flow("rejected")
    failing.step(lambda: 1 / 0, id="inner")
    rejected.step(lambda: 1, id="inner")
    rejected.check(lambda inner: inner == 2, name="is_two")
    for child, status in ((failing, "failed"), (rejected, "rejected")):
        flow = parent_of(child)
        run = await runtime.run(flow)
        assert (run.status, run.outputs["outer"]["status"]) == ("accepted", status)
        await assert_replays(runtime, run, flow)


async def test_a_retried_step_retries_its_failed_child_and_repeats_no_write(runtime):
    write, sent = noting("write", "write")
    tries = []

    @af.tool(effect="read")
    async def flaky():
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError

    child, flow = af.Flow("child"), af.Flow("parent")

    @child.step(tools=[write])
    async def first():
        await write("first")

    @child.step(tools=[write, flaky], needs=["first"])
    async def second():
        await write("second")
        await flaky()

    @flow.step(tools=[write, flaky], retry=AT_ONCE)
    async def outer(ctx: af.Context):
        assert (await ctx.run(child)).status == "accepted"

    run = await runtime.run(flow)
    assert (run.status, sent, len(tries)) == ("accepted", ["first", "second"], 2)
    await assert_replays(runtime, run, flow)


@in_virtual_time
async def test_a_finished_child_is_not_run_again_on_resume_and_a_changed_one_diverges(runtime):
    write, sent = noting("write", "write")
    child, flow, given = af.Flow("child"), af.Flow("parent"), {"item": 1}

    @child.step(tools=[write])
    async def inner(item):
        return await write(item)

    @flow.step(tools=[write])
    async def outer(ctx: af.Context):
        runs = [await ctx.run(child, given), await ctx.run(child, given)]
        await ctx.ask("Go on?")
        return len({run.id for run in runs})

    run = await runtime.run(flow)
    await runtime.answer(run.id, "yes", by="ops")
    given["item"] = 2
    assert ending(await runtime.resume(run.id, flow)) == ("interrupted", "resume.diverged")
    given["item"] = 1
    run = await runtime.resume(run.id, flow)
    assert (run.outputs, sent) == ({"outer": 2}, [1, 1])
    await assert_replays(runtime, run, flow)


async def test_a_parents_guard_covers_its_childs_calls(runtime):
    write, sent = noting("write", "write")
    flow = parent_of(calling(write, 3), [write])

    @flow.guard(tools=[write])
    def at_most_two(call, calls):
        return len(calls) < 2

    run = await runtime.run(flow)
    assert (run.outputs["outer"]["status"], sent) == ("rejected", [0, 1])
    await assert_replays(runtime, run, flow)


async def test_a_step_that_waits_for_children_holds_no_slot(store):
    write, sent = noting("write", "write")
    middle, flow = parent_of(calling(write, 2), [write], name="middle"), af.Flow("top")

    async def fan(ctx: af.Context):
        runs = await ctx.map(lambda _: ctx.run(middle), range(6), limit=4)
        return [run.status.value for run in runs]

    for name in "ab":
        flow.step(fan, id=name, tools=[write])
    async with af.open_runtime(store, max_steps=1, max_runs=1, max_threads=1) as runtime:
        with anyio.fail_after(HANG_SECONDS):
            for _ in range(2):
                run = await runtime.run(flow)
                assert run.outputs == {name: ["accepted"] * 6 for name in "ab"}
            await assert_replays(runtime, run, flow)
    assert len(sent) == 48


async def test_mapped_children_wait_together_and_each_write_is_sent_once(runtime):
    pay, sent = noting("pay", "write", approval=True)
    child, flow = af.Flow("child"), af.Flow("parent")

    @child.step(tools=[pay])
    async def inner(item):
        return await pay(item)

    @flow.step(tools=[pay])
    async def outer(ctx: af.Context):
        async def one(item):
            return (await ctx.run(child, {"item": item})).outputs["inner"]

        return await ctx.map(one, "abc")

    run = await runtime.run(flow)
    for count in range(1, 4):
        request = run.waiting_on[-1]
        await runtime.approve(run.id, by="ops", request=request.id)
        run = await runtime.resume(run.id, flow)
        assert (len(sent), sent[-1]) == (count, request.arguments["item"])
    assert run.outputs == {"outer": ["a", "b", "c"]}
    await assert_replays(runtime, run, flow)


async def test_a_child_runs_to_its_end_although_its_step_stops_waiting(runtime):
    write, sent = noting("write", "write")
    child, flow, scopes = af.Flow("child"), af.Flow("parent"), []

    @child.step(tools=[write])
    async def inner():
        scopes[-1].cancel()
        return [await write(1), await write(2)]

    @flow.step(tools=[write])
    async def outer(ctx: af.Context):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await ctx.run(child)
        return scope.cancelled_caught

    run = await runtime.run(flow)
    assert (run.outputs, sent) == ({"outer": True}, [1, 2])
    await assert_replays(runtime, run, flow)


async def test_cancelling_a_run_stops_its_child(runtime):
    child, began = af.Flow("child"), anyio.Event()

    @child.step
    async def inner():
        began.set()
        await anyio.sleep_forever()

    flow = parent_of(child)
    run = await runtime.start(flow)
    await began.wait()
    with anyio.fail_after(HANG_SECONDS):
        run = await runtime.cancel(run.id)
        assert run.status == "cancelled"
        await assert_replays(runtime, run, flow)


async def test_a_tools_child_runs_while_every_thread_waits_for_it(anyio_backend, store):
    @af.tool(effect="read")
    def look() -> int:
        return 7

    child = af.Flow("child")
    child.step(lambda: look(), id="inner", tools=[look])

    @af.tool(effect="read")
    async def delegate(ctx: af.Context) -> int:
        return (await ctx.run(child)).outputs["inner"]

    flow = af.Flow("parent")
    flow.step(lambda: anyio.run(delegate), id="outer", tools=[delegate, look])
    async with af.open_runtime(store, max_threads=1) as runtime:
        with anyio.fail_after(HANG_SECONDS):
            run = await runtime.run(flow)
    assert (run.status, run.outputs) == ("accepted", {"outer": 7})
