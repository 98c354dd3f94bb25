"""The benchmark's workloads still run. How fast is for the benchmark to say."""

from importlib import import_module

import pytest

from tests.paths import ROOT


@pytest.mark.parametrize("name", ["pure_chain", "effect_chain", "short_runs", "concurrent"])
def test_a_workload_makes_each_of_its_steps_and_writes_once(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    workloads, engine = import_module("workloads"), import_module("engines.on_affidavit")
    full, tally = workloads.WORKLOADS[name], workloads.Tally()
    small = full._replace(runs=min(full.runs, 3), length=min(full.length, 3))
    engine.seconds("trio", small, tmp_path, tally)
    assert tally.steps == [workloads.VALUE] * small.steps
    assert tally.writes == (tally.steps if small.writes else [])
