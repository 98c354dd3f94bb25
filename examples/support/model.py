"""Stands in for a provider's model, so that the service needs no key and no network.

It looks up the order that the customer named last, and refunds it if they say "refund". Of its
instructions it understands one: "Keep a fee of $5", with any amount.
"""

import os
import re

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo, FunctionModel

from affidavit.integrations.pydantic_ai import Price

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")


def next_part(messages: list[ModelMessage], instructions: str) -> TextPart | ToolCallPart:
    parts = [part for message in messages for part in message.parts]
    asked = [str(part.content) for part in parts if isinstance(part, UserPromptPart)]
    match parts[-1]:
        case UserPromptPart() if named := re.findall(r"\b[A-Z]-\d+\b", " ".join(asked)):
            return ToolCallPart("get_order", {"order_id": named[-1]})
        case ToolReturnPart(tool_name="get_order", content=dict(order)):
            if "refund" in asked[-1].lower():
                fee = re.search(r"Keep a fee of \$(\d+)", instructions)
                cents = order["cents"] - (int(fee[1]) * 100 if fee else 0)
                return ToolCallPart("refund", {"order_id": order["id"], "cents": cents})
            return TextPart(f"Your {order['item']}, order {order['id']}, is {order['status']}.")
        case ToolReturnPart(tool_name="refund", content=str(result)):
            if "once_per" in result or "earlier call" in result:
                return TextPart("That order has a refund already, paid or awaiting approval.")
            if "denied" in result:
                return TextPart("I'm sorry, but I can't refund that.")
            return TextPart(result.splitlines()[0])  # A note of an approver's edit may follow.
        case _:
            return TextPart("Which of your orders is this about?")


async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    return ModelResponse(parts=[next_part(messages, info.instructions or "")])


MODEL = FunctionModel(respond, model_name="stand-in")
PRICES = {"stand-in": Price(input="1.25", output="10")}  # A provider's own models need none.
