"""What a seed stands for: a flow as plain data, the runtime's limits, and the faults to come."""

from decimal import Decimal
from random import Random

from attrs import frozen

import affidavit as af

WRITES = ("plain", "idempotent", "reconciled", "streamed_write")
_OTHERS = ("read", "model", "streamed_read", "streamed_model")
MOST_FAULTS = 3


@frozen
class Call:
    name: str
    kind: str
    trouble: str | None = None
    """It always `refuses`, or once `stumbles` harmlessly, or `breaks` or `stalls`."""
    gate: str | None = None
    """`approve` and `deny` are what the person will do. With `guard`, a guard refuses it."""
    cents: int = 0
    seconds: float = 0.0
    retries: bool = False
    caught: bool = False
    patience: float | None = None
    """The step's own timeout around it."""
    large: bool = False
    times: int = 1
    """How often it is made in a row, with the same arguments."""
    inner: tuple = ()
    quiet: bool = False
    """Nothing that follows depends on it, so only the runtime can notice that it is missing."""
    steady: bool = False
    """It takes as long however often it is sent."""
    holder: str | None = None
    """The object whose method it is, or `partial`."""
    alias: str | None = None
    """The name in its arguments, if not its own."""
    instead_of: str | None = None
    """The write that it replaces, so that only one of the two may happen."""


@frozen
class Together:
    branches: tuple


@frozen
class Map:
    name: str
    items: int
    limit: int
    body: tuple


@frozen
class Child:
    name: str
    flow: "Flow"
    caught: bool


@frozen
class Ask:
    name: str
    denied: bool
    quiet: bool = False


@frozen
class Sleep:
    seconds: float


@frozen
class Draw:
    source: str


@frozen
class Step:
    id: str
    needs: tuple
    body: tuple
    budget: af.Budget | None
    attempts: int
    timeout: float | None
    check: str | None
    """`passes`, `warns`, `fails` or `crashes`."""


@frozen
class Flow:
    name: str
    steps: tuple
    budget: af.Budget | None
    spare: tuple = ()
    """Calls whose tools each step declares, though it doesn't make them."""


@frozen
class Fault:
    kind: str
    place: str
    count: int
    """It strikes when its process reaches `place` for this time."""
    power_cut: bool
    """The machine goes down before the next process starts."""


@frozen
class Scenario:
    seed: int
    temper: str
    """`gentle` flows get over every failure, and `serial` ones do one thing at a time, so each
    has one right outcome. In `wild` ones, races and faults decide it."""
    flow: Flow
    faults: tuple
    max_steps: int
    journal_bytes: int
    longest_stall_seconds: float
    cancel_after: float | None
    meddles: bool
    """The host also answers and resumes while the run is running."""


def scenario_of(seed):
    random = Random(f"scenario {seed}")
    temper = random.choice(("gentle", "gentle", "serial", "wild", "wild", "wild"))
    wild, author = temper == "wild", _Author(random, temper)
    flow = author.flow(depth=0)
    return Scenario(
        seed=seed,
        temper=temper,
        flow=flow,
        faults=tuple(
            fault_among(random, 1 + author.calls / (1 + number))
            for number in range(random.choice((0, 1, 1, 1, 2, 2, MOST_FAULTS)))
        ),
        max_steps=random.choice((1, 2, 100)),
        journal_bytes=random.choice((12 << 10, 24 << 10, 64 << 10)),
        longest_stall_seconds=random.choice((0, 0.005, 0.2 if wild else 0.02)),
        cancel_after=random.random() ** 2 if wild and random.random() < 0.25 else None,
        meddles=random.random() < 0.2,
    )


def fault_among(random, calls):
    kind, place = random.choice(
        [(kind, place) for kind in ("kill", "power cut") for place in ("disk", "scheduler", "tool")]
        + [("close", "scheduler"), ("full disk", "disk"), ("failed sync", "sync")]
    )
    reach = {"disk": 16 + 4 * calls, "sync": 6 + calls, "scheduler": 30 + 20 * calls, "tool": calls}
    count = random.randint(1, round(reach[place]))
    return Fault(kind, place, count, kind == "power cut" or random.random() < 0.15)


