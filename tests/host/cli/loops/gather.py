"""A flow that works only on asyncio."""

import asyncio

import affidavit as af


@af.tool(effect="read")
async def price(sku: str) -> int:
    return len(sku)


@af.tool(effect="write", approval=True)
async def refund(cents: int) -> str:
    return f"refunded {cents}"


flow = af.Flow("gather")


@flow.step(tools=[price, refund])
async def answer() -> str:
    return await refund(sum(await asyncio.gather(price("a"), price("bc"))))
