"""Four hosts ask for the same refunds, and are killed while they send them."""

import os
import random
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

import affidavit as af
from tests.crashes import refunder
from tests.paths import ROOT
from tests.processes import python
from tests.waiting import eventually

RUNS, ORDERS, KILLS = 500, 50, 12


@pytest.mark.slow
def test_each_order_is_refunded_once_and_its_key_outlives_its_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ledger").touch()
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    # The first hosts to die take turns, so the one that holds the store is among them.
    victims = [*range(refunder.HOSTS), *random.choices(range(refunder.HOSTS), k=KILLS)][:KILLS]
    with ExitStack() as stack:

        def start(host):
            arguments = refunder.__file__, host, RUNS, ORDERS
            return stack.enter_context(python(*arguments, env=environment))

        hosts = [start(host) for host in range(refunder.HOSTS)]
        for kill, victim in enumerate(victims):
            refunds = 1 + kill * ORDERS // KILLS
            eventually(lambda n=refunds: len(refunder.ledger()) >= n, pause_seconds=0.005)
            assert hosts[victim].poll() is None
            hosts[victim].kill()
            hosts[victim].wait()
            hosts[victim] = start(victim)
        with af.open_sync_runtime("store") as runtime:

            def have_all_ended():
                return len(runtime.runs(status="accepted", limit=RUNS)) == RUNS

            eventually(have_all_ended, seconds=120, pause_seconds=1)
    once_each = Counter(map(str, range(ORDERS)))
    assert Counter(refunder.ledger()) == once_each

    with af.open_sync_runtime("store") as runtime:
        for run in runtime.runs(limit=RUNS):
            order = int(run.id.removeprefix("run-")) * ORDERS // RUNS
            assert run.outputs["reply"] == f"receipt {order}"
        cut = runtime.sql("SELECT count(*) FROM events WHERE kind = 'run.resumed'").rows[0][0]
        assert cut > 0

        def ask_again():
            runs = [runtime.run(refunder.flow, {"order": order}) for order in range(ORDERS)]
            assert all(run.outputs["reply"].endswith("its result was erased") for run in runs)
            assert Counter(refunder.ledger()) == once_each
            assert runtime.audit().ok

        runtime.erase(everything=True, by="ops")
        ask_again()
        runtime.archive("archive", drop=True, by="ops")
        assert not runtime.runs()
        ask_again()
