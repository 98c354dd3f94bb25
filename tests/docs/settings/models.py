from tests.docs.providers import with_a_key
from tests.docs.running import around


@around("Price(")
async def _(page, block):
    await with_a_key(page, block)
