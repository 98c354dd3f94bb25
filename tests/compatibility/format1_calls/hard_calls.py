"""Flows whose calls are hard to match. Their stored plans cover this source, so don't edit it.

Each step makes its calls, asks a person, and then writes once more. A run that waits for the answer
therefore goes through all its earlier calls again when it is resumed.
"""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import affidavit as af

WRITES, READS = Path("writes.txt"), Path("reads.txt")
FLOWS = {}


def note(file, line):
    """Says how often the line is there now."""
    with file.open("a", encoding="utf-8") as lines:
        lines.write(line + "\n")
    return file.read_text(encoding="utf-8").splitlines().count(line)


def step_of(name, **options):
    FLOWS[name] = af.Flow(name)
    return FLOWS[name].step(id="result", **options)


class Declined(af.ToolError):
    def __init__(self, code, limits):
        super().__init__(f"declined with {code}")
        self.code, self.limits = code, limits


@af.tool(effect="read")
async def look(run: str, key: str, seconds: float = 0.0) -> str:
    note(READS, f"{run} {key}")
    await asyncio.sleep(seconds)
    if key == "gone":
        raise KeyError(key)
    return key.upper()


@af.tool(effect="read")
async def flaky(run: str) -> str:
    if note(READS, f"{run} flaky") == 1:
        raise ConnectionError("try again")
    return "steady"


@af.tool(effect="model", reserve=af.Cost(tokens=10))
async def words(run: str):
    note(READS, f"{run} words")
    yield "one"
    yield "two"
    await asyncio.sleep(60)
    yield "three"


@af.tool(effect="write")
async def post(run: str, line: str) -> str:
    note(WRITES, f"{run} {line}")
    return line


@af.tool(effect="write")
async def charge(run: str, cents: int) -> str:
    note(READS, f"{run} charge")
    raise Declined(402, {"daily": [cents - 1]})


async def send(channel: str, run: str, line: str) -> str:
    note(WRITES, f"{run} {line} by {channel}")
    return f"{line} by {channel}"


@dataclass
class Account:
    owner: str

    @af.tool(effect="write")
    async def pay(self, run: str, cents: int) -> str:
        note(WRITES, f"{run} {self.owner} {cents}")
        return f"{self.owner} {cents}"


ann, bob = Account("ann"), Account("bob")
mail = af.tool(effect="write", name="mail")(partial(send, "mail"))


async def finish(ctx, run, line):
    answer = await ctx.ask("What now?")
    return await post(run, f"{answer}: {line}")


@step_of("gather", tools=[look, post])
async def gathered(ctx: af.Context, run: str) -> str:
    arrived = []

    async def fetch(key, seconds):
        arrived.append(await look(run, key, seconds))

    await asyncio.gather(fetch("a", 0.4), fetch("b", 0.0), fetch("c", 0.2))
    return await finish(ctx, run, await post(run, " ".join(arrived)))


@step_of("timeout", tools=[look, post])
async def timed_out(ctx: af.Context, run: str) -> str:
    try:
        async with asyncio.timeout(0.2):
            found = await look(run, "slow", 60.0)
    except TimeoutError:
        found = "too late"
    return await finish(ctx, run, await post(run, found))


@step_of("stream", tools=[words, post])
async def dropped(ctx: af.Context, run: str) -> str:
    heard = []
    async with aclosing(words(run)) as stream:
        async for word in stream:
            heard.append(word)
            if word == "two":
                break
    return await finish(ctx, run, await post(run, " ".join(heard)))


@step_of("map", tools=[look, post])
async def mapped(ctx: af.Context, run: str) -> str:
    async def item(key):
        try:
            return await post(run, await look(run, key))
        except KeyError:
            return await post(run, f"no {key}")

    return await finish(ctx, run, ", ".join(await ctx.map(item, ["a", "gone", "b"])))


booking = af.Flow("booking")


@booking.step(tools=[post])
async def booked(run: str) -> str:
    return await post(run, "booked")


@step_of("child", tools=[post])
async def with_child(ctx: af.Context, run: str) -> str:
    await ctx.run(booking, {"run": run})
    return await finish(ctx, run, await post(run, "confirmed"))


@step_of("retry", tools=[flaky, post], retry=af.Retry(2, backoff_seconds=0))
async def retried(ctx: af.Context, run: str) -> str:
    await post(run, "begun")
    return await finish(ctx, run, await post(run, await flaky(run)))


@step_of("one_object", tools=[Account.pay, post])
async def one_object(ctx: af.Context, run: str) -> str:
    return await finish(ctx, run, f"{await ann.pay(run, 5)}, {await ann.pay(run, 6)}")


@step_of("two_objects", tools=[Account.pay, post])
async def two_objects(ctx: af.Context, run: str) -> str:
    return await finish(ctx, run, f"{await ann.pay(run, 5)}, {await bob.pay(run, 5)}")


@step_of("partial", tools=[mail, post])
async def with_partial(ctx: af.Context, run: str) -> str:
    return await finish(ctx, run, await mail(run, "hello"))


@step_of("error", tools=[charge, post])
async def caught(ctx: af.Context, run: str) -> str:
    try:
        line = await charge(run, 100)
    except Declined as error:
        line = await post(run, f"{error.code} {error.limits['daily']}")
    return await finish(ctx, run, line)


@step_of("fork", tools=[look, post])
async def forked(ctx: af.Context, run: str) -> str:
    return await finish(ctx, run, await post(run, await look(run, "a")))
