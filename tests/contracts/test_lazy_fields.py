"""A `Run` or a `Call` whose fields are yet to be read is stored as any other value is."""

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@af.tool(effect="read")
async def price(item: str) -> int:
    return len(item)


def pricing():
    flow = af.Flow("pricing")

    @flow.step(tools=[price])
    async def cents():
        return await price("desk")

    return flow


async def test_a_step_may_return_its_childs_run(tmp_path):
    child, flow = pricing(), af.Flow("parent")

    @flow.step(tools=[price])
    async def asked(ctx: af.Context) -> af.Run:
        return await ctx.run(child)

    async with af.open_runtime(tmp_path) as runtime:
        run = await runtime.run(flow)
    assert run.status == "accepted", run.failure
    assert (run.outputs["asked"].outputs, run.outputs["asked"].spent.calls) == ({"cents": 4}, 1)


async def test_a_call_that_a_check_saw_may_be_an_input(tmp_path):
    flow, review, seen = pricing(), af.Flow("review"), []

    @flow.check
    def noted(cents: af.Calls):
        seen.extend(cents)
        return True

    @review.step
    async def told(call: af.Call):
        return [call.arguments["item"], call.result]

    async with af.open_runtime(tmp_path) as runtime:
        await runtime.run(flow)
        run = await runtime.run(review, {"call": seen[0]})
    assert run.outputs == {"told": ["desk", 4]}
