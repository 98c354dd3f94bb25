"""The `langchain` and `langchain-openai` packages aren't test dependencies, so these stand in."""

from docs.providers import openai_on_loopback
from docs.running import around
from docs.shop import accepted
from integrations.scripted_graphs import Script, agent_graph

QUESTION = {"question": "Please refund A-1001."}


class ChatOpenAI(Script):
    """LangChain takes the provider from this name."""

    def __init__(self, **options):
        turn = [("refund", {"order_id": "A-1001", "cents": 4900})]
        super().__init__(turns=[turn], asked=[], **options)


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


@around("integrations.langgraph")
async def _(page, block):
    await block(ChatOpenAI=ChatOpenAI, create_agent=agent_graph)
    run = await page.runtime.run(page.flow, QUESTION)
    assert [request.tool for request in run.waiting_on] == ["refund"], run.failure
