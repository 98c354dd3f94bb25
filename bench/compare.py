"""Steps a second on each workload, for Affidavit, LangGraph and DBOS.

Each round measures every engine once, on one disk or one server, in an order that turns.
"""

import argparse
import importlib
import json
import os
import platform
import statistics
import sys
from importlib.metadata import version

from apart import add_folder_option, apart, scratch
from database import Schema, add_postgres_option, server
from workloads import POSTGRES_TARGETS, WORKLOADS, Tally

OURS = [("affidavit", "trio"), ("affidavit", "asyncio")]
GOVERNED = [(engine, f"{setting}, governed") for engine, setting in OURS]
PEERS = [(peer, setting) for peer in ("langgraph", "dbos") for setting in ("threads", "asyncio")]


def steps_per_second(engine, setting, workload, folder, url):
    tally, (setting, _, governed) = Tally(), setting.partition(", ")
    workload = workload._replace(governed=bool(governed))
    with Schema(url) if url else scratch(folder) as store:
        module = importlib.import_module(f"engines.on_{engine}")
        seconds = module.seconds(setting, workload, store, tally)
    tally.check(workload)
    return workload.steps / seconds


def measure(name, engines, options, url):
    samples = {engine: [] for engine in engines}
    for number in range(options.rounds):
        print(f"{name}: round {number + 1} of {options.rounds}", file=sys.stderr)
        turn = number % len(engines)
        for engine in engines[turn:] + engines[:turn]:
            speed = apart(steps_per_second, *engine, WORKLOADS[name], options.folder, url)
            samples[engine].append(speed)
    medians = {engine: statistics.median(speeds) for engine, speeds in samples.items()}
    best_peer = max((medians[peer] for peer in engines if peer in PEERS), default=None)
    target = POSTGRES_TARGETS.get(name) if url else WORKLOADS[name].target
    return [
        {
            "workload": name,
            "engine": engine[0],
            "setting": engine[1],
            "samples": speeds,
            "median": medians[engine],
            "ratio": best_peer and medians[engine] / best_peer,
            "target": target if engine in OURS else None,
        }
        for engine, speeds in samples.items()
    ]


def print_table(rows):
    print(f"{'workload':<14}{'engine':<30}{'steps/s':>8}{'slowest':>9}{'fastest':>9}  to best peer")
    for row in rows:
        engine = f"{row['engine']}, {row['setting']}"
        speeds = f"{row['median']:>8,.0f}{min(row['samples']):>9,.0f}{max(row['samples']):>9,.0f}"
        ratio = f"{row['ratio']:>6.2f}x" if row["ratio"] else ""
        if row["ratio"] and row["target"]:
            ratio += f"  {'meets' if row['ratio'] >= row['target'] else 'MISSES'} {row['target']}x"
        print(f"{row['workload']:<14}{engine:<30}{speeds}{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--no-peers", action="store_true", help="measure Affidavit alone")
    add_folder_option(parser)
    add_postgres_option(parser)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    engines = OURS + ([] if options.postgres else GOVERNED) + ([] if options.no_peers else PEERS)
    versions = {engine: version(engine) for engine, _ in engines}
    with server(options.postgres) as url:
        names = options.workload or WORKLOADS
        rows = [row for name in names for row in measure(name, engines, options, url)]
    print_table(rows)
    machine = {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    results = options.folder / ("compare-postgres.json" if url else "compare.json")
    results.write_text(json.dumps({**machine, "versions": versions, "rows": rows}, indent=2))
    importlib.import_module("chart").draw(rows, results.with_suffix(".svg"))
    print(f"Wrote {results} and {results.with_suffix('.svg')}")


if __name__ == "__main__":
    main()
