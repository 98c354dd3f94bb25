"""The unruly flow of a seed as plain data: code that doesn't do the same on every pass.

It has no budget, guard or deadline, and nobody cancels it, so its ending is known beforehand.
An episode that `tells` puts how it went into the arguments of the calls that follow it.
"""

from attrs import evolve, frozen

from tests.simulation.scenarios import WRITES, Ask, Call, Child, Draw, Flow, Map, Step

SPARE_WRITE = Call("spare", "plain", quiet=True)
"""Every step declares it, so that an edit can add it."""
LOOKALIKES = ("opaque", "equal")
"""Two objects that differ only in an attribute that can't be read, or in none."""
_UNKNOWN = ("breaks before", "breaks after", "stalls before")


@frozen
class Pause:
    """A plain sleep, of which the runtime knows nothing."""

    name: str
    seconds: float


@frozen
class Gather:
    """Branches that start in another order, and dawdle differently, on each pass."""

    name: str
    branches: tuple
    limit: int | None
    """If set, they are the items of a map."""
    tells: bool


@frozen
class Cached:
    """A read that a pass may make, skip, or make with other arguments."""

    call: Call


@frozen
class Remembered:
    """Reads that no pass makes once the run has waited, and the call that follows them."""

    reads: tuple
    then: Call


@frozen
class Lag:
    """Once the run has waited, the machine is slower, and stands still here."""

    seconds: float


@frozen
class Timed:
    """The step's own timeout. With `retries`, it then goes on from the action that was cut."""

    body: tuple
    seconds: float
    retries: bool
    tells: bool


@frozen
class Race:
    """The first answer wins, and the other calls are left."""

    calls: tuple
    dawdles: bool


@frozen
class Twin:
    """A write is asked for again while it is under way: as a retry, or because two are `wanted`."""

    call: Call
    wanted: bool


@frozen
class Beside:
    """A call fails while other work is going on."""

    failing: Call
    side: tuple
    caught: bool
    cancels: bool
    """The failure must cancel the other work, so `asyncio.gather` won't do."""


@frozen
class Fallback:
    first: Call
    second: Call | Map | Child
    """Made only if the first fails."""


@frozen
class Outer(Call):
    """A write that is cut while a write inside it is under way."""

    timeout: float | None = None
    awaits: bool = False
    """It is `async` even among threads, so it can be cancelled while the write inside can't."""


@frozen
class Inner(Call):
    unanswered: int = 0
    """How often its `reconcile` raises before it tells the truth."""


