"""Runs that spend under quotas, which an operator changes as they go."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from attrs import evolve, frozen

import affidavit as af
from tests.simulation.services.cases import MOMENTS, kind_of_writes, together
from tests.simulation.services.flows import Declared, Shape
from tests.simulation.services.meters import Meters, Spend, amounts
from tests.simulation.services.tries import TOOL_ERRORS, Tried

_ROLLOVERS = (
    datetime(2023, 11, 14, 22, 14, tzinfo=UTC),
    datetime(2023, 11, 14, 23, tzinfo=UTC),
    datetime(2023, 11, 15, tzinfo=UTC),
    *[datetime(2024, 3, 1, tzinfo=UTC)] * 3,
)
"""The ends of a minute, an hour, a day and a month."""
_PLENTY = 500


def _cost(cents):
    return af.Cost(usd=Decimal(cents) / 100, tokens=10 * cents)


def _reserve(value):
    return _cost(value)


_PAID = ("reserve", _reserve), ("cost", _cost)
_TOOLS = {
    "model": Declared("model", "model", _PAID),
    "charge": Declared("charge", "write", _PAID),
    "unreserved": Declared("unreserved", "model", _PAID[1:]),
    "read": Declared("read", "read"),
}


@frozen
class Client:
    at: float
    labels: dict
    rounds: tuple
    """The spends of each are made at once."""


@frozen
class Change:
    at: float
    name: str
    quota: af.Quota | None
    """`None` removes it."""


@frozen
class Script:
    shape: Shape
    rollover: datetime
    seconds_before: float
    """From the service's start to the rollover."""
    changes: tuple
    clients: dict


def script_of(random):
    def spend(name, *, is_inner=False):
        tool = random.choice(("model",) * 12 + ("charge",) * 6 + ("read",) * 5 + ("unreserved",))
        has_inner = tool in ("model", "read") and not is_inner and random.random() < 0.2
        inner = spend(f"{name} inner", is_inner=True) if has_inner else None
        tool = "model" if is_inner and tool == "charge" else tool
        reserve = 0 if tool == "read" else random.randint(2, 5)
        trouble = random.choice((None,) * 9 + ("refuses", "before", "after"))
        cents = random.choice((reserve, reserve, min(reserve, 1)))
        return Spend(name, tool, reserve, cents, trouble, inner)

    def client(run_id):
        labels = {"customer": random.choice(("a", "a", "b", None))}
        labels["plan"] = random.choice(("free", "free", "paid", None))
        sizes = [random.choice((1, 1, 1, 2)) for _ in range(random.randint(1, 3))]
        rounds = tuple(
            tuple(spend(f"{run_id}.{number}.{branch}") for branch in range(size))
            for number, size in enumerate(sizes)
        )
        return Client(random.choice(MOMENTS[:6]), {k: v for k, v in labels.items() if v}, rounds)

    last = random.choice((9, 9, 9, 70))
    names = ("first", "second", "third")[: random.choice((1, 2, 2, 3))]
    changes = [change for name in names for change in _changes(random, name, last)]
    return Script(
        Shape(kind_of_writes(random), tuple(_TOOLS.values())),
        random.choice(_ROLLOVERS),
        random.choice((0.1, 0.5, 1, 2, 4)),
        tuple(sorted(changes, key=lambda change: change.at)),
        {f"run{n}": client(f"run{n}") for n in range(random.randint(2, 4))},
    )


def _changes(random, name, last):
    """A quota's life. By `last` it has room for all, so every run can end."""
    dimensions = random.choice((["calls"], ["usd"], ["usd"], ["tokens"], ["calls", "usd"]))
    quota = af.Quota(
        name,
        calls=0,
        period=random.choice((None, None, "minute", "minute", "hour", "day", "month")),
        per=random.choice((None, "customer")),
        where=random.choice(({}, {}, {}, {"plan": "free"}, {"plan": "free", "customer": "a"})),
        on_exhaustion=random.choice(("wait", "wait", "fail")),
    )

    def sized(cents):
        limits = amounts(cents) | {"calls": (cents + 2) // 3}
        return evolve(quota, **{"calls": None} | {each: limits[each] for each in dimensions})

    cents = random.choice((0, 4, 5, 6, 8, 10, 12))
    yield Change(random.choice((0, 0, 0, 0.2, 1)), name, sized(cents))
    for at in sorted(random.sample((1.1, 1.5, 2.5, 4), random.choice((0, 1, 1, 2)))):
        if cents is None:
            cents = 6
        else:
            cents = random.choice((cents + 4, cents + 8, None, 0 if cents else 5))
        yield Change(at, name, None if cents is None else sized(cents))
    if cents is not None and quota.on_exhaustion == "wait":
        yield Change(last, name, random.choice((None, sized(_PLENTY))))


class Quotas(Tried):
    write_tools = ("charge",)

    def __init__(self, script, world, blocks):
        super().__init__(script, world, blocks)
        self.run_ids = tuple(script.clients)
        self.epoch_us = round((script.rollover.timestamp() - script.seconds_before) * 10**6)
        rounds = (spends for client in script.clients.values() for spends in client.rounds)
        outer = [spend for spends in rounds for spend in spends]
        self.spends = {each.name: each for s in outer for each in (s, s.inner) if each}
        self._reports = None

    async def step(self, code):
        for spends in self.script.clients[code.ctx.run_id].rounds:
            await code.style.together([partial(self._spend, code, each) for each in spends])
        return []

    async def _spend(self, code, spend):
        with suppress(*TOOL_ERRORS):
            await code.use(_TOOLS[spend.tool], spend.name, spend.reserve)

    async def inside(self, code, each):
        if inner := self.spends[each.name].inner:
            await self._spend(code, inner)

    def trouble_of(self, each):
        return None if each.number else self.spends[each.name].trouble

    def take_effect(self, each):
        return self.spends[each.name].cents

    async def attend(self, runtime):
        async def operate(changes):
            for number, change in changes:
                if change.quota:
                    act = partial(runtime.set_quota, change.quota, by=str(number))
                else:
                    act = partial(runtime.remove_quota, change.name, by=str(number))
                await self.at(change.at, self.world.once, f"change {number}", act, "quota.unknown")

        changes = list(enumerate(self.script.changes))
        await operate([each for each in changes if not each[1].at])
        starts = (
            partial(self.at, client.at, self.start, runtime, run_id, labels=client.labels)
            for run_id, client in self.script.clients.items()
        )
        await together([partial(operate, changes), *starts])

    async def review(self, runtime):
        await super().review(runtime)
        self._reports = self.world.now_us(), await runtime.quotas(), self.world.now_us()

    def may_end_as(self, run):
        return run.status == "accepted" or run.failure.code == "quota.exhausted"

    def judge(self, outputs):
        meters = Meters(self)
        meters.judge()
        meters.judge_reports(*self._reports)
