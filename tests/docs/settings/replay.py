import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted, refund_flow, save_as

flow, *_ = refund_flow()


@around("runtime.replay_all(")
async def _(page, block):
    a, b = [await accepted(page.runtime, flow) for _ in range(2)]
    await block(run_id=a.id, run_a=a.id, run_b=b.id)
    assert page.report.verdict == page.summary.verdict == "acceptable"


@around("--junit")
async def _(page, block):
    save_as("flow.py")
    async with af.open_runtime("runs-copy") as runtime:
        await accepted(runtime, flow)
    await block()
