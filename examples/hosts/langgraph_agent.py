"""A LangGraph agent whose refund waits for a person. It needs no key and no network.

The lines marked as added govern it. `tour` then plays the host and the person.

pip install '.[langgraph]' langchain
python examples/hosts/langgraph_agent.py
"""

import asyncio
import tempfile

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool

import affidavit as af  # added
from affidavit.integrations.langgraph import Governance, Price  # added


class Scripted(BaseChatModel):
    """Stands in for a real model, such as ChatOpenAI, whose price would be known."""

    model: str = "scripted"
    max_tokens: int = 500

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(one) for one in tools], **kwargs)

    def _generate(self, messages, stop=None, run_manager=None, **kwargs) -> ChatResult:
        print("  the model is asked")
        order = {"order_id": "A-1001"}
        turns = [
            ("", [{"name": "get_order", "args": order, "id": "1"}]),
            ("", [{"name": "refund", "args": {**order, "cents": 3_500}, "id": "2"}]),
            ("Your $35.00 is on its way.", []),
        ]
        text, calls = turns[len(messages) // 2]
        usage = {"input_tokens": 60, "output_tokens": 12, "total_tokens": 72}
        message = AIMessage(text, tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=message)])


@tool
def get_order(order_id: str) -> dict:
    """Look an order up."""
    return {"id": order_id, "cents": 3_500}


@tool
def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    print(f"  {cents} cents are paid back on {order_id}")
    return "refunded"


model = Scripted()
rules = {"get_order": "read", "refund": {"approval": True}}  # added
governance = Governance(tools=rules, prices={"scripted": Price(input="1.25", output="10")})  # added
model = governance.model(model)  # added
agent = create_agent(model, tools=[get_order, refund])
agent = governance.graph(agent)  # added
flow = af.Flow("support", budget=af.Budget(usd="0.10"))  # added


@flow.step(tools=[governance])  # added
async def answer(question: str) -> str:
    state = await agent.ainvoke({"messages": [{"role": "user", "content": question}]})
    return state["messages"][-1].content


async def tour(store: str) -> None:
    async with af.open_runtime(store) as runtime:
        print("Run")
        run = await runtime.run(flow, {"question": "Please refund order A-1001."})
        [request] = run.waiting_on
        print(f"  {run.status}: {request.tool} {request.arguments}\nApprove and resume")
        await runtime.approve(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
        print(f"  {run.status}: {run.outputs['answer']} ({run.spent.tokens} tokens)\nReplay")
        print(f"  {(await runtime.replay(run.id, flow)).verdict}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(tour(folder))