class EpisodeAuthor:
    def __init__(self, random, *, forks):
        self.calls = 0
        self.binding = []
        """The writes and model calls that each pass of the first step makes before its question."""
        self.writes = []
        self.pauses = []
        """Those that end well before a failure beside them."""
        self.neighbours = []
        """Writes that are followed by one that doesn't depend on them."""
        self.partials = []
        self.has_lookalikes = False
        self.fails_unheld = False
        """The first step may fail after its question, with no new write to be held first."""
        self._random = random
        self._names = 0
        self._trouble_share = random.choice((0, 0.2, 0.5))
        self._attempts = 2 if self._chance(0.25) else 1
        # A retry or a fork makes failed calls anew, and doesn't repeat timeouts.
        self._starts_over = forks or self._attempts > 1
        self._kinds = [self._gather] * 3 + [self._timed] * 4 + [self._race, self._beside] * 2
        self._kinds += [self._row, self._methods, self._methods, self._counter, self._partial]
        self._kinds += [self._fallback] * (5 if self._starts_over else 1)
        # The runtime can't see a timeout around a shield, and a skipped read would set it off.
        self._skips = self._chance(0.6)
        self._kinds += [self._cached] * 2 if self._skips else [self._twin] * 6

    def flow(self, *, stumbles, fails):
        """It has a question named `go`. After that it `stumbles` once, or `fails` for good."""
        body = self._episode()
        if self._chance(0.6):
            body += (Ask(self._name(), False, quiet=True),) * self._chance(0.3) + self._episode()
        binding = list(self.binding)
        body += (Ask("go", False, quiet=True),)
        ending = (self._write(),) if self._chance(0.6) else ()
        if fails:
            ending += self._beside(caught=False)
        elif stumbles or self._attempts > 1:
            ending += (self._call(self._random.choice(("read", "plain")), trouble="stumbles"),)
        self.binding = binding
        self.fails_unheld = bool(ending) and getattr(ending[0], "kind", "read") == "read"
        bodies = (body, ending) if ending and self._chance(0.25) else (body + ending,)
        return self._flow("unruly", bodies, self._attempts)

    def _flow(self, name, bodies, attempts):
        steps = tuple(
            Step(f"s{number}", ("s0",) * number, body, None, attempts, None, None)
            for number, body in enumerate(bodies)
        )
        return Flow(name, steps, None, spare=(SPARE_WRITE,))

    def _episode(self):
        return self._random.choice(self._kinds)()

    def _gather(self):
        def branch():
            calls = [self._any() for _ in range(self._random.choice((1, 1, 2)))]
            if self._skips and self._chance(0.2):
                calls.insert(0, Cached(self._call("read")))
            elif not self._starts_over and self._chance(0.15):
                calls.insert(0, self._call("read", trouble="refuses", caught=True))
            return tuple(calls)

        branches = tuple(branch() for _ in range(self._random.choice((2, 2, 3))))
        limit = self._random.choice((None, None, None, 3, 3, 1))
        return Gather(self._name(), branches, limit, tells=limit != 1), self._write()

    def _cached(self):
        return Cached(self._call("read")), self._any()

    def _row(self):
        first, second = self._write(quiet=True), self._write(quiet=True)
        self.neighbours.append(first.name)
        return first, second

    def _timed(self):
        random, retries = self._random, self._chance(0.75)

        def call():
            seconds = random.choice((0, 0.06, 0.4, 1.5, 1.5))
            if not retries:
                return self._call("read", seconds=seconds, quiet=True)
            if self._chance(0.5):
                return self._write(seconds=seconds, retries=True)
            return self._bind(self._call(random.choice(("read", "model")), seconds=seconds))

        def calls():
            if self._chance(0.5):
                # The timeout falls after a write has returned, so the pass isn't thrown away.
                return self._bind(self._call("plain", seconds=0.01)), self._call(
                    "read", seconds=1.5
                )
            return tuple(call() for _ in range(random.randint(1, 2)))

        match random.choice(("calls", "calls", "map", "child")) if retries else "calls":
            case "map":
                draws = (Draw("uuid"),) * self._chance(0.2)
                body = (Map(self._name(), 2, random.randint(1, 2), draws + calls()),)
            case "child":
                # A child that has ended isn't run again, so no later pass can change its calls.
                binding = list(self.binding)
                body = (Child(self._name(), self._flow(self._name(), (calls(),), 1), False),)
                self.binding = binding
            case _:
                body = tuple(call() for _ in range(random.randint(1, 3)))
        timed = Timed(body, random.choice((0.25, 0.7, 0.7, 3.3)), retries, not self._starts_over)
        return timed, self._write()

    def _race(self):
        """Each takes longer than any dawdling, so that a first pass asks for all of them."""
        seconds = self._random.choice(((0.6, 2.0), (0.6, 2.0), (1.0, 1.0)))
        if self._starts_over:
            seconds = (0.6, 2.0)
        kinds = (self._random.choice(("read", "model")) for _ in seconds)
        calls = (self._call(k, seconds=s, steady=True) for k, s in zip(kinds, seconds, strict=True))
        return Race(tuple(calls), dawdles=not self._starts_over), self._write()

    def _twin(self):
        wanted = self._chance(0.3)
        trouble = "stumbles" if not wanted and self._chance(0.2) else None
        call = self._call(self._random.choice(WRITES[:3]), seconds=3.0, steady=True)
        return (Twin(evolve(call, trouble=trouble), wanted),)

    def _beside(self, *, caught=True):
        failing = self._call("read", trouble="refuses", seconds=2.0, steady=True, quiet=True)
        pause = Pause(self._name(), 0.2)
        self.pauses.append(pause.name)
        side, cancels = (pause,), self._chance(0.5)
        if self._chance(0.4):
            side += (self._call("plain", seconds=0, steady=True),)
        if self._chance(0.4):
            side += (self._call(self._random.choice(("read", "model")), seconds=3, steady=True),)
        elif cancels:
            side += (Pause(self._name(), 3.0), self._call("plain", seconds=0, steady=True))
        return (Beside(failing, side, caught, cancels),)

    def _fallback(self):
        first = self._call(self._random.choice(WRITES[:3]), trouble="stumbles")
        second = self._call(self._random.choice(WRITES[:3]), instead_of=first.name)
        match self._random.choice(("call", "call", "approval", "map", "child")):
            case "approval":
                second = evolve(second, gate="approve")
            case "map":
                second = Map(self._name(), 1, 1, (second,))
            case "child":
                second = Child(self._name(), self._flow(self._name(), ((second,),), 1), False)
        return (Fallback(first, second),)

    def _methods(self):
        self._only_once(self._methods)
        self.has_lookalikes = self._chance(0.25)
        alike = self._random.choice(LOOKALIKES)
        holders = (alike, alike) if self.has_lookalikes else ("north", "south")
        alias, kind = self._name(), self._random.choice(("plain", "plain", "read"))
        calls = [self._call(kind, holder=holder, alias=alias, quiet=True) for holder in holders]
        return (Gather(self._name(), tuple((call,) for call in calls), None, tells=False),)

    def _counter(self):
        self._only_once(self._counter)
        return (
            self._bind(self._call("plain", holder="counter", times=self._random.randint(1, 2))),
        )

    def _partial(self):
        gate = self._random.choice((None, "approve"))
        self.partials.append(self._call("plain", holder="partial", gate=gate))
        self._only_once(self._partial)
        return (self._bind(self.partials[-1]),)

    def _only_once(self, kind):
        self._kinds = [other for other in self._kinds if other != kind]

    def _any(self):
        if self._chance(0.4):
            return self._write()
        return self._bind(self._call(self._random.choice(("read", "read", "model"))))

    def _write(self, **options):
        troubled = self._chance(self._trouble_share)
        options.setdefault("quiet", self._chance(0.5))
        return self._bind(
            self._call(
                self._random.choice(("plain", "idempotent", "reconciled", "reconciled")),
                trouble=self._random.choice((*_UNKNOWN, "stalls before")) if troubled else None,
                gate="approve" if self._chance(0.1) else None,
                **options,
            )
        )

    def _bind(self, call):
        if call.kind != "read":
            self.binding.append(call.name)
        if call.kind in WRITES:
            self.writes.append(call.name)
        return call

    def _call(self, kind, **options):
        self.calls += 1
        options.setdefault("seconds", self._random.choice((0, 0.01, 0.06, 0.2, 0.5)))
        # Crashes must not use up the tries of a write that has to succeed.
        options.setdefault("retries", kind in WRITES and options.get("trouble") in _UNKNOWN)
        return Call(self._name(), kind, cents=int(kind == "model"), **options)

    def _name(self):
        self._names += 1
        return f"u{self._names}"

    def _chance(self, share):
        return self._random.random() < share
