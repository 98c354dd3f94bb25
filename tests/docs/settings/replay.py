import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted


@around("--junit")
async def _(page, block):
    async with af.open_runtime("runs-copy") as runtime:
        await accepted(runtime, af.load_flow("flow.py"), {"paid": 1200})
    await block()


@around("fresh=")
async def _(page, block):
    await block(flow=af.load_flow("flow.py"))
    assert page.report.verdict == "acceptable_with_warnings"
