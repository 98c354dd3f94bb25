"""Three hosts share a store while they are killed, and while they erase, drop and back up."""

import os
import random
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

import affidavit as af
from tests.crashes import keeper
from tests.processes import python
from tests.waiting import eventually

KILLS = int(os.environ.get("KILLS", 25))
"""Set it to 200 for a longer trial."""


@pytest.mark.slow
def test_no_write_is_repeated_nothing_is_lost_and_every_audit_is_clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ledger", "accepted", "wrong", "chores"):
        Path(name).touch()

    def lines(name):
        return Path(name).read_text().splitlines()

    with ExitStack() as stack, open("errors", "w") as errors:

        def spare():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            return stack.enter_context(
                python(keeper.__file__, random.choice(["trio", "asyncio"]), **pipes)
            )

        def started(host):
            print(file=host.stdin, flush=True)
            assert host.stdout.readline(), lines("errors")
            return host

        hosts, following = [started(spare()) for _ in range(3)], spare()
        for _ in range(KILLS):
            time.sleep(random.uniform(0, 0.5))
            victim = hosts.pop(random.randrange(3))
            assert victim.poll() is None, lines("errors")
            victim.kill()
            victim.communicate()
            hosts.append(started(following))
            following = spare()
        eventually(lambda: len(set(lines("chores"))) == 3 or lines("errors"))
    assert lines("errors") == lines("wrong") == []

    with af.open_sync_runtime("store", settle_seconds=0) as runtime:
        runtime.resume_all([keeper.flow])
        assert {run.status for run in runtime.runs()} <= {"accepted"}
        runtime.archive("archive")
        assert runtime.audit().problems == ()
    assert af.audit_archive("archive").problems == ()
    orders = {line.split()[0] for line in lines("ledger")}
    assert len(orders) > 3 and orders >= set(lines("accepted"))
    assert Counter(lines("ledger")) == {f"{o} {n}": 1 for o in orders for n in range(keeper.PARTS)}
    for backup in Path("backups").glob("[!.]*"):
        with af.open_sync_runtime(backup) as runtime:
            assert runtime.audit().problems == ()
    print(len(orders), "orders", Counter(lines("chores")))
