"""The replay of a step that one branch failed while another was writing."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["the tool", "the step"])
def failing_beside(request, flow_of):
    """A flow whose step runs `branches` beside a read, which fails it once `is_time()`."""

    def build(pay, is_time, *branches):
        @af.tool(effect="read")
        async def look():
            await until(is_time)
            if request.param == "the tool":
                raise af.ToolError("gone")

        async def fail():
            await look()
            raise LookupError("gone")

        async def work(ctx: af.Context):
            async with anyio.create_task_group() as tasks:
                for branch in branches:
                    tasks.start_soon(branch, ctx)
                tasks.start_soon(fail)

        return flow_of(work, pay, look)

    return build


def mapping(pay, amounts, limit):
    async def pay_one(cents):
        return await pay(cents)

    return lambda ctx: ctx.map(pay_one, amounts, limit=limit)


@pytest.mark.parametrize("limit", [1, 2])
@in_virtual_time
async def test_it_meets_the_writes_of_a_map_beside_the_failure(
    runtime, bank, failing_beside, replays, limit
):
    pay = bank.tool(*["succeed"] * 4, "hang", reconcile=bank.look_up)
    flow = failing_beside(pay, lambda: len(bank.paid) == 5, mapping(pay, range(5), limit))
    run = await runtime.run(flow)
    assert (run.status, sorted(bank.paid)) == ("failed", [*range(5)])
    await replays(runtime, run, flow)


@in_virtual_time
async def test_it_takes_an_item_no_further_than_the_failure_let_it_get(
    runtime, bank, failing_beside, replays
):
    pay = bank.tool("succeed", "succeed", "hang", reconcile=bank.look_up)

    async def pay_twice(cents):
        await pay(cents)
        await pay(cents + 1)

    flow = failing_beside(pay, lambda: len(bank.paid) == 3, mapping(pay_twice, [0, 2, 4], 1))
    run = await runtime.run(flow)
    assert (run.status, sorted(bank.paid)) == ("failed", [0, 1, 2])
    await replays(runtime, run, flow)


async def test_a_new_write_beside_the_failure_is_a_difference(runtime, bank, failing_beside):
    pay = bank.tool()
    run = await runtime.run(failing_beside(pay, lambda: True))
    assert run.status == "failed"
    for _ in range(5):
        report = await runtime.replay(run.id, failing_beside(pay, lambda: True, lambda _: pay(1)))
        assert report.verdict == "unacceptable"
        assert "write" in {difference.kind for difference in report.differences}
    assert not bank.sent


@in_virtual_time
async def test_it_counts_the_writes_that_the_failure_cut_short_and_only_those_it_makes(
    runtime, bank, failing_beside, replays
):
    pay = bank.tool(*["hang"] * 4, reconcile=bank.look_up)

    def paying(*amounts):
        branches = (lambda _, cents=cents: pay(cents) for cents in amounts)
        return failing_beside(pay, lambda: len(bank.paid) == 4, *branches)

    run = await runtime.run(paying(1, 2, 3, 4))
    assert run.status == "failed"
    await replays(runtime, run, paying(1, 2, 3, 4))

    for changed in (paying(1, 2, 3), paying(1, 2, 3, 5), paying(1, 2, 3, 4, 4)):
        report = await runtime.replay(run.id, changed)
        assert report.verdict == "unacceptable"
        assert "write" in {difference.kind for difference in report.differences}
    assert sorted(bank.sent) == [1, 2, 3, 4]
