"""A host that starts its share of the runs, each of which asks to refund one of a few orders."""

import sys
from contextlib import suppress
from pathlib import Path

import anyio

import affidavit as af

HOSTS = 4


def ledger():
    return Path("ledger").read_text().split()


def was_refunded(order: int):
    return af.Happened(f"receipt {order}") if str(order) in ledger() else af.NotHappened()


@af.tool(
    effect="write",
    once_per=lambda order: order,
    reconcile=was_refunded,
    retry=af.Retry(attempts=1000),
)
async def refund(order: int) -> str:
    await anyio.sleep(0.05)
    with open("ledger", "a") as file:
        file.write(f"{order}\n")
    await anyio.sleep(0.05)
    return f"receipt {order}"


flow = af.Flow("support")


@flow.step(tools=[refund])
async def reply(order: int) -> str:
    try:
        return await refund(order)
    except af.Denied as denied:
        return f"denied: {denied.reason}"


async def ask(runtime, number, order):
    """A run that parks is left to whichever host wakes it."""
    with suppress(af.Refusal):  # Another host has just woken it.
        await runtime.run(flow, {"order": order}, run_id=f"run-{number}")


async def serve(host, runs, orders):
    """Runs with neighbouring numbers are on different hosts, and ask for the same order."""
    async with af.open_runtime("store", flows=[flow], settle_seconds=0) as runtime:
        done = {run.id for run in await runtime.runs(status=("accepted", "waiting"), limit=runs)}
        mine = [number for number in range(host, runs, HOSTS) if f"run-{number}" not in done]
        for start in range(0, len(mine), 4):
            async with anyio.create_task_group() as tasks:
                for number in mine[start : start + 4]:
                    tasks.start_soon(ask, runtime, number, number * orders // runs)
        while True:
            for run in await runtime.runs(status="interrupted"):
                with suppress(af.Refusal):
                    await runtime.start_resume(run.id, flow)
            await anyio.sleep(0.5)


if __name__ == "__main__":
    host, runs, orders = map(int, sys.argv[1:])
    anyio.run(serve, host, runs, orders, backend=("asyncio", "trio")[host % 2])
