"""What a step is given after a restart."""

from dataclasses import make_dataclass
from decimal import Decimal

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


def ordering(order_class, value, seen):
    flow = af.Flow("ordering", version="1")

    async def order():
        return order_class(value)

    order.__annotations__["return"] = order_class
    flow.step(order)

    @flow.step
    async def confirmed(order, ctx: af.Context):
        seen.append(order)
        return await ctx.ask("Go on?")

    return flow


async def run_and_restart(store, flow, later):
    async with af.open_runtime(store) as runtime:
        await runtime.run(flow, run_id="r")
        await runtime.answer("r", "yes", by="ops")
    async with af.open_runtime(store) as runtime:
        return await runtime.resume("r", later)


async def test_a_step_gets_the_same_value_before_and_after_a_restart(store):
    order, seen = make_dataclass("Order", ["parts"]), []
    parts = {"z": 2**256 - 1, "a": {(1, 2)}, "nul": "a\0b", 1.0: Decimal("0.50")}
    flow = ordering(order, parts, seen)
    assert (await run_and_restart(store, flow, flow)).status == "accepted"
    assert seen[0] is not seen[1]
    assert list(map(repr, seen)) == [repr(order(parts))] * 2


async def test_a_value_whose_class_no_longer_fits_stops_the_run_and_is_never_replaced(store):
    seen = []
    before = ordering(make_dataclass("Order", ["parts"]), 1, seen)
    after = ordering(make_dataclass("Order", ["lines"]), 1, seen)
    with pytest.raises(af.Refusal, match="Order no longer has the field 'parts'") as refused:
        await run_and_restart(store, before, after)
    assert (refused.value.code, len(seen)) == ("value.unrebuildable", 1)

    async with af.open_runtime(store) as runtime:
        assert (await runtime.resume("r", before)).status == "accepted"
