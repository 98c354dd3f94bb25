import os
import subprocess
import sys
from pathlib import Path

import pytest

from simulation.judging import COMMAND, simulate

PARTS = 8
SEEDS_IN_A_PART = 75 if os.environ.get("CI") == "true" else 18


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_no_fixed_seed_breaks_a_rule(part):
    outcomes = map(simulate, range(part, PARTS * SEEDS_IN_A_PART, PARTS))
    reports = [outcome.report() for outcome in outcomes if outcome.rules_broken]
    assert not reports, "\n".join(reports)


ONCE_FAULTY = (
    *(172, 190, 307, 345, 423, 509, 577, 602, 650, 693, 715, 918),
    *(1242, 1425, 1696, 2031, 2091, 2374, 2558, 2638, 3437, 4515, 5350, 6681, 7885, 9402),
    *(21680, 25844, 27300, 27326, 30313, 33221),
)


@pytest.mark.parametrize("seed", ONCE_FAULTY)
def test_a_seed_that_once_found_a_fault_breaks_no_rule(seed):
    outcome = simulate(seed)
    assert not outcome.rules_broken, outcome.report()


@pytest.mark.slow
def test_a_seed_repeats_exactly_whatever_ran_before_it():
    def histories(seeds):
        trials = {seed: simulate(seed).trial for seed in seeds}
        return {seed: (trial.world.story, trial.entries) for seed, trial in trials.items()}

    assert histories(range(8)) == histories(reversed(range(8)))


def test_the_printed_command_repeats_a_seed_in_another_process():
    trial = next(t for t in (simulate(seed).trial for seed in range(100)) if len(t.struck) > 1)
    told = subprocess.run(
        [sys.executable, *COMMAND.split()[1:], "--seed", str(trial.scenario.seed)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    assert "\n".join(trial.world.story) in told.stdout, told.stderr
    assert all(entry.body in told.stdout for entry in trial.entries)
