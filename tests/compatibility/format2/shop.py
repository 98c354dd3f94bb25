"""The flows whose runs are stored in format 2. Their plans cover this source, so don't edit it.

Each write adds a line to `ledger.txt`, with its run's id. While there is a file `outage`, some
tools fail or hang.
"""

import re
from collections import Counter, defaultdict, deque
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from fractions import Fraction
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path

import anyio

import affidavit as af

LEDGER, OUTAGE = Path("ledger.txt"), Path("outage")
FLOWS: dict[str, af.Flow] = {}
PRICE = af.Cost(
    usd="0.03",
    tokens=30,
    provider="acme",
    model="small",
    input_tokens=20,
    cached_tokens=5,
    output_tokens=10,
)


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass(frozen=True)
class Payment:
    cents: int


class OutOfStock(Exception):
    def __init__(self, item):
        super().__init__(f"no {item}")
        self.item = item


def write(what):
    with LEDGER.open("a", encoding="utf-8") as ledger:
        ledger.write(f"{af.current().run_id}: {what}\n")
    return what


async def hang_in_an_outage():
    if OUTAGE.exists():
        await anyio.sleep_forever()


def look_in_the_ledger(what: str):
    made = f"{af.current().run_id}: {what}" in LEDGER.read_text().splitlines()
    return af.Happened(what) if made else af.NotHappened()


@af.tool(effect="write", simulate=lambda what: what)
async def post(what: str) -> str:
    return write(what)


@af.tool(effect="write")
async def post_slowly(what: str) -> str:
    await anyio.sleep(0.05)
    return write(what)


@af.tool(effect="write", reconcile=look_in_the_ledger, reserve=af.Cost(usd="0.01"), timeout=600)
async def post_and_hang(what: str) -> str:
    write(what)
    await hang_in_an_outage()
    return what


@af.tool(effect="write", reconcile=look_in_the_ledger)
async def hang_and_post(what: str) -> str:
    await hang_in_an_outage()
    return write(what)


@af.tool(effect="write", reconcile=look_in_the_ledger, timeout=1)
async def time_out_or_post(what: str) -> str:
    await hang_in_an_outage()
    return write(what)


@af.tool(effect="write")
async def post_and_lose(what: str) -> str:
    write(what)
    raise ConnectionError("no answer")


def look_unless_in_an_outage(what: str):
    return None if OUTAGE.exists() else look_in_the_ledger(what)


@af.tool(effect="write", reconcile=look_unless_in_an_outage)
async def post_unreliably(what: str) -> str:
    if not OUTAGE.exists():
        return write(what)
    raise ConnectionError("no answer")


@af.tool(effect="write", approval=True, approval_timeout=timedelta(days=2))
async def refund(cents: int) -> Payment:
    write(f"refund {cents}")
    return Payment(cents)


@af.tool(effect="write")
async def release(result: str) -> None:
    if OUTAGE.exists() and result == "room":
        raise af.ToolError("the desk is closed")
    write(f"release {result}")


@af.tool(effect="write", undo=release)
async def book(what: str) -> str:
    return write(what)


@af.tool(effect="write", undo=post_and_hang)
async def hire(what: str) -> str:
    return write(f"hire {what}")


@af.tool(effect="write", once_per=lambda order: order, undo=release)
async def ship(order: str) -> str:
    write(order)
    if order.startswith("lost"):
        raise ConnectionError("no answer")
    return order


@af.tool(effect="write", once_per=lambda order: order, approval=True)
async def scrap(order: str, cents: int = 1) -> str:
    return write(order)


@af.tool(effect="write", once_per=lambda order: order)
async def bundle(order: str) -> str:
    return await book(order)


@af.tool(effect="read")
async def look(item: str, seconds: float = 0) -> int:
    await anyio.sleep(seconds)
    if item == "gone":
        raise ExceptionGroup("shelves", [OutOfStock(item), KeyError(item)]) from OSError(2, "no")
    return len(item)


@af.tool(effect="model", reserve=af.Cost(usd="0.05", tokens=50), cost=lambda reply: PRICE)
async def complete(prompt: str) -> str:
    await anyio.sleep(0.02)
    return "gone" if "careful" in prompt else "pots"


@af.tool(effect="model", cost=lambda reply: PRICE)
async def guess() -> str:
    return "pans"


@af.tool(effect="model", reserve=lambda: 1 / 0)
async def misprice() -> None: ...


@af.tool(effect="model", reserve=af.Cost(usd="0.01"))
async def stream(key: str):
    for word in ("all ", "in ", "good ", "order"):
        yield word * 100
        await anyio.sleep(0.06)


