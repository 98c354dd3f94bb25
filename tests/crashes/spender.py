"""A host that starts its share of the runs, each of which pays for one call of a model."""

import sys
import time
from contextlib import suppress
from decimal import Decimal
from functools import partial
from pathlib import Path

import anyio

import affidavit as af

HOSTS = 4
RESERVE_CENTS = 10
SIDE_BY_SIDE = 8


def cents_of(number):
    return 4 + number % 5


def labels_of(number, runs):
    """Two customers share the first tenth of the runs, and every other has about two."""
    customer = f"heavy-{number % 2}" if number < runs // 10 else f"light-{number // 2}"
    return {"customer": customer, "plan": "free" if number % 20 == 19 else "paid"}


def now_us(ahead_us):
    return time.time_ns() // 1000 + ahead_us


@af.tool(
    effect="model",
    reserve=af.Cost(usd=Decimal(RESERVE_CENTS) / 100),
    cost=lambda cents: af.Cost(usd=Decimal(cents) / 100),
)
async def complete(number: int, ahead_us: int) -> int:
    with open("bill", "a") as bill:
        bill.write(f"{number} {now_us(ahead_us)}\n")
    await anyio.sleep(0.05)
    return cents_of(number)


flow = af.Flow("support")


@flow.step(tools=[complete])
async def reply(number: int, ahead_us: int) -> int:
    return await complete(number, ahead_us)


async def serve(host, runs, ahead_us):
    """A run that parks is never resumed from here: only the runtime's own waker goes on with it."""

    async def start(number):
        inputs, labels = {"number": number, "ahead_us": ahead_us}, labels_of(number, runs)
        await runtime.run(flow, inputs, run_id=f"run-{number}", labels=labels)

    clock = partial(now_us, ahead_us)
    async with af.open_runtime("store", flows=[flow], _now_us=clock) as runtime:
        rows = (await runtime.sql("SELECT run_id FROM events WHERE seq = 1")).rows
        begun = {run_id for (run_id,) in rows}
        mine = [number for number in range(host, runs, HOSTS) if f"run-{number}" not in begun]
        for first in range(0, len(mine), SIDE_BY_SIDE):
            async with anyio.create_task_group() as tasks:
                for number in mine[first : first + SIDE_BY_SIDE]:
                    tasks.start_soon(start, number)
        Path(f"started-{host}").touch()
        while True:
            for run in await runtime.runs(status="interrupted"):
                with suppress(af.Refusal):
                    await runtime.start_resume(run.id, flow)
            await anyio.sleep(0.5)


if __name__ == "__main__":
    host, runs, ahead_us = map(int, sys.argv[1:])
    anyio.run(serve, host, runs, ahead_us, backend=("asyncio", "trio")[host % 2])
