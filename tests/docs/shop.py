"""The refund flow that most pages take for granted."""

from pathlib import Path

import affidavit as af

INPUTS = {"order_id": "A-1001"}


def refund_flow(pay=lambda cents: None, **options):
    """Gives the flow and its two tools. `options` are those of the write."""

    @af.tool(effect="read")
    async def get_order(order_id: str) -> dict:
        return {"id": order_id, "cents": 4900}

    @af.tool(effect="write", **options)
    async def refund(order_id: str, cents: int) -> str:
        pay(cents)
        return "R-1"

    flow = af.Flow("refund")

    @flow.step(tools=[get_order])
    async def order(order_id: str = "A-1001") -> dict:
        return await get_order(order_id)

    @flow.step(tools=[refund])
    async def payment(order: dict) -> str:
        return await refund(order["id"], order["cents"])

    return flow, get_order, refund


def save_as(name, **options):
    """A file for the command line, whose `flow` is this one."""
    own = Path(__file__).read_text(encoding="utf-8")
    Path(name).write_text(f"{own}\nflow, *_ = refund_flow(**{options!r})\n", encoding="utf-8")


async def accepted(runtime, flow, inputs=None):
    run = await runtime.run(flow, inputs)
    assert run.status == "accepted", run.failure or run.reason
    return run


async def record_a_run(store=None):
    async with af.open_runtime(store) as runtime:
        return await accepted(runtime, refund_flow()[0])
