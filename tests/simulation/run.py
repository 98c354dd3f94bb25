"""Runs the simulator over a range of seeds, or tells the whole story of one."""

import argparse
import gc
import sys
import time
from collections import Counter
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from rich.pretty import pprint

from simulation.judging import simulate


def tell(seed):
    outcome = simulate(seed)
    trial = outcome.trial
    pprint(outcome.scenario, indent_guides=False)
    print(f"\nThe {'disturbed' if trial.disturbed else 'undisturbed'} run:")
    print(*trial.world.story, sep="\n")
    print("\nIts record:")
    for entry in trial.entries:
        print(f"{entry.at_us / 10**6 % 10**5:10.4f}  {entry.seq:3} {entry.kind} {entry.body}")
    print(outcome.report() if outcome.rules_broken else f"seed {seed}: no violation")
    return bool(outcome.rules_broken)


def sweep(seeds):
    gc.freeze()  # Or each full collection would walk all that was imported.
    began, failed, outran = time.monotonic(), 0, 0
    tallies = {"faults": Counter(), "endings": Counter(), "rules broken": Counter()}
    for seed in seeds:
        outcome = simulate(seed)
        tallies["faults"].update(outcome.trial.struck)
        if outcome.rules_broken:
            failed += 1
            tallies["rules broken"][outcome.rules_broken[0]] += 1
            print(outcome.report(), flush=True)
        else:
            outran += outcome.trial.world.outran_in_replay
            tallies["endings"][outcome.trial.person.sealed.status] += 1
    print(f"{len(seeds)} seeds in {time.monotonic() - began:.0f} s, {failed} with a violation")
    for title, tally in tallies.items():
        print(f"{title}:", ", ".join(f"{n} {name}" for name, n in tally.most_common()) or "none")
    print(f"replays in which a step's own timeout fired anew: {outran}")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seed", type=int, help="run this seed, and print all that happened")
    which.add_argument("--seeds", type=int, metavar="N", help="run N seeds")
    parser.add_argument("--first", type=int, default=0, metavar="K", help="the first of them")
    options = parser.parse_args()
    if options.seed is not None:
        return tell(options.seed)
    if options.seeds < 1:
        parser.error(f"--seeds {options.seeds} would check nothing. Give one or more.")
    return sweep(range(options.first, options.first + options.seeds))


if __name__ == "__main__":
    sys.exit(int(main()))
