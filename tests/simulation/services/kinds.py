"""The services of a seed. Each kind has a `Random` and a store of its own, so it moves no other."""

from functools import partial
from random import Random

from attrs import evolve, frozen

from tests.simulation.scenarios import Fault, fault_among
from tests.simulation.services import edits, keys, quotas, races, sessions, signals, undos, upgrades

_SHARE_OF_SEEDS = 0.03
"""For each kind."""
_OF_LIMITS = ("quotas", "keys", "undos")
"""These have more runs and calls, so they are in fewer seeds, and their faults reach further."""
_SHARE_FOR_LIMITS = 0.02
_SHARES_AWAY = {"races": 0.6, "expiries": 0.9}
"""How often the host is away for a while, if not as often as usual."""
_DAYS = 3 * 86_400
_REACH = {"disk": (1, 65), "sync": (1, 28), "scheduler": (15, 500), "tool": (1, 6)}
"""About how often a service's process comes to each place."""

KINDS = {
    "signals": (partial(signals.script_of, in_session=False), signals.Signals),
    "session-signals": (partial(signals.script_of, in_session=True), signals.Signals),
    "timers": (races.timers, races.Races),
    "races": (races.race, races.Races),
    "expiries": (races.expiry, races.Races),
    "edits": (edits.script_of, edits.Edits),
    "sessions": (sessions.script_of, sessions.Sessions),
    "upgrades": (upgrades.script_of, upgrades.Upgrades),
    "quotas": (quotas.script_of, quotas.Quotas),
    "keys": (keys.script_of, keys.Keys),
    "undos": (undos.script_of, undos.Undos),
}


@frozen
class Shift:
    """One process. It closes after `seconds`, unless a fault ends it sooner."""

    wakes: bool = True
    """It has `flows` and `notify`. Otherwise it only serves clients, as a command does."""
    seconds: float | None = None
    fault: Fault | None = None
    then_down_seconds: float = 0.0


@frozen
class Service:
    kind: str
    script: object
    shifts: tuple
    max_runs: int
    resumes_all: bool
    """A host starts with `resume_all`, and not by resuming just the runs that are interrupted."""


def services_of(seed, only=None):
    """With `only`, the service of that kind, whether or not the seed has one."""
    for kind, (write, _) in KINDS.items():
        random = Random(f"service {kind} {seed}")
        share, reach = (_SHARE_FOR_LIMITS, 2) if kind in _OF_LIMITS else (_SHARE_OF_SEEDS, 1)
        is_drawn = random.random() < share
        if kind == only or (is_drawn and only is None):
            script, shifts = write(random), _shifts(random, _SHARES_AWAY.get(kind, 0.35), reach)
            yield Service(kind, script, shifts, random.choice((1, 10, 10)), random.random() < 0.2)


def _shifts(random, share_away, reach):
    def down():
        return random.choice((0.001, 0.001, 0.5, 2, _DAYS))

    def struck():
        fault = fault_among(random, 1)
        first, last = _REACH[fault.place]
        return Shift(True, None, evolve(fault, count=random.randint(first, last * reach)), down())

    shifts = [struck() for _ in range(random.choice((0, 1, 1, 2)))]
    if random.random() < share_away:
        # The waits are met while no host is there to wake their runs.
        away = [Shift(True, 0.3), Shift(False, random.choice((2, 4)), None, down())]
        place = random.choice((0, random.randint(0, len(shifts))))
        shifts[place:place] = away
    return (*shifts, Shift())
