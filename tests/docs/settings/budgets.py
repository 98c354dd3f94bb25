import pytest

import affidavit as af
from tests.docs.running import around


@af.tool(effect="model", reserve=af.Cost(usd="1"))
async def dear() -> str:
    return "spam"


class FlowWithAStep(af.Flow):
    """For a block that leaves its flow's steps to a `...`."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)

        @self.step(tools=[dear])
        async def label() -> str:
            return await dear()


@around("async def label(")
async def _(page, block):
    await block()
    await page.runtime.plan(page.flow, {"tickets": ["It broke."]})


@around("raise_budget(")
async def _(page, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(af, "Flow", FlowWithAStep)
        await block(inputs={})
    assert page.run.status == "accepted"
