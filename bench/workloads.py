"""The workloads, and the work that their steps and tools do on every engine."""

import itertools
from typing import NamedTuple

_WORDS = "The customer would like to change the date of a flight, and asks what it costs. " * 13


def text(number, length):
    """No two numbers give the same text, so a store can't keep one value for them all."""
    return f"{number}: {_WORDS}"[:length]


FIRST = {"text": text(0, 200), "n": 0}


class Workload(NamedTuple):
    runs: int
    length: int
    writes: bool
    at_once: bool
    target: float | None = None
    """The ratio to the faster peer that Affidavit is to reach."""
    agent: bool = False
    """Each of its "steps" is a turn: a model call on the whole transcript, and then a write."""
    governed: bool = False
    """On Affidavit, it has further inputs, budgets, a guard and checks."""

    @property
    def steps(self):
        return self.runs * self.length


WORKLOADS = {
    "pure_chain": Workload(1, 500, writes=False, at_once=False, target=7),
    "effect_chain": Workload(1, 500, writes=True, at_once=False, target=2.5),
    "short_runs": Workload(100, 1, writes=True, at_once=False, target=3),
    "concurrent": Workload(100, 10, writes=True, at_once=True, target=5),
    "agent_loop": Workload(1, 200, writes=True, at_once=False, target=2, agent=True),
}
POSTGRES_TARGETS = {"effect_chain": 1, "short_runs": 1, "concurrent": 3}


class Tally:
    """Does the work of each step, model call and write, and notes what an engine really ran."""

    def __init__(self):
        self.steps, self.writes = [], []
        self._numbers = itertools.count(1)

    def step(self, value):
        self.steps.append(value["n"])
        return {"text": text(next(self._numbers), 200), "n": value["n"] + 1}

    def write(self, value):
        self.writes.append(value["n"])

    def model(self, transcript):
        self.steps.append(turn := len(transcript) // 2)
        return {"role": "assistant", "content": text(next(self._numbers), 1000), "n": turn}

    def tool(self, request):
        self.write(request)
        return {"role": "tool", "content": text(next(self._numbers), 1000)}

    def clear(self):
        self.steps.clear()
        self.writes.clear()

    def check(self, workload):
        expected = sorted([*range(workload.length)] * workload.runs)
        if sorted(self.steps) != expected or sorted(self.writes) != expected * workload.writes:
            raise AssertionError(
                f"{len(self.steps)} steps and {len(self.writes)} writes don't fit {workload}."
            )