@af.tool(effect="write", remote=True)
async def post_afar(what: str) -> str:
    return write(what)


async def stamp(office: str, what: str) -> str:
    return write(f"{what} in {office}")


stamp_in_oslo = af.tool(effect="write", name="stamp")(partial(stamp, "Oslo"))


@dataclass
class Desk:
    name: str

    @af.tool(effect="write")
    async def sign(self, what: str) -> str:
        return write(f"{what} at {self.name}")


def case(*tools, visibility="operator", **options):
    """Makes a flow whose one step runs the function between two writes."""

    def declare(function):
        flow = FLOWS[function.__name__] = af.Flow(function.__name__, **options)

        @flow.step(tools=[post, *tools], visibility=visibility)
        async def outcome(ctx: af.Context):
            await post("before")
            result = await function(ctx)
            await post("after")
            return result

        return flow

    return declare


async def together(*calls, race=False):
    """The results in the order that they came. In a race, the first cancels the others."""
    results = []

    async def make(call, *arguments):
        results.append(await call(*arguments))
        if race:
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for call in calls:
            tasks.start_soon(make, *call)
    return results


# Waits.


@case()
async def signalled(ctx):
    try:
        return (await ctx.receive("paid", Payment, timeout=timedelta(days=3))).cents
    except TimeoutError:
        return "unpaid"


@case()
async def asks_then_receives(ctx):
    size = await ctx.ask("Which?", choices=Size, timeout=timedelta(days=1))
    return [size.name, (await ctx.receive("paid", Payment)).cents]


@case()
async def typed(ctx):
    return (await ctx.ask("How much?", type=Payment)).cents


@case()
async def timer(ctx):
    await ctx.sleep_until(ctx.now() + timedelta(days=7))


@case()
async def impatient(ctx):
    await ctx.sleep_until(ctx.now() + timedelta(seconds=10))
    with suppress(TimeoutError):
        await ctx.ask("Anyone?", timeout=10)
    return await ctx.ask("Still there?", choices=["yes", "no"])


@case(refund)
async def approval(ctx):
    try:
        return (await refund(900)).cents
    except af.Denied as denial:
        return denial.by


@approval.guard(tools=[refund])
def positive(call: af.Call, calls: af.Calls) -> bool:
    return call.arguments["cents"] > 0


@case(refund)
async def race(ctx):
    return await together((refund, 900), (ctx.receive, "called off"), race=True)


@case(refund)
async def parent(ctx):
    return (await ctx.run(approval)).outputs["outcome"]


@case(budget=af.Budget(calls=1, on_exhaustion="wait"))
async def frugal(ctx): ...


@case(look)
async def escalated(ctx):
    return await look("pots")


@escalated.check
def plausible(outcome: af.Calls) -> af.Finding:
    return af.Finding(False, "so few?", escalate=True, calls=[outcome[1]])


# Writes.


@case(post_slowly)
async def repeated(ctx):
    return await together((post_slowly, "twin"), (post_slowly, "twin"))


@case(post_and_lose)
async def unknown(ctx):
    return await post_and_lose("lost")


@case(post_unreliably)
async def overtaken(ctx):
    return await post_unreliably("in the end")


@case(post_and_hang)
async def cut_after_writing(ctx):
    return await post_and_hang("cut")


@case(hang_and_post)
async def cut_before_writing(ctx):
    return await hang_and_post("cut")


@case(post_and_hang)
async def given_up(ctx):
    with anyio.move_on_after(1):
        return await post_and_hang("late")


@case(time_out_or_post)
async def settling(ctx):
    return await time_out_or_post("late")


@case()
async def sleeper(ctx):
    await ctx.sleep(20)


@case(look)
async def dawdler(ctx):
    await look("pots", 0.2)


def keyed(name, tool, order):
    async def function(ctx):
        try:
            return await tool(order)
        except af.Denied as denial:
            return denial.by

    function.__name__ = name
    return case(ship, scrap, bundle, book)(function)


keyed("ships", ship, "order")
keyed("ships_lost", ship, "lost order")
keyed("ships_late", ship, "late order")
keyed("ships_dropped", ship, "dropped order")
keyed("ships_shared", ship, "shared order")
keyed("ships_undone", ship, "undone order")
keyed("ships_found", ship, "lost and found order")
keyed("scraps", scrap, "scrapped order").guard(positive, tools=[scrap])
keyed("scraps_more", scrap, "other order")
keyed("bundles", bundle, "bundled order")


@case(ship, visibility="flow")
async def discreet(ctx):
    await ctx.session.append(await ship("discreet order"))


@case(ship, bundle, book)
async def unships(ctx):
    await ship("undone order")
    await bundle("bundled order")
    await ship("shared order")
    await ctx.ask("Shipped?")
    raise ValueError("the card was declined")


