"""A scripted model stands in for `ChatOpenAI`."""

from langchain.agents import create_agent  # noqa: F401

from tests.docs.running import around
from tests.host.integrations.scripted_graphs import Script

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


@around("integrations.langgraph")
async def _(page, block):
    await block()
    run = await page.runtime.run(page.flow, QUESTION)
    assert [request.tool for request in run.waiting_on] == ["refund"], run.failure


@around("InMemorySaver")
async def _(page, block):
    await block()
    run = await page.runtime.run(page.chat, {"customer": "ann", **QUESTION})
    await page.runtime.approve(run.id, by="ops")
    await page.runtime.resume(run.id, page.chat)
    state = page.remembering.get_state({"configurable": {"thread_id": "ann"}})
    assert state.values["messages"][-1].text == "told R-1"
