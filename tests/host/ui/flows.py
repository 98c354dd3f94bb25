"""Flows for the viewer to show."""

from decimal import Decimal
from typing import Literal

import affidavit as af
from tests.processes import python

MARKUP = """<img id=planted src=x onerror=alert(1)></pre></textarea>"'><script>alert(2)</script>"""


def shop(paid, *, fee=0):
    @af.tool(effect="read")
    async def get_order(order_id: str) -> dict:
        return {"id": order_id, "cents": 4_900}

    @af.tool(effect="write", approval=True, reserve=af.Cost(usd="0.02"))
    async def refund(order_id: str, cents: int) -> str:
        paid.append((order_id, cents))
        return f"refunded {cents} cents"

    flow = af.Flow("refund", budget=af.Budget(usd="0.50", calls=10))

    @flow.step(tools=[get_order])
    async def order(order_id: str) -> dict:
        return await get_order(order_id)

    @flow.check
    def within_limit(order: dict) -> bool:
        return order["cents"] <= 20_000

    @flow.step(tools=[refund])
    async def payment(order: dict) -> str:
        return await refund(order["id"], order["cents"] - fee)

    return flow


def refunds(paid, count):
    """Waits for that many approvals at once."""

    @af.tool(effect="write", approval=True)
    async def refund(number: int) -> None:
        paid.append(number)

    flow = af.Flow("refunds")

    @flow.step(tools=[refund])
    async def payments(ctx: af.Context) -> list:
        return await ctx.map(refund, range(count))

    return flow


def asking(choices=None, type=None):
    flow = af.Flow("asking")

    @flow.step
    async def reply(ctx: af.Context) -> type or object:
        return await ctx.ask("Which size?", choices=choices, type=type)

    return flow


def doubtful(sent, returns=object):
    """Its first write has an unknown outcome."""

    @af.tool(effect="write")
    async def wire(cents: int) -> returns:
        sent.append(cents)
        if len(sent) == 1:
            raise ConnectionError("the line went dead")
        return "wired"

    flow = af.Flow("doubtful")

    @flow.step(tools=[wire])
    async def transfer() -> returns:
        return await wire(700)

    return flow


def escalating():
    flow = af.Flow("escalating")

    @flow.step
    async def draft() -> str:
        return "Dear customer"

    @flow.check
    def polite(draft: str) -> af.Finding:
        return af.Finding(False, "It may be too short", escalate=True)

    return flow


def thrifty():
    @af.tool(effect="model", reserve=af.Cost(usd="0.30"))
    async def think(number: int) -> int:
        return number

    flow = af.Flow("thrifty", budget=af.Budget(usd="0.50", on_exhaustion="wait"))

    @flow.step(tools=[think])
    async def total() -> int:
        return await think(1) + await think(2)

    return flow


def chain(length):
    async def step() -> int:
        return 1

    flow = af.Flow("chain")
    for number in range(length):
        flow.step(step, id=f"task_{number:04}", needs=[f"task_{number // 2:04}"] * bool(number))
    return flow


def hostile():
    """Puts its input wherever a flow can put text. It asks, waits for approval, and then fails."""

    @af.tool(effect="model")
    async def chat(messages: list) -> dict:
        text = messages[0]["content"]
        call = {"id": text, "function": {"name": text, "arguments": text}}
        return {"role": text, "content": text, "tool_calls": [call], text: text}

    @af.tool(effect="write", approval=True)
    async def post(body: dict) -> None:
        raise af.ToolError(*body)

    flow = af.Flow("hostile")

    @flow.step(tools=[chat])
    async def said(text: str, ctx: af.Context) -> dict:
        note = await ctx.artifact({text: text}, name="note", narrative=text)
        await ctx.evidence("lint", passed=False, blocking=False, artifacts=[note], detail=text)
        return await chat([{"role": "user", "content": text}])

    @flow.check(blocking=False)
    def clean(said: dict) -> af.Finding:
        return af.Finding(False, said["content"])

    @flow.step(tools=[post])
    async def posted(said: dict, ctx: af.Context) -> None:
        text = said["content"]
        await post({await ctx.ask(text, choices=[text]): text})

    return flow


def chatting(name="chatting"):
    """A turn of a session that costs $0.07, and waits for approval of its reply."""

    @af.tool(effect="model", reserve=af.Cost(usd="0.07"))
    async def think(messages: list) -> dict:
        return {"role": "assistant", "content": f"About {messages[-1]['content']}"}

    @af.tool(effect="write", approval=True)
    async def send(text: str) -> None:
        pass

    flow = af.Flow(name)

    @flow.step(tools=[think, send])
    async def reply(text: str, ctx: af.Context) -> str:
        asked = {"role": "user", "content": text}
        said = await think([*await ctx.session.items(), asked])
        await send(said["content"])
        await ctx.session.append(asked, said)
        return said["content"]

    return flow


def paying(sent, note="Dear Ann,\n\nsorry.", **options):
    @af.tool(effect="write", approval=True, **options)
    async def pay(
        cents: int, fee: Decimal, note: str, speed: Literal["slow", "fast"], extra, tags: list[str]
    ) -> None:
        sent.append((cents, fee, note, speed, extra, tags))

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def payment() -> None:
        await pay(4_900, Decimal("0.30"), note, "slow", 7, ["a"])

    return flow


async def nothing() -> None:
    pass


def cut_in_a_write(store):
    """Gives the id of a run whose process died while it sent a write."""
    script = f"""
import os, affidavit as af

@af.tool(effect="write")
async def wire() -> None:
    os._exit(9)

flow = af.Flow("cut")

@flow.step(tools=[wire])
async def transfer() -> None:
    await wire()

with af.open_sync_runtime({str(store)!r}, lease_seconds=2) as host:
    host.run(flow, run_id="cut-1")
"""
    with python("-c", script) as process:
        assert process.wait(60) == 9
    return "cut-1"
