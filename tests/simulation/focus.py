"""The focused flow of a seed: one episode, and the host action that puts one rule to the test.

In an unruly flow the rules cover for each other: a later write holds back a changed model call,
say. A focused flow has a store of its own, so it moves nothing in the seed's other runs.
"""

from random import Random

from attrs import evolve

from simulation.additions import Additions, Script
from simulation.changes import Change
from simulation.episodes import Beside, EpisodeAuthor, Lag, Pause, Remembered
from simulation.scenarios import Ask, Flow, Map, Step, fault_among

_SHARE_OF_SEEDS = 0.4
_IDLE = Flow("idle", (Step("s0", (), (), None, 1, None, None),), None)
_GO = Ask("go", False, quiet=True)


def focus_of(scenario):
    """The scenario and additions of its trial, if the seed has one."""
    random = Random(f"focus {scenario.seed}")
    if random.random() >= _SHARE_OF_SEEDS:
        return None
    author = _FocusAuthor(random)
    script = author.script()
    faults = tuple(fault_among(random, 2 * author.calls) for _ in range(random.choice((0, 1, 1))))
    idle = evolve(
        scenario, temper="gentle", flow=_IDLE, faults=(), cancel_after=None, meddles=False
    )
    return idle, Additions(lands_late=True, faults=faults, scripts=(script,))


class _FocusAuthor(EpisodeAuthor):
    def __init__(self, random):
        super().__init__(random, forks=False)
        self._attempts, self._starts_over = 1, False

    def script(self):
        kinds = (self._last_call, self._last_call, self._remembered, self._slow, self._cut_short)
        return self._random.choice(kinds)()

    def _script(self, body, **actions):
        return Script(flow=self._flow("focused", (body,), 1), **actions)

    def _last_call(self):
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

    def _remembered(self):
        reads = tuple(self._call("read") for _ in range(self._random.randint(1, 2)))
        then = self._call(self._random.choice(("read", "model", "plain")))
        return self._script((Remembered(reads, then), self._write(), _GO))

    def _slow(self):
        timed, write = self._timed()
        place = self._random.randrange(len(timed.body))
        body = (*timed.body[:place], Lag(timed.seconds + 0.1), *timed.body[place:])
        return self._script((evolve(timed, body=body), write, _GO))

    def _cut_short(self):
        """The record has no turn of the work beside the failure, and goes on after it."""
        failing = self._call("read", trouble="refuses", seconds=2.0, steady=True, quiet=True)
        pause = Pause(self._name(), self._random.choice((0.05, 0.2, 0.6)))
        beside = Beside(failing, (pause,), caught=True, cancels=True)
        return self._script((beside, self._any(), _GO), edit=Change("add", pause.name))
