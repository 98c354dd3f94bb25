from tests.docs.providers import openai_on_loopback
from tests.docs.running import around
from tests.docs.shop import accepted


@around("async def answer(")
async def _(page, block):
    with openai_on_loopback():
        await block()
        async with page.client:
            run = await accepted(page.runtime, page.flow, {"question": "Hello"})
    assert run.spent.tokens and run.spent.usd
