"""The workloads on each engine.

A module has `seconds(setting, workload, place, tally)`. It builds the workload, opens a store in
`place`, which is a folder or a `Schema`, runs its `warm_up`, and gives the time from the first
start to the last result.
"""

import gc
import time


def warm_up(workload):
    return workload._replace(runs=3, length=2, writes=True, at_once=False)


def start_clock(tally):
    """The full collection that the imports have made due would take as long as a short workload."""
    tally.clear()
    gc.collect()
    return time.perf_counter()
