"""Comparing two runs that each happened on their own."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


def shop(world):
    flow, wrapping = af.Flow("shop", visibility={"card": "secret"}), af.Flow("wrapping")

    @af.tool(effect="read")
    async def look(sku):
        return world.get("item", {"cents": 100, "sizes": [1, 2]})

    @af.tool(effect="write")
    async def pay(cents):
        return "paid"

    @flow.step(tools=[look])
    async def order(sku="pen", card="1111"):
        await anyio.sleep(world.get("order_seconds", 0))
        return await look(sku)

    @flow.check
    def affordable(order):
        return order["cents"] <= world.get("limit", 500)

    @flow.step(tools=[pay])
    async def payment(order, ctx: af.Context):
        quote = await ctx.artifact({"cents": order["cents"]}, name="quote")
        await ctx.artifact("thanks", name="note", sources=[quote])
        await pay(order["cents"])
        return quote.id

    wrapping.step(lambda colour: colour.upper(), id="paper")

    @flow.step
    async def gift(ctx: af.Context):
        await anyio.sleep(world.get("gift_seconds", 0))
        await ctx.run(wrapping, {"colour": world.get("colour", "red")})

    return flow


async def diff_of(runtime, first, second, inputs=None):
    a, b = await runtime.run(shop(first)), await runtime.run(shop(second), inputs)
    return await runtime.diff(a.id, b.id)


def kinds(differences):
    return [difference.kind for difference in differences]


@in_virtual_time
async def test_timing_ids_key_order_and_the_order_of_independent_steps_are_no_difference(runtime):
    later = {"gift_seconds": 0.05, "item": {"sizes": [1, 2], "cents": 100}}
    diff = await diff_of(runtime, {"order_seconds": 0.05}, later)
    assert (diff.first, diff.following, diff.independent, diff.drift) == (None, (), (), ())


async def test_list_order_and_the_type_of_a_number_are_differences(runtime):
    for sizes, other in [([2, 1], 2), ([1.0, 2], 1.0)]:
        first = (await diff_of(runtime, {}, {"item": {"cents": 100, "sizes": sizes}})).first
        assert (first.kind, first.tool, first.path) == ("result", "look", "$.sizes[0]")
        assert repr((first.recorded, first.replayed)) == repr((1, other))


async def test_what_lies_downstream_follows_and_the_rest_is_independent(runtime):
    dearer = {"item": {"cents": 200, "sizes": [1, 2]}, "colour": "blue"}
    diff = await diff_of(runtime, {}, dearer, {"sku": "ink"})
    assert (diff.first.kind, diff.first.name) == ("input", "sku")
    assert kinds(diff.following) == ["call", "result", "output", "write", "artifact"]
    assert [(d.kind, d.recorded, d.replayed) for d in diff.independent] == [
        ("input", "red", "blue"),
        ("output", "RED", "BLUE"),
    ]


@in_virtual_time
async def test_a_check_that_stops_one_run_comes_before_the_steps_that_it_kept_back(runtime):
    diff = await diff_of(runtime, {}, {"limit": 50, "order_seconds": 0.3})
    assert (diff.first.kind, diff.first.name) == ("finding", "affordable")
    assert kinds(diff.following) == ["step", "write", "status"]


async def test_a_secret_input_differs_without_being_shown(runtime):
    flow = shop({})
    a, b = [await runtime.run(flow, {"card": card}) for card in ("card-one", "card-two")]
    diff = await runtime.diff(a.id, b.id)
    assert (diff.first.kind, diff.first.name) == ("input", "card")
    assert "card-" not in repr(diff)


async def test_erased_values_are_not_taken_to_be_equal(runtime):
    diff = await diff_of(runtime, {}, {"item": {"cents": 100}})
    await runtime.erase(everything=True, by="ops")
    first = (await runtime.diff(diff.a, diff.b)).first
    assert first.kind == "result" and "erased" in first.message
    assert (await runtime.replay(diff.a, shop({}))).verdict == "non_certifiable"


async def test_another_tenants_run_cannot_be_compared(runtime):
    mine, theirs = await runtime.run(shop({})), await runtime.run(shop({}), tenant="other")
    with pytest.raises(af.Refusal) as refused:
        await runtime.diff(mine.id, theirs.id)
    assert refused.value.code == "run.unknown"


async def test_a_message_names_a_child_flows_step_without_the_digests_of_its_path(runtime):
    def nested(cents):
        flow, child = af.Flow("outer"), af.Flow("inner")

        @af.tool(effect="write")
        async def pay(cents):
            return "paid"

        @child.step(tools=[pay])
        async def charge(ctx: af.Context):
            await ctx.artifact(cents, name="quote")
            await pay(cents)
            return cents

        @flow.step(tools=[pay])
        async def order(ctx: af.Context):
            await ctx.map(lambda _: ctx.run(child), [0])

        return flow

    a, b = await runtime.run(nested(1)), await runtime.run(nested(2))
    diff, replay = await runtime.diff(a.id, b.id), await runtime.replay(a.id, nested(2))
    found = [diff.first, *diff.following, replay.first_divergence]
    assert kinds(found) == ["write", "artifact", "output", "write"]
    for difference in found:
        assert "step 'order/charge'" in difference.message and "/flow:" in difference.step
