"""Replay runs the code again against the record, executes no tool, and compares exactly."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


class Shop:
    """`script` stands for a step's code: changing it edits what the flow does, not its plan."""

    def __init__(self, script, passes=True, **options):
        self.script, self.passes, self.executed = script, passes, []

        @af.tool(effect="read")
        async def look(sku):
            self.executed.append("look")
            return 100

        @af.tool(effect="write")
        async def pay(cents):
            self.executed.append("pay")
            return "paid"

        self.flow = flow = af.Flow("shop", **options)

        @flow.step(tools=[look, pay])
        async def agent(ctx: af.Context):
            for action, value in self.script:
                match action:
                    case "return":
                        return value
                    case "raise":
                        raise value
                    case "await":
                        await value()
                    case _:
                        await ctx.call(action, value)

        @flow.check
        def rule(agent) -> bool:
            return self.passes


LOOK, PAY, TIP, END = ("look", "pen"), ("pay", 100), ("pay", 5), ("return", {"total": 1})
SCRIPT = [LOOK, PAY, TIP, END]


async def test_the_same_code_replays_as_a_linked_record_with_no_tool_executed(anyio_backend, store):
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(Shop(SCRIPT).flow)
    shop = Shop(SCRIPT)
    async with af.open_runtime(store) as runtime:
        report = await runtime.replay(run.id, shop.flow)
        assert (report.verdict, report.differences, report.drift) == ("acceptable", (), ())
        replay = await runtime.get(report.id)
        assert (replay.mode, replay.parent, replay.status) == ("replay", run.id, "non_certifiable")
        assert (await runtime.runs(), await runtime.runs(mode="replay")) == ([run], [replay])
        assert (await runtime.replay(replay.id, shop.flow)).verdict == "non_certifiable"
        assert (await runtime.resume(replay.id, shop.flow)).status == "non_certifiable"
        assert (await runtime.audit()).ok
    assert shop.executed == []


async def test_each_kind_of_edit_is_unacceptable_and_named_first(runtime):
    run = await runtime.run(Shop(SCRIPT).flow)
    for script, kind, named in [
        ([LOOK, ("pay", 101), TIP, END], "write", "101"),
        ([LOOK, ("pay", 100.0), TIP, END], "write", "100.0"),
        ([LOOK, PAY, END], "write", "pay"),
        ([LOOK, PAY, TIP, TIP, END], "write", "pay"),
        ([LOOK, TIP, PAY, END], "write", "pay"),
        ([("look", "ink"), PAY, TIP, END], "call", "ink"),
        ([PAY, TIP, END], "call", "look"),
        ([LOOK, LOOK, PAY, TIP, END], "write", "look"),
        ([LOOK, PAY, TIP, LOOK, END], "call", "look"),
        ([LOOK, PAY, TIP, ("return", {"total": 2})], "output", "total"),
        ([LOOK, PAY, TIP, ("return", {"total": True})], "output", "total"),
        ([LOOK, PAY, TIP, ("raise", KeyError("new"))], "step", "KeyError"),
    ]:
        shop = Shop(script)
        report = await runtime.replay(run.id, shop.flow)
        assert (report.verdict, shop.executed) == ("unacceptable", []), script
        first = report.differences[0]
        assert (first.kind, first.step) == (kind, "agent"), script
        assert named in first.message
    assert await runtime.get(run.id) == run


async def test_changed_checks_and_steps_are_differences(runtime):
    run = await runtime.run(Shop(SCRIPT).flow)
    longer, other = Shop(SCRIPT).flow, af.Flow("shop")
    longer.step(lambda agent: 1, id="added")
    other.step(lambda: 1, id="unrelated")
    for flow, named in [(Shop(SCRIPT, False).flow, "rule"), (longer, "added"), (other, "agent")]:
        report = await runtime.replay(run.id, flow)
        assert report.verdict == "unacceptable"
        assert any(named in difference.message for difference in report.differences)


