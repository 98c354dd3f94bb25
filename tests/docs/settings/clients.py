from docs.providers import openai_on_loopback
from docs.running import around
from docs.shop import accepted


@around("async def answer(")
async def _(page, block):
    with openai_on_loopback():
        await block()
        async with page.client:
            run = await accepted(page.runtime, page.flow, {"question": "Hello"})
    assert run.spent.tokens and run.spent.usd