class _Author:
    def __init__(self, random, temper):
        self.calls = 0
        self._random = random
        self._wild = temper == "wild"
        self._serial = temper == "serial"
        self._fatal = temper != "gentle"
        self._names = 0
        self._room = random.choice((2, 4, 6, 9))
        self._may_stumble = False
        # Each seed leans its own way, since some faults show only where their causes are dense.
        self._thrifty = self._chance(0.25)
        self._trouble_share = random.choice((0.1, 0.35, 0.6))

    def flow(self, depth):
        steps = []
        for number in range(self._random.randint(1, 2 if depth else 3)):
            earlier = [step.id for step in steps]
            needs = earlier[-1:] if self._serial else [s for s in earlier if self._chance(0.5)]
            steps.append(self._step(f"s{number}", tuple(needs), depth))
        return Flow(self._name(), tuple(steps), self._budget(0.9 if self._thrifty else 0.2))

    def _step(self, name, needs, depth):
        attempts = self._random.choice((1, 1, 2, 3))
        outer, self._may_stumble = self._may_stumble, attempts > 1
        body = self._body(depth, "path")
        self._may_stumble = outer
        timeout = self._random.choice((0.05, 0.5)) if self._wild and self._chance(0.08) else None
        checks = (None,) * 10 + ("passes",) * 4 + ("warns",) + ("fails", "crashes") * self._fatal
        check = self._random.choice(checks)
        return Step(name, needs, body, self._budget(0.12), attempts, timeout, check)

    def _body(self, depth, place):
        """`place` is `path`, a `branch` that shares its path, or inside a `write` or a `read`."""
        length = self._random.randint(1, 2 if depth else 3) if self._room > 0 else 1
        return tuple(self._action(depth, place) for _ in range(length))

    def _action(self, depth, place):
        random = self._random
        self._room -= 1
        kinds = ["call"] * 9 + ["ask", "sleep"]
        # Branches start in any order, so draws on their shared path would be the flow's own race.
        kinds += ["draw"] * 2 * (place != "branch")
        if depth < 2 and self._room > 0 and place != "read":
            kinds += ["map", "map", "child", "child"] + ["together"] * 2 * (not self._serial)
        match random.choice(kinds):
            case "ask":
                return Ask(self._name(), self._chance(0.2))
            case "sleep":
                self._names += 1
                return Sleep(random.choice((0, 0.1, 2)) + self._names / 1000)
            case "draw":
                return Draw(random.choice(("now", "uuid", "random")))
            case "map":
                items, before = random.randint(2, 3), self.calls
                body = self._body(depth + 1, "path")
                self._room -= (self.calls - before) * (items - 1)
                self.calls += (self.calls - before) * (items - 1)
                return Map(self._name(), items, 1 if self._serial else random.randint(1, 3), body)
            case "child":
                return Child(self._name(), self.flow(depth + 1), self._wild and self._chance(0.4))
            case "together":
                return Together(tuple(self._body(depth + 1, "branch") for _ in range(2)))
        return self._call(depth, place)

    def _call(self, depth, place):
        random = self._random
        self.calls += 1
        writes = place != "read" and self._chance(0.6)
        kind = random.choice(WRITES[:3] * 3 + WRITES[3:] if writes else _OTHERS[:2] * 2 + _OTHERS)
        nests = depth < 2 and self._room > 0 and "streamed" not in kind and self._chance(0.12)
        trouble, retries = self._trouble(kind, nests)
        gate = random.choice((None,) * 16 + ("approve", "approve", "deny", "guard"))
        paid = "model" in kind or self._chance(0.9 if self._thrifty else 0.2)
        doomed = trouble == "refuses" or gate in ("deny", "guard")
        return Call(
            name=self._name(),
            kind=kind,
            trouble=trouble,
            gate=gate,
            cents=random.randint(1, 4) if paid else 0,
            seconds=random.choice((0, 0, 0.01, 0.06, 0.3, 1.5)),
            retries=retries,
            caught=(not self._fatal or self._chance(0.6)) if doomed else self._rarely(0.2),
            patience=random.choice((0.005, 0.1)) if self._rarely(0.06) else None,
            large=self._chance(0.02),
            times=2 if self._chance(0.08) else 1,
            inner=self._body(depth + 1, "write" if writes else "read") if nests else (),
        )

    def _trouble(self, kind, nests):
        """What goes wrong with a call, and whether its tool has retries."""
        troubles = ["refuses", "stumbles", "stumbles", "breaks before", "breaks after"]
        troubles += [] if nests else ["stalls before", "stalls after"]
        trouble = self._random.choice(troubles) if self._chance(self._trouble_share) else None
        recovered = kind in WRITES and trouble != "stumbles"
        if trouble in (None, "refuses") or recovered or self._wild:
            return trouble, self._chance(0.3)
        if self._may_stumble:
            self._may_stumble = False
            return trouble, False
        # A stream that has given a chunk is not retried by its tool.
        return "stumbles" if "streamed" in kind else trouble, True

    def _budget(self, chance):
        if not self._chance(chance):
            return None
        random = self._random
        limits = {
            "usd": Decimal(random.randint(1, 9)) / 100,
            "tokens": 10 * random.randint(1, 9),
            "calls": random.randint(1, 6),
            "steps": random.randint(1, 3),
            "events": random.randint(4, 20),
            "seconds": random.choice((0.05, 0.4, 2.0)),
        }
        names = random.sample(
            [*limits, *["usd", "tokens"] * 3 * self._thrifty], random.randint(1, 2)
        )
        ending = "fail" if self._rarely(0.6) else "wait"
        return af.Budget(**{name: limits[name] for name in names}, on_exhaustion=ending)

    def _name(self):
        self._names += 1
        return f"n{self._names}"

    def _chance(self, share):
        return self._random.random() < share

    def _rarely(self, share):
        return self._wild and self._chance(share)
