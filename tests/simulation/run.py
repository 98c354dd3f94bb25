"""Runs the simulator over a range of seeds, or tells the whole story of one."""

import argparse
import gc
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

if __name__ in ("__main__", "__mp_main__"):
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from rich.pretty import pprint

from tests.simulation.focus import FOCUSES
from tests.simulation.judging import simulate
from tests.simulation.services.kinds import KINDS
from tests.simulation.styles import STYLES
from tests.simulation.trial import Trial

_SEEDS_IN_A_BATCH = 10


def tell(seed, **options):
    outcome = simulate(seed, **options)
    trial = outcome.trial
    if isinstance(trial, Trial):
        pprint(outcome.scenario, indent_guides=False)
    pprint(outcome.additions, indent_guides=False)
    print(f"\nThe {'disturbed' if trial.disturbed else 'undisturbed'} run:")
    print(*trial.world.story, sep="\n")
    for run_id in dict.fromkeys(entry.run_id for entry in trial.entries):
        print(f"\nThe record of {run_id}:")
        for entry in (entry for entry in trial.entries if entry.run_id == run_id):
            print(f"{entry.at_us / 10**6 % 10**5:10.4f}  {entry.seq:3} {entry.kind} {entry.body}")
    print(outcome.report() if outcome.rules_broken else f"seed {seed}: no violation")
    return bool(outcome.rules_broken)


def summarise(seed, **options):
    """The seed's report if it broke a rule, and what it adds to each tally."""
    outcome = simulate(seed, **options)
    trial, broken = outcome.trial, outcome.rules_broken
    is_own = isinstance(trial, Trial)
    unruly = trial.unruly if is_own else ()
    return broken and outcome.report(), {
        "faults": trial.struck,
        "endings": [str(trial.person.sealed.status)] if is_own and not broken else [],
        "unruly runs": [deed for carrier in unruly for deed in sorted(carrier.did)],
        "focused runs": [c.script.flow.name for each in outcome.focused for c in each.unruly],
        "services": [each.service.kind for each in outcome.services],
        "in services": [deed for each in outcome.services for deed in sorted(each.world.did)],
        "rules broken": broken[:1],
    }


def sweep(seeds, jobs, **options):
    began, failed, tallies = time.monotonic(), 0, {}
    with ExitStack() as stack:
        if jobs == 1:
            _spare_the_collector()
            each = map
        else:
            pool = stack.enter_context(
                get_context("spawn").Pool(jobs, initializer=_spare_the_collector)
            )
            each = partial(pool.imap, chunksize=_SEEDS_IN_A_BATCH)
        for report, counts in each(partial(summarise, **options), seeds):
            for title, names in counts.items():
                tallies.setdefault(title, Counter()).update(names)
            if report:
                failed += 1
                print(report, flush=True)
    print(f"{len(seeds)} seeds in {time.monotonic() - began:.0f} s, {failed} with a violation")
    for title, tally in tallies.items():
        print(f"{title}:", ", ".join(f"{n} {name}" for name, n in tally.most_common()) or "none")
    return bool(failed)


def _spare_the_collector():
    gc.freeze()  # Or each full collection would walk all that was imported.
    gc.set_threshold(20_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seed", type=int, help="run this seed, and print all that happened")
    which.add_argument("--seeds", type=int, metavar="N", help="run N seeds")
    parser.add_argument("--first", type=int, default=0, metavar="K", help="the first of them")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="use N processes")
    parser.add_argument("--backend", choices=STYLES, default="trio", help="what the code runs on")
    parser.add_argument("--plain", action="store_true", help="only code that behaves")
    parser.add_argument("--service", choices=KINDS, help="only a service of this kind")
    parser.add_argument("--focus", choices=FOCUSES, help="only a focused flow of this kind")
    options = parser.parse_args()
    how = {name: getattr(options, name) for name in ("backend", "plain", "service", "focus")}
    if options.seed is not None:
        return tell(options.seed, **how)
    if options.seeds < 1:
        parser.error(f"--seeds {options.seeds} would check nothing. Give one or more.")
    if options.jobs < 1:
        parser.error(f"--jobs {options.jobs} would run nothing. Give one or more.")
    return sweep(range(options.first, options.first + options.seeds), options.jobs, **how)


if __name__ == "__main__":
    sys.exit(int(main()))
