"""A service for several workers. Beside its store it logs who ran and who paid what."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request

import affidavit as af
from tests.waiting import until

FOLDER = Path(os.environ["AFFIDAVIT_STORE"]).parent


def log(name, *words):
    with (FOLDER / name).open("a") as file:
        file.write(" ".join(map(str, (os.getpid(), *words))) + "\n")


def was_paid(order: str, part: int):
    paid = f" {order} {part}\n" in (FOLDER / "paid").read_text()
    return af.Happened(part) if paid else af.NotHappened()


@af.tool(effect="write", reconcile=was_paid)
async def pay(order: str, part: int) -> int:
    log("paid", order, part)
    # One run of each worker has paid and has no receipt yet when the kill comes.
    if order.startswith("slow") and order.endswith("-0") and part == 2:
        await until((FOLDER / "go").exists, seconds=600)
    return part


flow = af.Flow("bank")


@flow.step(tools=[pay])
async def payments(order: str) -> list[int]:
    log("entered", order)
    paid = [await pay(order, part) for part in range(3)]
    # Some runs of each worker stay open across the kill, whatever the machine's speed.
    if order.startswith("slow"):
        await until((FOLDER / "go").exists, seconds=600)
    return paid + [await pay(order, part) for part in range(3, 6)]


@asynccontextmanager
async def lifespan(app):
    async with af.open_runtime(flows=[flow], settle_seconds=0) as runtime:
        await runtime.resume_all(flow, wait=False)
        log("ready")
        for number in range(3):
            order = f"slow-{os.getpid()}-{number}"
            await runtime.start(flow, {"order": order}, run_id=order)
        yield {"runtime": runtime}


app = FastAPI(lifespan=lifespan)


@app.put("/{order}")
async def start(order: str, request: Request):
    return (await request.state.runtime.start(flow, {"order": order}, run_id=order)).status


@app.get("/{order}")
async def wait(order: str, request: Request):
    return (await request.state.runtime.wait(order)).status
