"""The service's HTTP interface. It keeps no state, and only its console asks who is calling."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import shop
import staff
from fastapi import Depends, FastAPI, HTTPException, Path, Request
from fastapi.responses import JSONResponse
from flows import ALLOWANCE, FLOWS, chat, purchase
from pydantic import BaseModel
from pydantic_ai.messages import ModelMessage

import affidavit as af


def notify(notice: af.Notice) -> None:
    """A notice may come twice, so its id is the post's key."""
    run, request = notice.run, notice.request
    match notice.kind:
        case "request.opened" if request.kind == "approval":
            amount = shop.dollars(request.arguments["cents"])
            text = f"Refund {amount} on order {request.arguments['order_id']}?"
            if request.objection:
                text += f" The last answer was refused: {request.objection}."
            shop.tell_staff(notice.id, f"{text} /webhooks/approvals/{run.id}/{request.id}")
        case "request.opened":
            shop.tell_staff(notice.id, f"A run needs a person: affidavit show {run.id}")
        case "run.sealed" if run.status != "accepted":
            shop.tell_staff(notice.id, f"A run ended as {run.status}: affidavit show {run.id}")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict]:
    # With `flows`, a run goes on by itself at its answer, signal or deadline. With `recover`, so
    # does one that a crash or a restart cut short, of this host or another.
    lease_seconds = float(os.environ.get("SUPPORT_LEASE_SECONDS", "30"))
    async with af.open_runtime(
        flows=FLOWS, recover=True, notify=notify, lease_seconds=lease_seconds
    ) as runtime:
        await runtime.set_quota(ALLOWANCE, by="support")  # It keeps what has been spent.
        app.mount("/console", af.viewer(runtime, authenticate=staff.signed_in))
        yield {"runtime": runtime}


async def the_runtime(request: Request) -> af.Runtime:
    return request.state.runtime


app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)
Runtime = Annotated[af.Runtime, Depends(the_runtime)]


@app.exception_handler(af.Refusal)
async def refused(request: Request, refusal: af.Refusal) -> JSONResponse:
    by_category = {"structural": 400, "authority": 403, "semantic": 409, "environmental": 503}
    status = 404 if refusal.code.endswith(".unknown") else by_category[refusal.category]
    return JSONResponse({"code": refusal.code, "message": refusal.message}, status)


# For customers. A run's id comes from its request, so a repeated request joins the first.


Name = Annotated[str, Path(pattern=r"^\w+$")]  # No hyphen, so that the ids below are unambiguous.
CONVERSATION = "/customers/{customer}/conversations/{conversation}"
USED_UP = "You have reached today's limit. We have your message, and will answer it tomorrow."
FAILED = "We could not answer that, and have told our staff."


class Message(BaseModel):
    text: str


class Order(BaseModel):
    item: shop.Item


@app.put(CONVERSATION + "/messages/{number}")
async def send(
    customer: Name, conversation: Name, number: int, message: Message, runtime: Runtime
) -> dict:
    run = await runtime.run(
        chat,
        {"customer": customer, "text": message.text},
        run_id=f"chat-{customer}-{conversation}-{number}",
        session=f"{customer}-{conversation}",
        labels={"customer": customer},
    )
    if any(request.kind == "quota" for request in run.waiting_on):
        return {"status": run.status, "reply": USED_UP}
    return {"status": run.status, "reply": FAILED if run.failure else run.outputs.get("reply")}


@app.put(CONVERSATION + "/orders/{order_id}")
async def buy(
    customer: Name, conversation: Name, order_id: str, order: Order, runtime: Runtime
) -> dict:
    run = await runtime.run(
        purchase,
        {"customer": customer, "order_id": order_id, "item": order.item},
        run_id=f"order-{order_id}",
        session=f"{customer}-{conversation}",
        labels={"customer": customer},
    )
    return {"status": run.status}


@app.get(CONVERSATION)
async def transcript(customer: Name, conversation: Name, runtime: Runtime) -> list[str]:
    speakers = {"user-prompt": "customer", "text": "shop"}
    return [
        f"{speakers[part.part_kind]}: {part.content}"
        for message in await runtime.session_items(f"{customer}-{conversation}", ModelMessage)
        for part in message.parts
        if part.part_kind in speakers
    ]


# For the payment provider, and for the buttons in the staff's channel.


class Payment(BaseModel):
    event_id: str
    order_id: str


class Decision(BaseModel, extra="forbid"):  # A misspelt `cents` must not approve the whole amount.
    by: str
    approved: bool
    cents: int | None = None
    reason: str | None = None


@app.post("/webhooks/payments", status_code=204)
async def paid(payment: Payment, runtime: Runtime) -> None:
    run_id = f"order-{payment.order_id}"
    await runtime.signal(run_id, "paid", idempotency_key=payment.event_id)
    # An open run takes a signal even past its deadline, so see which came first.
    run = await runtime.wait(run_id)
    if run.outputs.get("status", "cancelled" if run.failure else None) == "cancelled":
        raise HTTPException(409, "The order was cancelled before it was paid.")


@app.post("/webhooks/approvals/{run_id}/{request}", status_code=204)
async def decide(run_id: str, request: str, decision: Decision, runtime: Runtime) -> None:
    if decision.approved:
        edits = None if decision.cents is None else {"cents": decision.cents}
        await runtime.approve(run_id, request=request, by=decision.by, arguments=edits)
    else:
        await runtime.deny(run_id, request=request, by=decision.by, reason=decision.reason)