@case(book)
async def trip(ctx):
    await book("flight")
    await ctx.undo()
    await book("train")
    await ctx.keep()
    await book("seat")
    await book("room")
    raise ValueError("the card was declined")


@case(book)
async def booking(ctx):
    return await book("table")


@booking.guard(tools=[release])
def releasable(call: af.Call, calls: af.Calls) -> bool:
    return True


@case(book, release)
async def evening(ctx):
    await ctx.run(booking)
    return await ctx.ask("Coming?")


@case(hire)
async def hired(ctx):
    await hire("van")
    raise ValueError("no driver")


# Quotas.


@case(complete)
async def prompts(ctx):
    return await together((complete, "one"), (complete, "two"))


@case(guess)
async def guesses(ctx):
    return await guess()


@case(complete, look)
async def spends(ctx):
    return await look(await complete("Which?"))


# Sessions.


@case()
async def turn(ctx):
    history = await ctx.session.items()
    await ctx.session.append(ctx.run_id, {"cents": len(history)})
    return len(history)


@case()
async def compaction(ctx):
    await ctx.session.append(f"{len(await ctx.session.items(last=9))} items", replace=True)


@case(refund, ship, book, look, post_slowly)
async def long_turn(ctx):
    """It has one of everything that a fork inherits."""
    await ctx.session.append(*await ctx.session.items())
    await together((look, "pots", 0.03), (look, "pans"))
    await together((post_slowly, "twin"), (post_slowly, "twin"))
    await ship("order")
    await book("chair")
    paid = await ctx.receive("paid", Payment)
    return [(await refund(paid.cents)).cents, await ctx.ask("Anything else?")]


# What else a step's record can hold.


@case(look, misprice, stream, post_afar, stamp_in_oslo, Desk.sign)
async def assorted(ctx):
    met = await together((look, "kettles", 0.05), (look, "pan"), (Desk("north").sign, "form"))
    with anyio.move_on_after(0.2):
        await look("never", 600)
    try:
        await ctx.map(look, ["pots", "gone"])
    except* OutOfStock as group:
        met.append(group.exceptions[0].item)
    except* KeyError:
        pass
    with suppress(Exception):
        await misprice()
    with suppress(af.Denied):
        await post("")
    async with aclosing(stream(af.Secret("SHOP_KEY"))) as words:
        async for word in words:
            if word.startswith("good"):
                break
    await post_afar("parcel")
    await stamp_in_oslo("letter")
    await Desk("south").sign("form")
    made = await ctx.artifact("".join(map(str, range(9000))), name="long")
    await ctx.evidence("counted", passed=True, artifacts=[made])
    return [sorted(met, key=str), ctx.random.random() < 1, await ctx.ask("Done?")]


@assorted.guard(tools=[post])
def not_blank(call: af.Call, calls: af.Calls) -> bool:
    return bool(call.arguments["what"])


ODDITIES = (
    Counter("aab"),
    defaultdict(list, a=[1]),
    deque([1]),
    Fraction(1, 3),
    1j,
    re.compile("a+"),
    IPv4Address("192.0.2.1"),
)
Oddities = tuple[
    Counter[str], defaultdict[str, list], deque[int], Fraction, complex, re.Pattern, IPv4Address
]
oddities = FLOWS["oddities"] = af.Flow("oddities")


@oddities.step
async def values() -> Oddities:
    return ODDITIES


FLOWS["cites"] = af.Flow("cites")


@FLOWS["cites"].step
async def length(text: str) -> int:
    return len(text)


# Two versions of one flow, for an upgrade, an experiment and a divergence.


def support(version, prompt, calls):
    flow = af.Flow("support", version=version, budget=af.Budget(calls=calls))

    @flow.step(tools=[post])
    async def greeting() -> str:
        return await post("hello")

    @flow.step(tools=[complete, look, refund, post], needs=["greeting"])
    async def outcome(cents: int) -> int:
        item = await complete(prompt)
        if version == "1":
            await look("news")
        await post(item)
        paid = await refund(cents * await look(item))
        return paid.cents

    if version != "1":
        flow.check(lambda outcome: outcome > 0, name="paid")

        @flow.step(tools=[post], needs=["outcome"])
        async def farewell() -> str:
            return await post("goodbye")

    return flow


old_support = support("1", "Be polite.", 10)
careful_support = support("3", "Be careful.", 10)
FLOWS["support"] = support("2", "Be brief.", 20)


@case()
async def moody(ctx):
    await post("closed" if OUTAGE.exists() else "open")
    return await ctx.ask("Well?")
