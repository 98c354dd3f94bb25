"""Where a step's time goes, by layer, under cProfile. The profiler overstates small functions."""

import argparse
import cProfile
import re
from collections import Counter

import anyio
from apart import add_folder_option, apart, scratch
from engines import on_affidavit, warm_up
from workloads import WORKLOADS, Tally

import affidavit as af

LAYERS = {
    "Event loop and channels": r"/(trio|outcome|anyio|asyncio|sniffio|mail|concurrent)/|selectors",
    "Matcher": r"/matching/|matcher_driver",
    "Values and redaction": r"/(values|secrets)/|contracts/payloads|executors/(arguments|binder)",
    "Executors": r"/(executors|usercode)/|store_access|offload",
    "Planner and fold": r"/(planner|plans)/|/record/(fold|ledger|calls|transitions|state)",
    "Recorder and chain": r"actors/recorder|/record/",
    "Store and syncs": r"/(store|storage)/",
    "Verifier and host": r"/affidavit/",
}


def layer_of(code):
    path = getattr(code, "co_filename", "")
    return next((name for name, pattern in LAYERS.items() if re.search(pattern, path)), None)


async def _profiled(workload, folder):
    tally, first, profile = Tally(), warm_up(workload), cProfile.Profile()
    flow = on_affidavit.flow_of(workload, tally)
    async with af.open_runtime(folder / "store") as runtime:
        await on_affidavit.drive(runtime, on_affidavit.flow_of(first, tally), first)
        with profile:
            await on_affidavit.drive(runtime, flow, workload)
    return profile.getstats()


def measure(backend, workload, folder):
    """A built-in or a generated method counts toward the layer that called it."""
    seconds, entries = Counter(), anyio.run(_profiled, workload, folder, backend=backend)
    for entry in entries:
        if layer := layer_of(entry.code):
            callees = (called for called in entry.calls or () if not layer_of(called.code))
            seconds[layer] += entry.inlinetime + sum(called.inlinetime for called in callees)
    return seconds, sum(entry.callcount for entry in entries) / workload.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("trio", "asyncio"), default="asyncio")
    add_folder_option(parser)
    options = parser.parse_args()
    columns = []
    for workload in WORKLOADS.values():
        with scratch(options.folder) as folder:
            columns.append(apart(measure, options.backend, workload, folder))
    print(" " * 26 + "".join(f"{name:>14}" for name in WORKLOADS))
    print(f"{'Function calls a step':<26}" + "".join(f"{calls:>14,.0f}" for _, calls in columns))
    for layer in LAYERS:
        shares = (seconds[layer] / seconds.total() for seconds, _ in columns)
        print(f"{layer:<26}" + "".join(f"{share:>14.0%}" for share in shares))


if __name__ == "__main__":
    main()
