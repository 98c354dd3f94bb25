import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted, refund_flow


@around("FROM 'archive/")
async def _(page, block):
    async with af.open_runtime() as runtime:
        await accepted(runtime, refund_flow()[0])
        await runtime.archive("archive")
    await block()
