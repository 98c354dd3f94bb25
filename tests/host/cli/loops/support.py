"""A pydantic-ai agent on a scripted model. This module imports no event loop."""

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import affidavit as af
from affidavit.integrations.pydantic_ai import Governance, Price


async def respond(messages, info):
    if len(messages) == 1:
        return ModelResponse(parts=[ToolCallPart("refund", {"cents": 3}, tool_call_id="one")])
    return ModelResponse(parts=[TextPart(messages[-1].parts[0].content)])


async def refund(cents: int) -> str:
    return f"refunded {cents}"


governance = Governance(
    tools={"refund": {"approval": True}}, prices={"scripted": Price(input="1", output="1")}
)
model = FunctionModel(respond, model_name="scripted", settings={"max_tokens": 100})
agent = Agent(model, tools=[refund], capabilities=[governance])
flow = af.Flow("support")


@flow.step(tools=[governance])
async def answer() -> str:
    return (await agent.run("help")).output
