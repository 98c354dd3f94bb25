"""The workloads on each engine.

A module has `seconds(setting, workload, folder, tally)`. It builds the workload, opens a store in
`folder`, warms up with `WARM_UP`, and gives the time from the first start to the last result.
"""

from workloads import Workload

WARM_UP = Workload(runs=3, length=2, writes=True, at_once=False)
