"""However a booking ends and wherever it crashes, the world is as it began or fully booked."""

from contextlib import AsyncExitStack, aclosing

import anyio
import pytest

import affidavit as af
from affidavit.testing import check_recovery
from tests.host.runtime.undo.test_steps import with_child
from tests.host.runtime.undo.travel import ALL, BACKWARDS, Travel, fail

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def rejected(travel):
    flow = travel.flow(policy=af.Policy(arbitration="quorum"))
    flow.check(lambda trip: False, name="cheap", blocking=False)
    return flow


async def take_the_train(ctx):
    await ctx.undo()
    await ctx.call("book", "train")
    await ctx.keep()
    await fail(ctx)


ENDINGS = {
    "booked": (lambda travel: travel.flow(), "accepted", ALL),
    "failed": (lambda travel: travel.flow(fail), "failed", ALL + BACKWARDS),
    "rejected": (rejected, "rejected", ALL + BACKWARDS),
    "over budget": (
        lambda travel: travel.flow(lambda ctx: ctx.artifact(1), budget=af.Budget(artifact_bytes=0)),
        "failed",
        ALL + BACKWARDS,
    ),
    "child failed": (lambda travel: with_child(travel, fail, fail)[0], "failed", ALL + BACKWARDS),
    "undone and kept": (
        lambda travel: travel.flow(take_the_train),
        "failed",
        [*ALL, *BACKWARDS, "train"],
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_booking_ends_alike_wherever_it_crashes(ending):
    travel, (flow, status, log) = Travel(), ENDINGS[ending]
    report = await check_recovery(
        flow(travel), reset=travel.reset, world=lambda: [*travel.log], resolve=True, expect=status
    )
    assert travel.log == log
    assert len(report.crashes) >= 3 * len(log)


async def test_undos_that_reconcile_need_no_person():
    def is_booked(what):
        return af.Happened(f"ref-{what}") if what in travel.held else af.NotHappened()

    def is_released(what):
        return af.NotHappened() if what in travel.held else af.Happened(None)

    travel = Travel({"reconcile": is_booked}, {"reconcile": is_released})
    await check_recovery(
        travel.flow(fail), reset=travel.reset, world=lambda: [*travel.log], expect="failed"
    )
    assert travel.log == ALL + BACKWARDS


@pytest.mark.parametrize("stop", ["cancel", "close"])
@pytest.mark.parametrize("then", [None, fail, take_the_train])
async def test_a_booking_is_whole_or_gone_wherever_it_is_stopped(store, stop, then):
    """The run is stopped as each of its events in turn is seen, those of the undos included."""
    travel, statuses = Travel(pause=lambda: anyio.sleep(0.002)), set()
    flow = travel.flow(then)
    async with AsyncExitStack() as host:
        runtime = await host.enter_async_context(af.open_runtime(store))
        events = [event async for event in runtime.follow((await runtime.run(flow)).id)]
        for number in range(len(events) + 1):
            travel.reset()
            run = await runtime.start(flow)
            async with aclosing(runtime.follow(run.id)) as following:
                for _ in range(number):
                    await anext(following, None)
            if stop == "cancel":
                run = await runtime.cancel(run.id)
            else:
                await host.aclose()
                runtime = await host.enter_async_context(af.open_runtime(store))
                run = await runtime.resume(run.id, flow)
            statuses.add(run.status)
            left = [[], ["train"]] if then is take_the_train else [[]]
            assert run.status.sealed
            assert travel.held in ([ALL] if run.status == "accepted" else left)
            assert len(set(travel.log)) == len(travel.log)
    assert ("cancelled" in statuses) == (stop == "cancel")