async def test_a_changed_plan_that_behaves_the_same_is_only_drift(runtime):
    run = await runtime.run(Shop(SCRIPT, version="1").flow)
    report = await runtime.replay(run.id, Shop(SCRIPT, version="2").flow)
    assert (report.verdict, report.differences) == ("acceptable_with_warnings", ())
    assert "version" in " ".join(report.drift)


async def test_a_run_that_ended_badly_replays_as_it_was_and_a_mended_one_differs(runtime):
    for shop, status in [
        (Shop(SCRIPT, passes=False), "rejected"),
        (Shop([LOOK, PAY, ("raise", KeyError("sku"))]), "failed"),
    ]:
        run = await runtime.run(shop.flow)
        shop.executed.clear()
        report = await runtime.replay(run.id, shop.flow)
        assert (run.status, report.verdict, shop.executed) == (status, "acceptable", [])
        assert (await runtime.replay(run.id, Shop(SCRIPT).flow)).verdict == "unacceptable"


@pytest.mark.slow
@in_virtual_time
async def test_a_budgets_stop_comes_from_the_record(runtime):
    for script, budget, code in [
        (SCRIPT, af.Budget(calls=2), "budget.calls"),
        ([LOOK, PAY, ("await", anyio.sleep_forever)], af.Budget(seconds=1), "budget.seconds"),
    ]:
        shop = Shop(script, budget=budget)
        run = await runtime.run(shop.flow)
        assert (run.failure.code, shop.executed) == (code, ["look", "pay"])
        assert (await runtime.replay(run.id, shop.flow)).verdict == "acceptable"
        shop.script = [LOOK, TIP]
        assert (await runtime.replay(run.id, shop.flow)).verdict == "unacceptable"
        assert shop.executed == ["look", "pay"]


async def test_an_open_run_is_non_certifiable_and_once_cancelled_it_replays(runtime):
    reached = anyio.Event()

    async def stall():
        reached.set()
        await anyio.sleep_forever()

    shop = Shop([LOOK, PAY, ("await", stall), TIP])
    run = await runtime.start(shop.flow)
    await reached.wait()
    assert (await runtime.replay(run.id, shop.flow)).verdict == "non_certifiable"
    assert (await runtime.cancel(run.id)).status == "cancelled"
    assert (await runtime.replay(run.id, shop.flow)).verdict == "acceptable"
    assert shop.executed == ["look", "pay"]


async def test_a_non_certifiable_run_does_not_become_acceptable_by_replay(runtime):
    shop = Shop(SCRIPT, passes=None)
    run = await runtime.run(shop.flow)
    assert (await runtime.replay(run.id, shop.flow)).verdict == "non_certifiable"


async def test_the_clock_and_random_draws_replay_exactly(runtime):
    flow = af.Flow("entropy")

    @flow.step
    async def draws(ctx: af.Context):
        return [ctx.now(), ctx.uuid(), ctx.random.random(), ctx.run_id]

    first, second = await runtime.run(flow), await runtime.run(flow)
    assert not set(first.outputs["draws"]) & set(second.outputs["draws"])
    assert (await runtime.replay(first.id, flow)).verdict == "acceptable"


@in_virtual_time
async def test_a_run_stopped_amid_parallel_steps_replays_whatever_their_timing(runtime):
    shop, delays = Shop([LOOK, PAY, END]), {"slow": 30, "bad": 0.1}

    @shop.flow.step
    async def slow():
        await anyio.sleep(delays["slow"])

    @shop.flow.step(needs=["slow"])
    async def never():
        pass

    @shop.flow.step
    async def bad():
        await anyio.sleep(delays["bad"])
        raise KeyError

    run = await runtime.run(shop.flow)
    for slow_seconds, bad_seconds in [(0, 0.1), (30, 0)]:
        delays.update(slow=slow_seconds, bad=bad_seconds)
        assert (await runtime.replay(run.id, shop.flow)).differences == ()
