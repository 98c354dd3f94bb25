"""A host of a shop on PostgreSQL. It takes orders, and approves and signals those of any host.

For each line of its input this forks a host, which saves importing everything after each kill.
"""

import os
import random
import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import anyio

import affidavit as af
import affidavit.storage.postgres.store

LEASE_SECONDS = TIMEOUT_SECONDS = 1
PARTS, ANSWERS_EACH = 2, 2
OPTIONS = {"lease_seconds": LEASE_SECONDS, "settle_seconds": 0.2}
QUOTA = af.Quota("answers", calls=ANSWERS_EACH, per="customer", where={"desk": "help"})


def note(name, *words):
    with open(name, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


async def ask_ledger(request):
    async with await anyio.connect_unix("ledger") as stream:
        await stream.send(f"{request}\n".encode())
        return await stream.receive() == b"y"


async def write(ctx, tool, entry):
    """The ledger turns down a request that outlives the tool's timeout, as in a suspended host."""
    began = time.time()
    note("calls", ctx.run_id, tool, began)
    await anyio.sleep(random.uniform(0, 0.15))
    if not await ask_ledger(f"add {entry} {began + TIMEOUT_SECONDS * 0.8}"):
        raise af.ToolError("too late")
    await anyio.sleep(random.uniform(0, 0.15))


def ledger_tool(entry_of, **options):
    async def reconcile(n: int):
        return af.Happened(None) if await ask_ledger(f"has {entry_of(n)} 0") else af.NotHappened()

    retry = af.Retry(attempts=1000)
    return af.tool(
        effect="write", reconcile=reconcile, timeout=TIMEOUT_SECONDS, retry=retry, **options
    )


@ledger_tool("pay-{}".format)
async def pay(ctx: af.Context, n: int) -> None:
    await write(ctx, "pay", f"pay-{n}")


@ledger_tool("welcome-{}".format, once_per=lambda n: str(n))
async def welcome(ctx: af.Context, n: int) -> None:
    await write(ctx, "welcome", f"welcome-{n}")


@ledger_tool("refund-{}".format, approval=True)
async def refund(ctx: af.Context, n: int) -> None:
    await write(ctx, "refund", f"refund-{n}")


@af.tool(effect="model")
async def answer(ctx: af.Context, customer: int) -> None:
    note("calls", ctx.run_id, "answer", time.time())
    note("answers", customer)
    await anyio.sleep(random.uniform(0, 0.2))


def kind_of(order):
    return ("chat", "refund", "help", "shipping", "chat", "help")[order % 6]


def customer_of(order):
    return order // 12


flow = af.Flow("orders")


@flow.step(tools=[pay, welcome, refund, answer])
async def serve(ctx: af.Context, order: int) -> None:
    if kind_of(order) == "help":
        return await answer(customer_of(order))
    await welcome(customer_of(order))
    if kind_of(order) == "chat":
        await ctx.session.items(last=1)
        await ctx.session.append(order)
    for part in range(PARTS):
        await pay(order * PARTS + part)
    if kind_of(order) == "refund":
        await refund(order)
    if kind_of(order) == "shipping":
        await ctx.receive("shipped")
    return None


@contextmanager
def unless(*codes):
    try:
        yield
    except af.Refusal as refusal:
        if refusal.code not in codes:
            raise


async def take_orders(runtime):
    while not Path("closed").exists():
        order = Path("orders").stat().st_size  # Two hosts may go for the same one.
        await anyio.sleep(random.uniform(0, 0.4))
        with open("orders", "a") as file:
            file.write(".")
        run_id, kind, customer = f"order-{order}", kind_of(order), customer_of(order)
        options = {
            "labels": {"desk": kind, "customer": str(customer)},
            "session": f"chat-{customer}" if kind == "chat" else None,
        }
        with unless("run.busy"):
            await runtime.start(flow, {"order": order}, run_id=run_id, **options)
            note("started", run_id)
            run = await runtime.wait(run_id)
            if run.status.sealed:
                note("ended", run_id, run.status)


async def answer_requests(runtime):
    while True:
        await anyio.sleep(random.uniform(0.5, 1.5))
        for run in await runtime.runs(status="waiting"):
            for request in run.waiting_on:
                mark = os.urandom(6).hex()
                with unless("run.busy", "run.sealed", "request.answered"):
                    if request.kind == "approval":
                        await runtime.approve(run.id, request=request.id, by=mark)
                        note("marks", run.id, mark)
                    elif request.kind == "signal":
                        await runtime.signal(run.id, "shipped")
                        note("signals", run.id)


async def main(url):
    while True:
        is_open = False
        try:
            async with af.open_runtime(url, flows=[flow], recover=True, **OPTIONS) as runtime:
                is_open = True
                print("open", flush=True)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(take_orders, runtime)
                    tasks.start_soon(answer_requests, runtime)
        except af.Refusal as refusal:
            if is_open or refusal.code != "store.unreachable":
                raise
        await anyio.sleep(0.1)


if __name__ == "__main__":
    import trio  # noqa: F401 (so that no host has to)

    while sys.stdin.readline():
        if not os.fork():
            try:
                print(os.getpid(), flush=True)
                anyio.run(main, sys.argv[1], backend=random.choice(["trio", "asyncio"]))
            finally:
                note("errors", traceback.format_exc())
                os._exit(1)
        os.wait()
        print("ended", flush=True)
