"""The cost of a step as its flow grows."""

import statistics

from apart import apart
from engines import on_affidavit
from workloads import Tally, Workload

from limits import Figure

ROUNDS = 3


def microseconds_a_step(workload, folder):
    tally = Tally()
    seconds = on_affidavit.seconds("trio", workload, folder, tally)
    tally.check(workload)
    return seconds / workload.steps * 10**6


def medians(*cases):
    """Of the cost of a step for each workload and folder, measured in turns."""
    rounds = [[apart(microseconds_a_step, *case) for case in cases] for _ in range(ROUNDS)]
    return [statistics.median(costs) for costs in zip(*rounds, strict=True)]


def long_flow(share, folder, _):
    short, long = round(1_000 * share), round(10_000 * share)
    for kind, writes in (("pure", False), ("write", True)):
        cases = [(Workload(1, length, writes, False), folder) for length in (short, long)]
        before, after = medians(*cases)
        yield Figure(f"a {kind} step of {short:,}", before, "µs")
        yield Figure(f"a {kind} step of {long:,}, to that", after / before, "times", 1.5)
