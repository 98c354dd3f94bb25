"""A pydantic-ai agent whose refund waits for a person. It needs no key and no network.

The lines marked "added" are all that governs it.

pip install '.[pydantic-ai]'
python examples/hosts/pydantic_ai_agent.py
"""

import asyncio
import os
import tempfile

from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import affidavit as af  # added
from affidavit.integrations.pydantic_ai import Governance, Price  # added

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")


def scripted(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """Stands in for a provider's model."""
    print("  the model is asked")
    turns = [
        ToolCallPart("get_order", {"order_id": "A-1001"}),
        ToolCallPart("refund", {"order_id": "A-1001", "cents": 3_500}),
        TextPart("Your $35.00 is on its way."),
    ]
    return ModelResponse(parts=[turns[len(messages) // 2]])


PRICES = {"scripted": Price(input="1.25", output="10")}  # A provider's own models need none.

tools = {"get_order": "read", "refund": {"approval": True}}  # added
governance = Governance(tools=tools, prices=PRICES)  # added
agent = Agent(
    FunctionModel(scripted, model_name="scripted"),
    model_settings={"max_tokens": 500},
    capabilities=[governance],  # added
)


@agent.tool_plain
def get_order(order_id: str) -> dict:
    """Look an order up."""
    return {"id": order_id, "cents": 3_500}


@agent.tool_plain
def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    print(f"  {cents} cents are paid back on {order_id}")
    return "refunded"


flow = af.Flow("support", budget=af.Budget(usd="0.10"))  # added


@flow.step(tools=[governance])  # added
async def answer(question: str) -> str:
    return (await agent.run(question)).output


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
