from tests.docs.providers import openai_on_loopback
from tests.docs.running import around
from tests.host.integrations.clients.provider import Reply

paid = []


def get_order(order_id: str) -> int:
    """Look an order up."""
    return 4900


def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    paid.append(cents)
    return "R-1"


@around("integrations.pydantic_ai")
async def _(page, block):
    with openai_on_loopback() as provider:
        provider.script.append(Reply(calls=[("refund", {"order_id": "A-1001", "cents": 4900})]))
        await block()
    assert paid == [4900] and len(provider.requests) == 2
