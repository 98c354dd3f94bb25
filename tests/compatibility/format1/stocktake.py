"""A flow that leaves the kinds of event and value that a refund doesn't. Don't edit it."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID

import affidavit as af

LEDGER = Path("ledger.txt")


class Grade(Enum):
    NEW = "new"


@dataclass(frozen=True)
class Sheet:
    at: datetime
    id: UUID
    grade: Grade
    oddities: dict
    counts: list[int]


@af.tool(effect="read")
async def count(shelf: str) -> int:
    if shelf == "gone":
        raise KeyError(shelf)
    return len(shelf)


@af.tool(effect="model", reserve=af.Cost(tokens=50, usd="0.01"))
async def describe(notes: list[str], key: str):
    for word in ("all", " in", " order"):
        yield word


@af.tool(effect="write")
async def post(line: str) -> str:
    with LEDGER.open("a", encoding="utf-8") as ledger:
        ledger.write(line + "\n")
    if line == "lost":
        raise ConnectionError("no answer")
    return "posted"


booking = af.Flow("booking")


@booking.step(tools=[post])
async def booked(line: str) -> str:
    return await post(line)


flow = af.Flow("stocktake", budget=af.Budget(usd="1.00", calls=50))


@flow.step(tools=[count])
async def sheet(ctx: af.Context, shelves: list[str]) -> Sheet:
    async def counted(shelf: str) -> int:
        try:
            return await count(shelf)
        except KeyError:
            return ctx.random.randrange(1000)

    oddities = {
        "numbers": (1.0, -0.0, 2**80, Decimal("0.50"), float("inf")),
        "text": ["crème \0 \udc80", b"\xff"],
        (1, 2): {date(2024, 2, 29), timedelta(hours=1)},
    }
    return Sheet(ctx.now(), ctx.uuid(), Grade.NEW, oddities, await ctx.map(counted, shelves))


@flow.step(tools=[describe])
async def summary(ctx: af.Context, sheet: Sheet) -> str:
    notes = [f"{number} " + "note " * 200 for number in range(6)]
    made = await ctx.artifact("".join(map(str, range(9000))), name="long")
    await ctx.evidence("counted", passed=True, artifacts=[made], detail="twice")
    await ctx.sleep(0)
    return "".join([word async for word in describe(notes, af.Secret("STOCK_KEY"))])


@flow.guard(tools=[post])
def not_blank(call: af.Call, calls: af.Calls) -> bool:
    return bool(call.arguments["line"])


@flow.step(tools=[post])
async def report(ctx: af.Context, summary: str, sheet: Sheet) -> str:
    try:
        await post("")
    except af.Denied:
        await ctx.run(booking, {"line": f"{summary} {sheet.counts} {sheet.id}"})
    return await post(await ctx.ask("What is the last line?"))
