from tests.docs.providers import openai_on_loopback
from tests.docs.running import around
from tests.docs.shop import accepted

QUESTION = {"question": "Please refund A-1001."}


def get_order(order_id: str) -> int:
    """Look an order up."""
    return 4900


def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    return "R-1"


@around("integrations.pydantic_ai")
async def _(page, block):
    with openai_on_loopback():
        await block()
        run = await accepted(page.runtime, page.flow, QUESTION)
    assert run.spent.tokens and run.spent.usd
