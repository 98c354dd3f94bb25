from tests.docs.providers import asking_for_a_refund, with_a_key
from tests.docs.running import around


@around("# support.py")
async def _(page, block):
    await with_a_key(page, block)


@around("affidavit approve")
async def _(page, block):
    await asking_for_a_refund(page, block)
