from tests.docs.providers import asking_for_a_refund, with_a_key
from tests.docs.running import around
from tests.host.integrations.scripted_graphs import Script


class ChatOpenAI(Script):
    """LangChain takes the provider from this name."""


Scripted = ChatOpenAI


@around("# support.py")
async def _(page, block):
    await with_a_key(page, block)


@around("affidavit approve")
async def _(page, block):
    await asking_for_a_refund(page, block)


@around("InMemorySaver")
async def _(page, block):
    turn = [("refund", {"order_id": "A-1001", "cents": 4900})]
    model = Scripted(turns=[turn], asked=[], model="gpt-6.1-sol")
    await block(model=page.governance.model(model))
    run = await page.runtime.run(page.chat, {"customer": "ann", "question": "Refund A-1001."})
    await page.runtime.approve(run.id, by="ops")
    await page.runtime.resume(run.id, page.chat)
    state = page.remembering.get_state({"configurable": {"thread_id": "ann"}})
    assert state.values["messages"][-1].text == "told R-1"
