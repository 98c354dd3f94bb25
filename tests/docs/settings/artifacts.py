import affidavit as af
from tests.docs.running import around
from tests.docs.shop import accepted


@af.tool(effect="model")
async def model(prompt: object) -> str:
    return "Hello."


@around("ctx.evidence(")
async def _(page, block):
    await block()
    run = await accepted(page.runtime, page.flow, {"goal": "tea"})
    assert run.outputs["note"] == "Today: boil water, then make tea."


@around("runtime.artifact(")
async def _(page, block):
    await block()
    lineage = await page.runtime.why(f"{page.run.id}~summary")
    assert "monday~goal" in {artifact.id for artifact in lineage.ancestors}


@around("ctx.compile(")
async def _(page, block):
    flow = af.Flow("chat")

    @flow.step(tools=[model])
    async def chat(ctx: af.Context) -> None:
        await block(ctx=ctx, messages=[{"role": "user", "content": "Hi"}])

    await accepted(page.runtime, flow)
