"""The benchmark's workloads still run. How fast is for the benchmark to say."""

from importlib import import_module

import pytest

from tests.paths import ROOT


@pytest.mark.parametrize("governed", [False, True])
@pytest.mark.parametrize(
    "name", ["pure_chain", "effect_chain", "short_runs", "concurrent", "agent_loop"]
)
def test_a_workload_makes_each_of_its_steps_and_writes_once(name, governed, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    workloads, engine = import_module("workloads"), import_module("engines.on_affidavit")
    full, tally = workloads.WORKLOADS[name], workloads.Tally()
    small = full._replace(runs=min(full.runs, 3), length=min(full.length, 3), governed=governed)
    engine.seconds("trio", small, tmp_path, tally)
    assert sorted(tally.steps) == [n for n in range(small.length) for _ in range(small.runs)]
    assert sorted(tally.writes) == (sorted(tally.steps) if small.writes else [])
