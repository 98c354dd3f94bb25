"""A host that pays orders, and erases, drops and backs up in between, until it is killed."""

import os
import random
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import anyio

import affidavit as af

PARTS = 3


def ledger():
    return Path("ledger").read_text().splitlines()


def memo(order):
    """Large enough to be a file of its own. Orders share it, so erasures meet open runs."""
    return str(order % 5) * 20_000


def was_paid(order: int, part: int, text: str):
    return af.Happened(text) if f"{order} {part}" in ledger() else af.NotHappened()


@af.tool(effect="write", reconcile=was_paid, retry=af.Retry(attempts=1000))
async def pay(order: int, part: int, text: str) -> str:
    await anyio.sleep(0.005)
    with open("ledger", "a") as file:
        file.write(f"{order} {part}\n")
    await anyio.sleep(0.005)
    return text


flow = af.Flow("orders")


@flow.step(tools=[pay])
async def payments(order: int) -> bool:
    return all([await pay(order, part, memo(order)) == memo(order) for part in range(PARTS)])


@flow.check
async def receipts_are_whole(payments: bool) -> bool:
    return payments


def note(name, what):
    with open(name, "a") as file:
        file.write(f"{what}\n")


async def take_orders(runtime):
    while True:
        await runtime.resume_all([flow], wait=False)
        for _ in range(5):
            # All hosts go for the same orders.
            order = len(Path("accepted").read_text().split()) + random.randrange(3)
            try:
                run = await runtime.run(flow, {"order": order}, run_id=f"order-{order}")
            except af.Refusal as refusal:
                if refusal.code not in ("run.archived", "run.busy"):
                    raise
            else:
                note("accepted" if run.status == "accepted" else "wrong", order)


async def keep_house(runtime):
    chores = {
        "erase": lambda: runtime.erase(everything=True, by="keeper"),
        "drop": lambda: runtime.archive("archive", drop=True, by="keeper"),
        "backup": lambda: runtime.backup(f"backups/{uuid.uuid4().hex}"),
    }
    while True:
        await anyio.sleep(random.uniform(0, 1.5))
        name = random.choice(list(chores))
        try:
            await chores[name]()
            note("chores", name)
        except af.Refusal as refusal:
            if refusal.code != "file.exists":  # A takeover had it asked for twice.
                raise


async def main():
    async with (
        af.open_runtime("store", settle_seconds=0) as runtime,
        anyio.create_task_group() as tasks,
    ):
        print(os.getpid(), flush=True)
        tasks.start_soon(take_orders, runtime)
        tasks.start_soon(keep_house, runtime)


if __name__ == "__main__":
    sys.stdin.readline()  # It is started ahead of its turn, since importing takes a while.
    with suppress(KeyboardInterrupt):
        anyio.run(main, backend=sys.argv[1])
