"""However an upgrade is cut short, the store opens with all that it had."""

import shutil
import subprocess
import sys

import pytest

from affidavit.storage.local.store import FolderStore
from affidavit.storage.migrations.runner import shipped
from tests.paths import ROOT
from tests.storage.records import Crash, FaultyDisk, Run, abandon, opened, sql

# The last one rewrites a table that recovery then adds to.
UPGRADE = (
    *shipped(),
    "CREATE TABLE notes (n INTEGER); INSERT INTO notes VALUES (1);",
    "ALTER TABLE notes ALTER n TYPE VARCHAR; ALTER TABLE commits ALTER last_position TYPE HUGEINT;",
)

UPGRADER = """
import itertools, os, random, shutil, signal, sys, time
from pathlib import Path
from affidavit.storage.local.store import FolderStore
from tests.storage.records import FaultyDisk

_, old, copies, *migrations = sys.argv

def upgrade(name, *, kill_at=None, kill_after=None):
    class Dying(FaultyDisk):
        def _change(self, *change):
            if len(self.log) + 1 == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return super()._change(*change)

    path, began = shutil.copytree(old, Path(copies, name)), time.monotonic()
    if (child := os.fork()) == 0:
        FolderStore.open(path, disk=Dying(), migrations=migrations).close()
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return None if status else time.monotonic() - began

seconds = next(filter(None, (upgrade(f"at {at}", kill_at=at) for at in itertools.count(1))))
for trial in range(int(os.environ.get("FUZZ_EXAMPLES", 3))):  # These can land inside DuckDB.
    upgrade(f"timed {trial}", kill_after=random.uniform(0, seconds))
"""


@pytest.fixture(scope="module")
def old(empty_store, tmp_path_factory):
    """A killed store, with commits in its database, its write-ahead log and its journal alone."""
    path = shutil.copytree(empty_store, tmp_path_factory.mktemp("old") / "store")
    run, disk = Run("r"), FaultyDisk()
    with opened(path) as store:
        outputs = [run.step(store, "checkpointed")]
    store = FolderStore.open(path, disk=disk)
    outputs.append(run.step(store, "folded"))
    store.flush_journal()
    outputs += [run.step(store, value) for value in ("journalled", "x" * 20_000)]
    assert store.unflushed_rows
    abandon(store, disk)
    return path, run.entries, {output.ref: output.data for output in outputs}


def assert_whole(path, old):
    _, entries, payloads = old
    with opened(path, migrations=UPGRADE) as store:
        assert store.unwritable is None
        assert store.entries("acme", "r") == entries
        assert store.payloads("acme", payloads) == payloads
        assert store.audit(None).problems == ()
    assert sql(path, "SELECT n, (SELECT count(*) FROM migrations) FROM notes") == [
        ("1", len(UPGRADE))
    ]


@pytest.mark.slow
def test_a_kill_at_any_point_of_an_upgrade_loses_nothing(old, tmp_path):
    command = [sys.executable, "-c", UPGRADER, old[0], tmp_path, *UPGRADE]
    subprocess.run(command, cwd=ROOT, check=True)
    assert len(list(tmp_path.glob("at *"))) > 10
    for path in tmp_path.iterdir():
        assert_whole(path, old)


def test_a_second_crash_during_recovery_from_the_first_loses_nothing(old, tmp_path):
    def crash(path, named, at):
        disk = FaultyDisk()
        disk.fail(Crash, named=named, at=at)
        with pytest.raises(Crash):
            FolderStore.open(path, disk=disk, migrations=UPGRADE)

    for first in (1, 2, 3):
        path = shutil.copytree(old[0], tmp_path / str(first))
        crash(path, "checkpoint", first)
        crash(path, "checkpoint", 1)
        assert_whole(path, old)
