"""Real `kill -9`s of a process on the real store."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KILLS = 200 if os.environ.get("CI") == "true" else 30


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_killed_process_repeats_no_write_and_loses_none(tmp_path, backend):
    # A process of its own, since one that has had threads and databases is not safe to fork.
    script = Path(__file__).with_name("killing.py")
    done = subprocess.run(
        [sys.executable, script, tmp_path, backend, str(KILLS // 2)],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    print(report["kills"], len(report["stores"]), "stores")
    assert sum(report["kills"].values()) == KILLS // 2
    assert set(report["kills"]) >= {"creating", "recovering", "running", "closing"}
    for store in report["stores"]:
        assert store["problems"] == []
        assert set(store["statuses"]) == {"accepted"}
        assert set(store["verdicts"]) == {"acceptable"}
        assert sorted(store["written"]) == sorted(store["expected"])
        assert sorted(store["receipts"]) == sorted(store["expected"])
        for lane in {write.rpartition("/")[0] for write in store["expected"]}:
            numbers = [w.rpartition("/")[2] for w in store["written"] if w.startswith(lane + "/")]
            assert numbers == sorted(numbers)
