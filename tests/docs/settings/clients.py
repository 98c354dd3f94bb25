from tests.docs.providers import openai_on_loopback, with_a_key
from tests.docs.running import around


@around("# support.py")
async def _(page, block):
    await with_a_key(page, block)


@around("affidavit replay")
async def _(page, block):
    with openai_on_loopback() as provider:
        await block()
    assert len(provider.requests) == 1
