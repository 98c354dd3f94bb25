import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted, refund_flow


@af.tool(effect="model", reserve=af.Cost(usd="0.01"))
async def ask_model(prompt: str) -> str:
    return "yes"


@around("async def polite(")
async def _(page, block):
    flow, *_ = refund_flow()
    flow.step(lambda payment: "It is on its way.", id="reply")
    await block(flow=flow)
    run = await accepted(page.runtime, flow)
    assert {"within_limit", "polite"} <= {finding.rule for finding in run.findings}


@around("runtime.rejudge(")
async def _(page, block):
    flow, *_ = refund_flow()

    @flow.check(blocking=False)
    def polite(payment: str) -> bool:
        return False

    await block(run=await accepted(page.runtime, flow))
    assert (page.judgment.recorded_status, page.judgment.status) == ("accepted", "rejected")
