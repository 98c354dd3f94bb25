"""A trio host: it runs flows side by side, prints their events and answers their requests.

python examples/hosts/trio_host.py
"""

import trio

import affidavit as af


@af.tool(effect="write", approval=lambda cents: cents > 10_000)
async def refund(order_id: str, cents: int) -> str:
    await trio.sleep(0.01)
    return f"refunded {cents} cents"


flow = af.Flow("trio-refund", budget=af.Budget(seconds=30, calls=1))


@flow.step(tools=[refund])
async def payment(order_id: str, cents: int) -> str:
    return await refund(order_id, cents)


async def handle(runtime: af.Runtime, order_id: str, cents: int) -> None:
    run = await runtime.start(flow, {"order_id": order_id, "cents": cents})
    async for event in runtime.follow(run.id):
        if event.tool:
            print(f"{order_id}: {event.kind} {event.tool}")

    run = await runtime.wait(run.id)
    if run.waiting_on:
        await runtime.approve(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
    print(f"{order_id}: {run.status}, {run.outputs['payment']}")


async def main() -> None:
    async with af.open_runtime() as runtime:
        await runtime.resume_all(flow)  # Whatever a crash or Ctrl-C left open.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(handle, runtime, "A-1", 4_900)
            nursery.start_soon(handle, runtime, "A-2", 25_000)


if __name__ == "__main__":
    trio.run(main)
