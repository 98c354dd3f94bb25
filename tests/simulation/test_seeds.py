import os
import re
import subprocess
import sys

import pytest

from tests.paths import ROOT
from tests.simulation.judging import COMMAND, simulate
from tests.simulation.services.kinds import KINDS

PARTS = 8
SEEDS_IN_A_PART = 75 if os.environ.get("CI") == "true" else 18


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_no_fixed_seed_breaks_a_rule(part):
    outcomes = map(simulate, range(part, PARTS * SEEDS_IN_A_PART, PARTS))
    reports = [outcome.report() for outcome in outcomes if outcome.rules_broken]
    assert not reports, "\n".join(reports)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "parts"), [("asyncio", 4), ("threads", 1)])
def test_no_fixed_seed_breaks_a_rule_on_another_backend(backend, parts):
    outcomes = (simulate(seed, backend=backend) for seed in range(parts * SEEDS_IN_A_PART))
    reports = [outcome.report() for outcome in outcomes if outcome.rules_broken]
    assert not reports, "\n".join(reports)


ONCE_FAULTY = (
    *(172, 190, 307, 345, 423, 509, 577, 602, 650, 693, 715, 918),
    *(1242, 1425, 1696, 2031, 2091, 2374, 2558, 2638, 3437, 4515, 5350, 6681, 7885, 9402),
    *(199, 379, 504, 555, 581, 637, 718, 725, 1011, 1050, 1078, 1084, 1559, 1597, 2624, 5025),
    *(3303, 3393, 3643, 3822, 4110, 4281, 4363, 4453, 5382, 6099),
    *(21680, 25844, 27300, 27326, 30313, 33221),
    *(28380, 29317, 31350, 31417, 33939, 34540, 34625, 100655, 101134, 110704, 110746),
    *(144230, 144918, 145494, 145651, 147473, 147551, 147873),
    *(67, 75, 122550, 174763, 189066, 190385, 304809, 326879, 350559),
)


@pytest.mark.parametrize("plain", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", ONCE_FAULTY)
def test_a_seed_that_once_found_a_fault_breaks_no_rule(seed, plain):
    outcome = simulate(seed, plain=plain)
    assert not outcome.rules_broken, outcome.report()


ONCE_FAULTY_RACES = (81, 1071, 400335, 400581, 402032, 402249, 402668, 403327, 404234, 405256)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seed"),
    [*(("races", seed) for seed in ONCE_FAULTY_RACES), ("undos", 17), ("keys", 430080)],
)
def test_a_service_that_once_found_a_fault_breaks_no_rule(kind, seed):
    outcome = simulate(seed, service=kind)
    assert not outcome.rules_broken, outcome.report()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_service_repeats_exactly_whatever_ran_before_it(kind):
    first, _, again = (simulate(seed, service=kind).trial for seed in (1, 2, 1))
    assert (first.world.story, first.entries) == (again.world.story, again.entries)


@pytest.mark.slow
def test_a_seed_repeats_exactly_whatever_ran_before_it():
    def histories(seeds):
        trials = {seed: simulate(seed).trial for seed in seeds}
        return {seed: (trial.world.story, trial.entries) for seed, trial in trials.items()}

    assert histories(range(8)) == histories(reversed(range(8)))


def _command(*options):
    return subprocess.run(
        [sys.executable, *COMMAND.split()[1:], *options],
        cwd=ROOT,
        env={**os.environ, "PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_a_sweep_finds_the_same_in_several_processes_as_in_one():
    def findings(jobs):
        swept = _command("--seeds", "12", "--jobs", jobs)
        assert "endings:" in swept.stdout, swept.stderr
        return re.sub(r" in \d+ s", "", swept.stdout)

    assert findings("2") == findings("1")


def test_the_printed_command_repeats_a_seed_in_another_process():
    trial = next(t for t in (simulate(seed).trial for seed in range(100)) if len(t.struck) > 1)
    told = _command("--seed", str(trial.scenario.seed))
    assert "\n".join(trial.world.story) in told.stdout, told.stderr
    assert all(entry.body in told.stdout for entry in trial.entries)
