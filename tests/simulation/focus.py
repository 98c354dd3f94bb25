"""The focused flows of a seed: each has one episode, which puts one rule to the test.

In an unruly flow the rules cover for each other: a later write holds back a changed model call,
say. A focused flow has a store of its own, so it moves nothing in the seed's other runs.
"""

from random import Random

from attrs import asdict, evolve

from tests.simulation.additions import Additions, Choice, Script
from tests.simulation.changes import Change
from tests.simulation.episodes import (
    Beside,
    EpisodeAuthor,
    Inner,
    Lag,
    Outer,
    Pause,
    Remembered,
    Timed,
)
from tests.simulation.scenarios import WRITES, Ask, Flow, Map, Step, fault_among

_SHARE_OF_SEEDS = 0.06
"""For each kind."""
_REVISIONS = {"adopt": "alter", "repeat": None, "set_aside": "drop"}
"""What the code of a fork does to the write that each option names."""
_IDLE = Flow("idle", (Step("s0", (), (), None, 1, None, None),), None)
_GO = Ask("go", False, quiet=True)


def focuses_of(scenario, only=None):
    """The scenario and additions of each of its focused trials, or of one of the kind `only`."""
    idle = evolve(
        scenario, temper="gentle", flow=_IDLE, faults=(), cancel_after=None, meddles=False
    )
    for kind, write in FOCUSES.items():
        random = Random(f"focus {kind} {scenario.seed}")
        is_drawn = random.random() < _SHARE_OF_SEEDS
        if kind == only if only else is_drawn:
            author = _FocusAuthor(random, kind)
            script, strikes = write(author), random.choice((0, 1, 1))
            faults = tuple(fault_among(random, 2 * author.calls) for _ in range(strikes))
            yield idle, Additions(lands_late=True, faults=faults, scripts=(script,))


class _FocusAuthor(EpisodeAuthor):
    def __init__(self, random, kind):
        super().__init__(random, forks=False)
        self._attempts, self._starts_over = 1, False
        self._kind = kind

    def _script(self, body, **actions):
        return Script(flow=self._flow(self._kind.replace(" ", "_"), (body,), 1), **actions)

    def last_call(self):
        """No write follows the call that a resume changes, so only its own debt can stop that."""
        before = (self._any(),) if self._chance(0.5) else ()
        last = self._call("model", quiet=True) if self._chance(0.5) else self._write(quiet=True)
        lapse = Change(self._random.choice(("drop", "alter")), last.name)
        body = (*before, last, _GO)
        # An item that is waiting has not ended, so the resume runs it again.
        return self._script(
            (Map(self._name(), 1, 1, body),) if self._chance(0.3) else body,
            lapse=lapse,
        )

    def remembered(self):
        reads = tuple(self._call("read") for _ in range(self._random.randint(1, 2)))
        then = self._call(self._random.choice(("read", "model", "plain")))
        return self._script((Remembered(reads, then), self._write(), _GO))

    def slow(self):
        """A timeout that didn't fire in the run is over before a later pass has its answers."""
        timed, write = self._timed()
        place = self._random.randrange(len(timed.body))
        body = (*timed.body[:place], Lag(timed.seconds + 0.1), *timed.body[place:])
        return self._script((evolve(timed, body=body), write, _GO))

    def cut_short(self):
        """The record has no turn of the work beside the failure, and goes on after it."""
        failing = self._call("read", trouble="refuses", seconds=2.0, steady=True, quiet=True)
        pause = Pause(self._name(), self._random.choice((0.05, 0.2, 0.6)))
        beside = Beside(failing, (pause,), caught=True, cancels=True)
        return self._script((beside, self._any(), _GO), edit=Change("add", pause.name))

    def chosen_write(self):
        choice, write = self._random.choice(tuple(_REVISIONS)), self._write(quiet=True)
        before, after = ((self._any(),) if self._chance(0.5) else () for _ in range(2))
        kind = _REVISIONS[choice]
        return self._script(
            (*before, write, *after, _GO, self._write()),
            fork_when="waiting",
            choice=Choice(choice, write.name, kind and Change(kind, write.name)),
        )

    def inner_write(self):
        """A tool is cut, or stops waiting, during a slow write inside it. Both are tried again."""
        random = self._random
        # The longer ones outlast, in a thread, the time to settle and the wait for that thread.
        slow = self._call(
            random.choice((*WRITES[:3], "idempotent", "reconciled", "reconciled")),
            seconds=random.choice((1.5, 3.0, 3.0, 3.0, 26.0, 70.0)),
            trouble=random.choice((None, None, "breaks before", "breaks after", "stalls before")),
            retries=True,
        )
        inside = Inner(**asdict(slow), unanswered=random.choice((0, 0, 1, 2)))
        cut_by = random.choice(("its timeout", "its timeout", "its code", "its code", "the step"))
        seconds = random.choice((0.4, 1.0, 2.0))
        if cut_by == "its code":
            inside = Timed((inside,), random.choice((seconds, 12.0)), retries=True, tells=False)
        around = self._call(random.choice(WRITES[:3] + WRITES[1:2] * 2), seconds=0, retries=True)
        outer = Outer(
            **asdict(around) | {"inner": (inside,)},
            timeout=seconds if cut_by == "its timeout" else None,
            awaits=cut_by == "its code" or self._chance(0.5),
        )
        if cut_by == "the step":
            outer = Timed((outer,), seconds, retries=True, tells=False)
        return self._script((outer, _GO))


FOCUSES = {
    "last call": _FocusAuthor.last_call,
    "remembered": _FocusAuthor.remembered,
    "slow": _FocusAuthor.slow,
    "cut short": _FocusAuthor.cut_short,
    "chosen write": _FocusAuthor.chosen_write,
    "inner write": _FocusAuthor.inner_write,
}
