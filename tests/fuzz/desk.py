"""A store with sessions, labels, quotas, keys, undos, edits, an upgrade and an experiment."""

from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from itertools import count
from unittest.mock import patch

from attrs import frozen

import affidavit as af
from affidavit.storage.local.store import FolderStore

CENT = af.Cost(usd="0.01", tokens=5)
WAITS = ("approval", "question", "unknown", "budget", "signal")
_numbers = count()


@frozen
class Refund:
    amount: Decimal
    due: date | None = None


@af.tool(effect="model", reserve=CENT, cost=CENT)
async def think(prompt: str) -> str:
    return prompt.upper()


@af.tool(effect="write")
async def release(order: str) -> None: ...


@af.tool(effect="write", undo=release, once_per=lambda order: order)
async def hold(order: str) -> str:
    return "held"


@af.tool(effect="write", approval=True)
async def pay(to: str, cents: int, due: date, notes: dict) -> list:
    return [to, cents, due, notes]


@af.tool(effect="write")
async def send() -> int:
    raise ConnectionError("lost")


async def work(ctx: af.Context, what: str, order: str = "A-1") -> object:
    if ctx.session.id:
        await ctx.session.append({"role": "user", "content": what}, len(await ctx.session.items()))
    await think(what)
    match what:
        case "approval":
            return await pay("shop", 5, date(2025, 1, 31), {"lines": [Decimal("1.50")]})
        case "question":
            return await ctx.ask("How much?", type=Refund, timeout=10**6)
        case "unknown":
            return await send()
        case "budget":
            return [await think(str(n)) for n in range(4)]
        case "signal":
            return [await ctx.receive("paid")]
        case "all":
            await hold(order)
            return await ctx.receive("paid"), await pay("shop", 5, date(2025, 1, 31), {})
        case "undone":
            await hold(order)
            raise ValueError("out of stock")


def desk(**more_steps):
    flow = af.Flow("desk", budget=af.Budget(usd="0.03", on_exhaustion="wait"))
    for name, step in {"work": work, **more_steps}.items():
        flow.step(step, id=name, tools=[think, hold, pay, send])
    return flow


FLOW = desk(then=lambda work: "done")


def fill(runtime):
    """Runs `all` and `undone` are sealed, and each of `WAITS` is the id of one that waits."""
    quota = af.Quota("daily", usd="1000000", period="day", per="customer", where={"plan": "free"})
    runtime.set_quota(quota, by="ops")
    ours = {"session": "chat", "labels": {"customer": "42", "plan": "free"}}
    runtime.signal_session("chat", "paid", {"cents": 5})
    runtime.run(desk(), {"what": "all"}, run_id="all", **ours)
    assert runtime.upgrade(FLOW, by="ops") == {"all": None}
    runtime.approve("all", by="ops", arguments={"cents": 4})
    assert runtime.resume("all", FLOW).outputs["then"] == "done"
    runtime.run(FLOW, {"what": "undone", "order": "A-2"}, run_id="undone", **ours)
    runtime.experiment(FLOW, budget=af.Budget(usd="1"), samples=1, experiment_id="trial")
    for what in WAITS:
        runtime.run(FLOW, {"what": what}, run_id=what, labels=ours["labels"])


def waiting(runtime, what):
    """The request of a run that waits for `what`. Once that is answered, it is a new run's."""
    for request in runtime.requests(labels={"waits": what}, limit=1):
        return request
    run_id = f"{what}.{next(_numbers)}"
    return runtime.run(FLOW, {"what": what}, run_id=run_id, labels={"waits": what}).waiting_on[0]


@contextmanager
def commits():
    """A list that is no longer empty once a folder's store has been given anything to write."""
    seen = []

    def noting(method):
        return lambda *given, **more: seen.append(given[1:]) or method(*given, **more)

    noted = {name: noting(getattr(FolderStore, name)) for name in ("write", "write_nowait")}
    with patch.multiple(FolderStore, **noted):
        yield seen
