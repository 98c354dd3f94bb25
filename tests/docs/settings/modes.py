from tests.docs.running import around
from tests.docs.shop import refund_flow, save_as

flow, get_order, refund = refund_flow()


@around('mode="dry-run"')
async def _(page, block):
    await block()
    assert page.run.outputs["payment"] == "R-1"


@around("--mode unsafe")
async def _(page, block):
    save_as("flow.py", approval=True)
    await block(status=3)
