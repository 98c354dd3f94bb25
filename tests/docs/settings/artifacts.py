from dataclasses import dataclass

import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted


@af.tool(effect="model")
async def model(prompt: object) -> str:
    return "Hello."


@around("@af.schema(")
async def _(page, block):
    await block(dataclass=dataclass, flow=af.Flow("planning"))
    await accepted(page.runtime, page.flow, {"goal": "tea"})


@around("ctx.compile(")
async def _(page, block):
    flow = af.Flow("chat")

    @flow.step(tools=[model])
    async def chat(ctx: af.Context) -> None:
        await block(ctx=ctx, messages=[{"role": "user", "content": "Hi"}])

    await accepted(page.runtime, flow)
