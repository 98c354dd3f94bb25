"""The four workloads. Every step passes on the same small value."""

from typing import NamedTuple

VALUE = {"text": "x" * 200, "n": 1}


class Workload(NamedTuple):
    runs: int
    length: int
    writes: bool
    at_once: bool
    target: float | None = None
    """The ratio to the faster peer that Affidavit is to reach."""

    @property
    def steps(self):
        return self.runs * self.length


WORKLOADS = {
    "pure_chain": Workload(1, 500, writes=False, at_once=False, target=5),
    "effect_chain": Workload(1, 500, writes=True, at_once=False, target=1.5),
    "short_runs": Workload(100, 1, writes=True, at_once=False, target=2),
    "concurrent": Workload(100, 10, writes=True, at_once=True, target=7),
}


class Tally:
    """Counts the steps and writes that an engine really executed."""

    def __init__(self):
        self.steps, self.writes = [], []

    def step(self, value):
        self.steps.append(value)
        return value

    def write(self, value):
        self.writes.append(value)

    def clear(self):
        self.steps.clear()
        self.writes.clear()

    def check(self, workload):
        expected = [VALUE] * workload.steps
        if self.steps != expected or self.writes != (expected if workload.writes else []):
            raise AssertionError(
                f"{len(self.steps)} steps and {len(self.writes)} writes don't fit {workload}."
            )
