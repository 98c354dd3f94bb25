"""A web service whose refunds wait for approval, and whose events stream to the caller.

    pip install fastapi uvicorn
    uvicorn --app-dir examples/hosts fastapi_service:app --host 127.0.0.1 --workers 4

    curl -X PUT localhost:8000/refunds/A-1001 --json '{"cents": 4900}'
    curl -N localhost:8000/refunds/A-1001/events
    curl localhost:8000/refunds/A-1001/approval --json '{"by": "ops"}'
    curl localhost:8000/refunds/A-1001

`affidavit approve A-1001 --by ops` approves it too. The service authenticates no one.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

import affidavit as af


@af.tool(effect="model")
async def draft_note(cents: int) -> AsyncIterator[str]:
    """Stands in for a model that streams."""
    for word in ("We ", "will ", "refund ", f"{cents} ", "cents."):
        yield word


@af.tool(effect="write", approval=True)
async def refund(order_id: str, cents: int) -> str:
    return f"refunded {cents} on {order_id}"


flow = af.Flow("refund", budget=af.Budget(seconds=60, calls=5))


@flow.step(tools=[draft_note])
async def note(cents: int) -> str:
    return "".join([word async for word in draft_note(cents)])


@flow.step(tools=[refund], needs=["note"])
async def payment(order_id: str, cents: int) -> str:
    return await refund(order_id, cents)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    # Every worker opens the same store. With `flows`, an approved run goes on by itself.
    async with af.open_runtime(flows=[flow]) as runtime:
        await runtime.resume_all(flow, wait=False)  # What a crash or a restart cut short.
        yield {"runtime": runtime}


async def the_runtime(request: Request) -> af.Runtime:
    return request.state.runtime


app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)
Runtime = Annotated[af.Runtime, Depends(the_runtime)]


@app.exception_handler(af.Refusal)
async def refused(request: Request, refusal: af.Refusal) -> JSONResponse:
    status = 404 if refusal.code == "run.unknown" else 409
    return JSONResponse({"code": refusal.code, "message": refusal.message}, status)


def shown(run: af.Run) -> dict[str, Any]:
    asked = [{"tool": r.tool, "arguments": dict(r.arguments)} for r in run.waiting_on]
    return {"status": run.status, "waiting_on": asked, "outputs": dict(run.outputs)}


@app.put("/refunds/{order_id}")
async def start(order_id: str, cents: Annotated[int, Body(embed=True, gt=0)], runtime: Runtime):
    # The order's id is the run's, so a repeated request joins the first.
    return shown(await runtime.start(flow, {"order_id": order_id, "cents": cents}, run_id=order_id))


@app.get("/refunds/{order_id}")
async def show(order_id: str, runtime: Runtime):
    return shown(await runtime.get(order_id))


@app.post("/refunds/{order_id}/approval")
async def approve(order_id: str, by: Annotated[str, Body(embed=True)], runtime: Runtime):
    return shown(await runtime.approve(order_id, by=by))


@app.get("/refunds/{order_id}/events")
async def events(order_id: str, runtime: Runtime, last_event_id: Annotated[int, Header()] = 0):
    await runtime.get(order_id)  # An unknown run is a 404, which is too late once a stream begins.

    async def lines() -> AsyncIterator[str]:
        async for event in runtime.follow(order_id, after=last_event_id):
            data = json.dumps({"step": event.step, "chunk": event.body.get("chunk")})
            # Chunks can share a number, so a reader who reconnects goes on from another event.
            number = "" if event.kind.startswith("stream.") else f"id: {event.seq}\n"
            yield f"{number}event: {event.kind}\ndata: {data}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")
