"""What the service does. `chat` answers one message, and `purchase` sees an order through.

The runs of both share their conversation's session, which holds the agent's messages.
"""

import os
from datetime import timedelta

import shop
from model import MODEL, PRICES
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, TextPart

import affidavit as af
from affidavit.integrations.pydantic_ai import Governance

VERSION = "1"  # Raise it with each deploy.


def period(variable: str, *, days: int) -> timedelta:
    seconds = os.environ.get(variable)
    return timedelta(seconds=float(seconds)) if seconds else timedelta(days=days)


APPROVE_WITHIN = period("SUPPORT_APPROVAL_SECONDS", days=2)
PAY_WITHIN = period("SUPPORT_PAYMENT_SECONDS", days=1)
FOLLOW_UP_AFTER = period("SUPPORT_FOLLOW_UP_SECONDS", days=3)

# A write that a crash cuts is sent again, which the shop takes for the same request.
RESENT = {"idempotent": True, "retry": 10}


# A turn of the conversation.


def get_order(order_id: str) -> dict | None:
    """Look up one of this customer's orders."""
    return shop.find_order(order_id, af.current().session.id)


def refund(order_id: str, cents: int) -> str:
    """Pay back all or part of an order that you have looked up."""
    if shop.refund(af.current().idempotency_key, order_id, cents):
        return f"We have refunded {shop.dollars(cents)} on order {order_id}."
    return f"Order {order_id} has been refunded already."


def is_large(cents: int) -> bool:
    return cents > 10_000


governance = Governance(
    tools={
        "get_order": "read",
        "refund": {"approval": is_large, "approval_timeout": APPROVE_WITHIN, **RESENT},
    },
    prices=PRICES,
    on_denial="continue",  # The model is told why, so that the customer still gets a reply.
)
agent = Agent(
    MODEL,
    instructions="You are a shop's support agent. Look an order up before you refund it.",
    model_settings={"max_tokens": 500},
    tools=[get_order, refund],
    capabilities=[governance],
)

chat = af.Flow("chat", version=VERSION, budget=af.Budget(usd="0.50"))


@chat.step(tools=[governance])
async def reply(ctx: af.Context, text: str) -> str:
    history = await ctx.session.items(ModelMessage, last=40)
    result = await agent.run(text, message_history=history)
    await ctx.session.append(*result.new_messages())
    return result.output


@chat.guard(tools=["refund"])
def within_what_was_paid(call: af.Call, calls: af.Calls) -> af.Finding:
    """Holds for the model, and for an approver who changes the amount."""
    orders = [earlier.result for earlier in calls if earlier.tool == "get_order" and earlier.result]
    paid = {order["id"]: order["cents"] for order in orders if order["status"] == "paid"}
    most = paid.get(call.arguments["order_id"], 0)
    return af.Finding(0 < call.arguments["cents"] <= most, f"{shop.dollars(most)} was paid")


# An order, from the checkout to the follow-up.

add_order = af.tool(effect="write", **RESENT)(shop.add_order)
set_status = af.tool(effect="write", **RESENT)(shop.set_status)

purchase = af.Flow("purchase", version=VERSION)


def from_us(text: str) -> ModelResponse:
    return ModelResponse(parts=[TextPart(text)])


@purchase.step(tools=[add_order])
async def checkout(ctx: af.Context, order_id: str, item: shop.Item) -> None:
    cents = await ctx.call(add_order, order_id, ctx.session.id, item)
    await ctx.session.append(
        ModelRequest.user_text_prompt(f"I order a {item}, as {order_id}."),
        from_us(f"Please pay {shop.dollars(cents)}."),
    )


@purchase.step(tools=[set_status], needs=["checkout"])
async def status(ctx: af.Context, order_id: str) -> str:
    try:
        await ctx.receive("paid", timeout=PAY_WITHIN)
        outcome = "paid"
    except TimeoutError:
        outcome = "cancelled"
    await ctx.call(set_status, order_id, outcome)
    await ctx.session.append(from_us(f"Order {order_id} is {outcome}."))
    return outcome


@purchase.step
async def follow_up(ctx: af.Context, item: shop.Item, status: str) -> None:
    if status == "paid":
        await ctx.sleep_until(ctx.now() + FOLLOW_UP_AFTER)
        await ctx.session.append(from_us(f"How did you get on with the {item}?"))


FLOWS = [chat, purchase]
