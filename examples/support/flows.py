"""What the service does. `chat` answers one message, and `purchase` sees an order through.

The runs of both share their conversation's session, which holds the agent's messages.
"""

import os
from datetime import timedelta

import shop
from model import MODEL, PRICES
from pydantic_ai import Agent, RunContext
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

# For each customer, over all their conversations. A turn that doesn't fit waits for the next day.
ALLOWANCE = af.Quota(
    "allowance",
    usd=os.environ.get("SUPPORT_DAILY_USD", "1"),
    period="day",
    per="customer",
    on_exhaustion="wait",
)

# A write that a crash cuts is sent again, which the shop takes for the same request.
RESENT = {"idempotent": True, "retry": 10}


# A turn of the conversation.


def get_order(customer: RunContext[str], order_id: str) -> dict | None:
    """Look up one of this customer's orders."""
    return shop.find_order(order_id, customer.deps)


def refund(order_id: str, cents: int) -> str:
    """Pay back all or part of an order that you have looked up."""
    shop.refund(af.current().idempotency_key, order_id, cents)
    return f"We have refunded {shop.dollars(cents)} on order {order_id}."


def is_large(cents: int) -> bool:
    return cents > 10_000


governance = Governance(
    tools={
        "get_order": "read",
        "refund": {
            "once_per": lambda order_id: order_id,  # Whichever conversation asks.
            "approval": is_large,
            "approval_timeout": APPROVE_WITHIN,
            **RESENT,
        },
    },
    prices=PRICES,
    on_denial="continue",  # The model is told why, so that the customer still gets a reply.
)
agent = Agent(
    MODEL,
    deps_type=str,
    instructions="You are a shop's support agent. Look an order up before you refund it.",
    model_settings={"max_tokens": 500},
    tools=[get_order, refund],
    capabilities=[governance],
)

chat = af.Flow("chat", version=VERSION, budget=af.Budget(usd="0.50"))


@chat.step(tools=[governance])
async def reply(ctx: af.Context, customer: str, text: str) -> str:
    history = await ctx.session.items(ModelMessage, last=40)
    result = await agent.run(text, message_history=history, deps=customer)
    await ctx.session.append(*result.new_messages())
    return result.output


@chat.guard(tools=["refund"])
def within_what_was_paid(call: af.Call, calls: af.Calls) -> af.Finding:
    """Holds for the model, and for an approver who changes the amount."""
    orders = [earlier.result for earlier in calls if earlier.tool == "get_order" and earlier.result]
    paid = {order["id"]: order["cents"] for order in orders if order["status"] == "paid"}
    most = paid.get(call.arguments["order_id"], 0)
    return af.Finding(0 < call.arguments["cents"] <= most, f"{shop.dollars(most)} was paid")


# An order, from the checkout to the follow-up. If its run fails or is cancelled before it is paid,
# the undos release its stock and cancel it.

cancel_order = af.tool(effect="write", **RESENT)(shop.cancel_order)
add_order = af.tool(effect="write", undo=cancel_order, **RESENT)(shop.add_order)
release = af.tool(effect="write", **RESENT)(shop.release)
reserve = af.tool(effect="write", undo=release, **RESENT)(shop.reserve)
set_status = af.tool(effect="write", **RESENT)(shop.set_status)

purchase = af.Flow("purchase", version=VERSION)


def from_us(text: str) -> ModelResponse:
    return ModelResponse(parts=[TextPart(text)])


@purchase.step(tools=[add_order, reserve])
async def checkout(ctx: af.Context, customer: str, order_id: str, item: shop.Item) -> None:
    cents = await ctx.call(add_order, order_id, customer, item)
    asked = ModelRequest.user_text_prompt(f"I order a {item}, as {order_id}.")
    if not await ctx.call(reserve, order_id, item):
        await ctx.session.append(asked, from_us(f"I'm sorry, but the {item} is sold out."))
        raise LookupError(f"There is no {item} in stock.")
    await ctx.session.append(asked, from_us(f"Please pay {shop.dollars(cents)}."))


@purchase.step(tools=[set_status], needs=["checkout"])
async def status(ctx: af.Context, order_id: str) -> str:
    try:
        await ctx.receive("paid", timeout=PAY_WITHIN)
    except TimeoutError:
        await ctx.undo()
        outcome = "cancelled"
    else:
        await ctx.call(set_status, order_id, "paid")
        await ctx.keep()  # It is sold, whatever becomes of the follow-up.
        outcome = "paid"
    await ctx.session.append(from_us(f"Order {order_id} is {outcome}."))
    return outcome


@purchase.step
async def follow_up(ctx: af.Context, item: shop.Item, status: str) -> None:
    if status == "paid":
        await ctx.sleep_until(ctx.now() + FOLLOW_UP_AFTER)
        await ctx.session.append(from_us(f"How did you get on with the {item}?"))


FLOWS = [chat, purchase]
