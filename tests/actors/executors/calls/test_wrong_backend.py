"""Code that meets the wrong event loop leaves its run open, and gets no verdict."""

import asyncio
import shlex

import anyio
import pytest
import trio

import affidavit as af

loops = pytest.mark.parametrize(("needed", "other"), [("asyncio", "trio"), ("trio", "asyncio")])


def needing(loop, place, paid):
    async def pause(here):
        if here == place:
            await {"asyncio": asyncio, "trio": trio}[loop].sleep(0.001)

    @af.tool(effect="read")
    async def price() -> int:
        await pause("tool")
        return 5

    @af.tool(effect="write")
    async def pay(cents: int) -> None:
        paid.append(cents)

    async def item(_):
        await pause("map item")

    flow = af.Flow("shop")

    @flow.step(tools=[price, pay], retry=2)
    async def work(ctx: af.Context) -> int:
        await pause("step")
        await ctx.map(item, [1])
        await pay(await price())
        return 5

    @flow.guard(tools=[pay])
    async def allowed(call, calls) -> bool:
        await pause("guard")
        return True

    @flow.check
    async def positive(work: int) -> bool:
        await pause("check")
        return work > 0

    return flow


@loops
@pytest.mark.parametrize("place", ["step", "map item", "tool", "guard", "check"])
def test_a_run_on_the_wrong_loop_goes_on_on_the_right_one(store, needed, other, place):
    paid = []
    flow = needing(needed, place, paid)
    with af.open_sync_runtime(store, backend=other) as runtime:
        run = runtime.run(flow)
    assert (run.status, run.failure.code) == ("interrupted", "backend.mismatch")
    assert f"--backend {needed}" in run.reason
    with af.open_sync_runtime(store, backend=needed) as runtime:
        run = runtime.resume(run.id, flow)
        assert (run.status, run.failure, paid) == ("accepted", None, [5])
        assert runtime.replay(run.id, flow).verdict == "acceptable"


@loops
@pytest.mark.parametrize("place", ["step", "map item", "guard", "check"])
def test_a_replay_on_the_wrong_loop_is_refused_and_stores_no_verdict(store, needed, other, place):
    flow = needing(needed, place, [])
    run = af.run(flow, {}, store=store, backend=needed)
    with af.open_sync_runtime(store, backend=other) as runtime:
        with pytest.raises(af.Refusal) as refused:
            runtime.replay(run.id, flow)
        assert (refused.value.code, list(runtime.replays(run.id))) == ("backend.mismatch", [])


def test_a_write_that_meets_the_wrong_loop_half_way_is_not_sent_again(store):
    paid = []

    @af.tool(effect="write")
    async def pay() -> None:
        paid.append(5)
        await anyio.lowlevel.checkpoint()
        await asyncio.sleep(0.001)

    flow = af.Flow("shop")

    @flow.step(tools=[pay])
    async def work() -> None:
        await pay()

    run = af.run(flow, {}, store=store, backend="trio")
    assert not run.status.sealed
    with af.open_sync_runtime(store, backend="asyncio") as runtime:
        run = runtime.resume(run.id, flow)
    assert ([request.kind for request in run.waiting_on], paid) == (["unknown_outcome"], [5])


NEEDS_ASYNCIO = """
import asyncio
import affidavit as af

flow = af.Flow("pausing")

@flow.step
async def work() -> None:
    await asyncio.sleep(0.001)
"""


def test_the_cli_offers_the_resume_that_works_and_refuses_a_replay(cli, write_flow):
    write_flow(NEEDS_ASYNCIO)
    status, printed = cli("run", "flow.py", "--backend", "trio")
    [offered] = [row for row in printed.splitlines() if row.startswith("  affidavit resume")]
    assert status != 0 and "--backend asyncio" in offered
    status, printed = cli(*shlex.split(offered)[1:])
    assert status == 0, printed
    status, printed = cli("replay", "last", "--backend", "trio")
    assert status not in (0, 1) and "backend.mismatch" in printed


def test_a_run_that_moved_to_the_right_loop_replays_with_no_flag(cli, write_flow):
    write_flow(NEEDS_ASYNCIO)
    cli("run", "flow.py", "--backend", "trio")
    assert cli("resume", "last", "--backend", "asyncio")[0] == 0
    status, printed = cli("replay", "last")
    assert status == 0, printed
