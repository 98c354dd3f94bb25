"""However a booking ends and wherever it crashes, the world is as it began or fully booked."""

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
