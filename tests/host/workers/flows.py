"""Flows with remote parts. Workers load them from this file."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import anyio

import affidavit as af
from tests.waiting import eventually


def did(world, what):
    """Gives how often it has now been done."""
    with Path(world, what).open("a") as file:
        file.write(f"{os.getpid()}\n")
    return len(pids(world, what))


def pids(world, what):
    path = Path(world, what)
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Order:
    id: str
    price: Decimal


class OutOfStock(Exception):
    pass


class Catalogue:
    @af.tool(effect="read", remote=True)
    def title(self, order: Order, fallback=object) -> str:
        return f"{type(self).__name__} {order.id} {fallback is object}"


catalogue = Catalogue()


@af.tool(effect="read")
async def get_order(order_id: str) -> Order:
    return Order(order_id, Decimal("4.90"))


@af.tool(effect="model", reserve=af.Cost(usd="0.10"), remote=True)
async def words(text: str):
    for word in text.split():
        yield word


@af.tool(effect="write", raises=OutOfStock, remote=True)
def reserve(world: str, what: str, ctx: af.Context) -> int:
    if what == "nothing":
        raise OutOfStock("none left", 3)
    return did(world, what) + len(ctx.idempotency_key)


@af.tool(effect="write", approval=True)
async def refund(world: str) -> int:
    return did(world, "refund")


async def priced(order_id: str, ctx: af.Context) -> Decimal:
    ctx.random.random()
    return (await get_order(order_id)).price


child = af.Flow("child")


@child.step(tools=[get_order], remote=True)
async def inner(order_id: str) -> Order:
    return await get_order(order_id)


everything = af.Flow("everything", budget=af.Budget(usd="1"))


@everything.step(tools=[get_order], remote=True)
async def order(order_id: str) -> Order:
    return await get_order(order_id)


@everything.step(tools=[catalogue.title, reserve], remote=True)
def plain(order: Order, world: str) -> list:
    try:
        reserve(world, "nothing")
    except OutOfStock as error:
        return [error.args, catalogue.title(order), reserve(world, "seat"), af.current().step]


@everything.step(tools=[get_order, words], remote=True)
async def busy(order: Order, ctx: af.Context) -> dict:
    async def closure(number):
        return object(), (await get_order(f"{order.id}-{number}")).id

    note = await ctx.artifact(order, name="note")
    await ctx.evidence("review", passed=True, artifacts=iter([note]))
    await ctx.sleep(0)
    run = await ctx.run(child, {"order_id": "B"})
    return {
        "spread": await ctx.map(priced, ["x", "y", "x"]),
        "kept": [name for _, name in await ctx.map(closure, range(3), limit=2)],
        "words": [word async for word in words("to be")],
        "loaded": (await ctx.load(note, Order)).payload == note.payload == order,
        "compiled": order.id in (await ctx.compile(max_tokens=500, counter=len)).text,
        "child": [str(run.status), run.outputs["inner"].id],
    }


@everything.check
def is_cheap(order: Order) -> bool:
    return order.price < 5


@everything.check(blocking=False)
def made_few_calls(busy: af.Calls) -> af.Finding:
    return af.Finding(len(busy) < 3, f"{len(busy)} calls")


draws = af.Flow("draws")


@draws.step(tools=[refund], remote=True)
async def drawn(world: str, ctx: af.Context) -> list:
    seen = [ctx.now(), ctx.uuid(), ctx.uuid("key"), ctx.random.random()]
    Path(world, f"seen{did(world, 'pass')}").write_text(repr(seen))
    with suppress(Exception):
        return [*seen, await ctx.ask("Which?", choices=iter("ab")), await refund(world)]
    return ["denied"]


entering = af.Flow("entering")


@entering.step(remote=True)
async def orders(ctx: af.Context) -> list[Order]:
    return await ctx.ask("Which orders?", type=list[Order])


listening = af.Flow("listening")


@listening.step(tools=[refund], remote=True)
async def first(world: str, ctx: af.Context) -> Order:
    await ctx.sleep_until(ctx.now())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(refund, world)
        order = await ctx.receive("order", Order, timeout=3600)
        tasks.cancel_scope.cancel()
    return order


governed = af.Flow("governed", budget=af.Budget(usd="0.25"))


@governed.step(tools=[words, reserve], remote=True)
async def act(world: str, deed: str, ctx: af.Context) -> object:
    match deed:
        case "spend":
            for number in range(5):
                with suppress(Exception):
                    await ctx.call(words, f"round {number}")
        case "undeclared":
            await get_order("A")
        case "guarded":
            await ctx.call(reserve, world, "forbidden")
        case "on_loop":
            reserve(world, "seat")
        case "unstorable":
            return object()
        case "map":
            await ctx.map(inverse, [1, 0, 2])
    raise LookupError("no such deed")


def inverse(number):
    return 1 / number


@governed.guard(tools=[reserve])
def allowed(call, calls):
    return call.arguments["what"] != "forbidden"


@af.tool(effect="write", remote=True)
async def login(key: str) -> None:
    raise af.ToolError(f"{key} was refused, and has {len(key)} characters")


secretive = af.Flow("secretive")


@secretive.step(tools=[login], remote=True)
async def entered() -> None:
    await login(af.Secret("KEY"))


async def until_stopped(world):
    did(world, "began")
    try:
        await anyio.sleep(600)
    finally:
        did(world, "stopped")


slow = af.Flow("slow")
slow.step(until_stopped, remote=True)

hurried = af.Flow("hurried")
hurried.step(until_stopped, remote=True, timeout=6)


@af.tool(effect="write", remote=True)
async def wire(world: str, fate: str) -> str:
    if did(world, "wire") == 1:
        match fate:
            case "raise":
                raise ConnectionError("the line went dead")
            case "die":
                die()
            case "linger":
                await anyio.sleep(600)
    return "wired"


paying = af.Flow("paying")


@paying.step(tools=[wire])
async def paid(world: str, fate: str) -> str:
    return await wire(world, fate)


@af.tool(effect="write")
async def slow_write(world: str) -> int:
    count = did(world, "write")
    await anyio.sleep(0.02)
    return count


impatient = af.Flow("impatient")


@impatient.step(tools=[slow_write], remote=True)
async def written(world: str, patience: float) -> int:
    with anyio.move_on_after(patience):
        return await slow_write(world)
    return await slow_write(world)


@af.tool(effect="read", remote=True)
def fragile_read(world: str) -> str:
    if did(world, "read") == 1:
        die()
    return "read"


def fragile_item(item):
    world, name = item
    if did(world, name) == 1 and name == "pure":
        die()
    return name


def writing_item(item):
    world, name = item
    reserve(world, name)
    if did(world, f"after {name}") == 1 and name == "second":
        die()
    return name


fragile = af.Flow("fragile")


@fragile.step(tools=[reserve, fragile_read], remote=True)
async def survived(world: str, part: str, ctx: af.Context) -> object:
    passes = did(world, "pass")
    await ctx.call(reserve, world, "seat")
    match part:
        case "step" if passes == 1:
            die()
        case "always":
            die()
        case "read":
            return await ctx.call(fragile_read, world)
        case "item":
            return await ctx.map(fragile_item, [(world, "pure"), (world, "other")])
        case "writing item":
            return await ctx.map(writing_item, [(world, "first"), (world, "second")])
    return "done"


def spin(world):
    did(world, "began")
    while True:
        sum(range(10**6))


spinning = af.Flow("spinning")
spinning.step(spin, remote=True)


def meet(item):
    """Returns only once the other item is running too."""
    world, _ = item
    did(world, "met")
    eventually(lambda: len(pids(world, "met")) >= 2)
    return node()


def node():
    import ray

    return ray.get_runtime_context().get_node_id()


placed = af.Flow("placed", budget=af.Budget(seconds=60))
placed.step(node, id="left", remote=af.Remote(cpus=0, resources={"left": 1}))
placed.step(node, id="right", remote=af.Remote(cpus=0, resources={"right": 1}))


@placed.step(remote=True)
async def spread(world: str, ctx: af.Context) -> list:
    return await ctx.map(meet, [(world, 1), (world, 2)])


async def is_paid(world: str) -> af.Happened | af.NotHappened:
    did(world, "asked")
    return af.Happened("found") if pids(world, "charge") else af.NotHappened()


@af.tool(effect="write", reconcile=is_paid, remote=True)
def charge(world: str) -> str:
    """The first send takes effect late: once the test lets it."""
    if did(world, "began") == 1:
        eventually(lambda: pids(world, "go"))
    did(world, "charge")
    return "charged"


charging = af.Flow("charging")


@charging.step(tools=[charge])
def charged(world: str) -> str:
    return charge(world)


@af.tool(effect="write", approval=True, remote=True)
def bill(price: Decimal) -> Decimal:
    return price * 2


billing = af.Flow("billing")


@billing.step(tools=[bill], remote=True)
def billed() -> list:
    paid = bill(Decimal(9))
    try:
        bill(Decimal(1))
    except af.Denied as denial:
        return [paid, denial.reason]
    return [paid]


@af.tool(effect="model", remote=True)
def draft(world: str, prompt: str) -> str:
    did(world, "draft")
    return prompt


quoting, requoting = af.Flow("quoting"), af.Flow("quoting")


@quoting.step(id="quote", tools=[draft, bill], remote=True)
def quote(world: str) -> list:
    return [draft(world, "old"), bill(Decimal(1))]


@requoting.step(id="quote", tools=[draft, bill], remote=True)
def requote(world: str) -> list:
    return [draft(world, "new"), bill(Decimal(1)), draft(world, "more")]


chat = af.Flow("chat")


@chat.step(remote=True)
async def turn(ctx: af.Context) -> list[Order]:
    await ctx.session.append(Order(ctx.session.id, Decimal(1)))
    return await ctx.session.items(Order)


@af.tool(effect="write", remote=True)
def give_back(world: str, what: str) -> None:
    did(world, f"gave back {what}")


@af.tool(effect="write", remote=True, undo=give_back)
def borrow(world: str, what: str) -> None:
    pass


@af.tool(effect="write", remote=True, once_per=lambda world: world)
def greet(world: str, text: str) -> int:
    return did(world, "greeted")


greeting = af.Flow("greeting")


@greeting.step(tools=[greet], remote=True)
async def greeted(ctx: af.Context, world: str, text: str) -> int | str:
    try:
        return await ctx.call(greet, world, text)
    except af.Denied as denied:
        return denied.by


borrowing = af.Flow("borrowing")


@borrowing.step(tools=[borrow], remote=True)
async def borrowed(ctx: af.Context, world: str) -> None:
    for what, then in (("pen", ctx.keep), ("ink", ctx.undo)):
        await ctx.call(borrow, world, what)
        await then()
    await ctx.call(borrow, world, "paper")
    raise ValueError


@af.tool(effect="model", reserve=af.Cost(usd="0.10"), remote=True)
async def metered(world: str) -> int:
    return did(world, "billed")


spender = af.Flow("spender")


@spender.step(tools=[metered], remote=True)
async def spend_twice(world: str) -> int:
    await metered(world)
    return await metered(world)


wordy = af.Flow("wordy")


@wordy.step(tools=[words])
async def too_many(ctx: af.Context) -> str:
    try:
        await ctx.call(words, ("a" * 38 + " ") * 1000)
    except af.Refusal as refusal:
        return refusal.code
