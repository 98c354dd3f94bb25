import affidavit as af
from tests.docs.running import around


@around("af.RayExecutor(")
async def _(page, block):
    await block()
    assert page.run.outputs == {"scores": [2, 1]}, page.run.reason
    async with af.open_runtime() as runtime:
        [step] = (await runtime.trace(page.run.id)).steps
    assert step.workers


@around("af.S3PayloadStore(")
async def _(page, block):
    await block()
    assert page.run.status == "accepted"
