import itertools
import os
import shutil
import stat
import subprocess
import sys

import duckdb
import pytest

from affidavit.storage.local.store import FolderStore
from tests.storage.records import Crash, FaultyDisk, Run, files, opened, refused, sql


def fill(path, run_id="r", steps=3):
    run = Run(run_id)
    with opened(path) as store:
        store.write([run.started()], [], sync=True)
        for number in range(steps):
            run.step(store, number)
    return run


def assert_refused_untouched(path, code, *words):
    before = files(path)
    for _ in range(2):  # the first refusal must have let go of the lock
        with refused(code, *words):
            FolderStore.open(path, lock_wait_seconds=0)
    assert files(path) == before


def test_a_new_store_is_private_and_closes_to_a_database_and_a_head(tmp_path):
    path = tmp_path / "it's ä new" / "store"
    assert not FolderStore.exists(path)
    fill(path)
    assert FolderStore.exists(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o700
    assert sorted(os.listdir(path)) == ["head", "store.duckdb"]


def test_reading_changes_no_file(path):
    run = fill(path)
    before, disk = files(path), FaultyDisk()
    with opened(path, disk=disk) as store:
        assert store.entries("acme", "r") == run.entries
        assert store.audit(None).ok
    assert disk.log == []
    assert files(path) == before


def test_names_that_a_killed_process_left_unsynced_are_synced_before_any_is_added(path):
    disk = FaultyDisk()
    with opened(path, disk=disk) as store:
        store.write([Run("next").started()], [], sync=True)
    assert disk.log[:2] == ["sync_folder", "create"]


def test_a_second_opener_is_refused_until_the_first_closes(path):
    with opened(path), refused("store.locked", str(path), "event loop blocked"):
        FolderStore.open(path, lock_wait_seconds=0.05)
    FolderStore.open(path, lock_wait_seconds=0).close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_a_closed_store_locked(path):
    store = FolderStore.open(path)
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.read(read, 1)
        os._exit(0)
    try:
        store.close()
        FolderStore.open(path, lock_wait_seconds=0).close()
    finally:
        os.write(write, b".")
        os.waitpid(child, 0)
        os.close(read)
        os.close(write)


def test_a_duckdb_client_in_another_process_is_named_as_the_holder(path):
    program = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); print(flush=True); input()"
    command = [sys.executable, "-c", program, path / "store.duckdb"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        with refused("store.locked", "DuckDB client"):
            FolderStore.open(path)
        client.communicate(b"\n")


def test_a_duckdb_client_in_this_process_is_named_as_the_holder(path):
    with duckdb.connect(path / "store.duckdb"), refused("store.locked", "DuckDB client"):
        FolderStore.open(path)


def test_a_file_is_not_a_store(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in (tmp_path / "notes", tmp_path / "notes" / "store"):
        with refused("store.invalid", "file"):
            FolderStore.open(path)
    assert files(tmp_path) == {"notes": b"mine"}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("ALTER TABLE events ADD COLUMN note VARCHAR", "events"),
        ("ALTER TABLE events ALTER body DROP NOT NULL", "events"),
        ("ALTER TABLE commits ALTER number TYPE INTEGER", "commits"),
        ("DROP TABLE payloads", "payloads"),
        ("DROP VIEW findings", "findings"),
        ("CREATE OR REPLACE VIEW steps AS SELECT 1 AS one", "steps"),
    ],
)
def test_a_changed_schema_is_refused_by_name(path, change, name):
    sql(path, change)
    assert_refused_untouched(path, "store.schema", name)


def test_a_users_own_tables_are_ignored(path):
    sql(path, "CREATE TABLE mine AS SELECT 1; CREATE VIEW spend AS SELECT sum(usd) FROM runs")
    fill(path)
    assert sql(path, "FROM mine") == [(1,)]


def test_another_stores_head_is_refused(path, tmp_path):
    FolderStore.open(tmp_path / "other").close()
    shutil.copy(tmp_path / "other" / "head", path)
    assert_refused_untouched(path, "store.identity")


@pytest.mark.parametrize("cut", [lambda d: d[:14_000], lambda d: d[:12_288].ljust(len(d), b"x")])
def test_a_damaged_database_is_refused(path, cut):
    fill(path)
    (path / "store.duckdb").write_bytes(cut((path / "store.duckdb").read_bytes()))
    assert_refused_untouched(path, "store.damaged")


def roll_back(name):
    def spoil(path):
        old = (path / name).read_bytes()
        fill(path, "later")
        (path / name).write_bytes(old)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (roll_back("store.duckdb"), "store.behind"),
        (roll_back("head"), "store.damaged"),
        (lambda path: (path / "head").unlink(), "store.damaged"),
        (lambda path: (path / "head").write_text('{"store": 1}'), "store.damaged"),
        (lambda path: sql(path, "DELETE FROM events WHERE seq = 4"), "store.damaged"),
        (lambda path: sql(path, "UPDATE commits SET hash = 'x' WHERE number = 4"), "store.damaged"),
        (
            lambda path: sql(
                path, "DELETE FROM events WHERE seq = 4; DELETE FROM commits WHERE number = 4"
            ),
            "store.behind",
        ),
    ],
)
def test_a_store_that_may_have_lost_events_is_read_but_never_written(path, spoil, code):
    run = fill(path)
    spoil(path)
    before = files(path)
    with opened(path) as store:
        assert store.unwritable.code == code
        with refused(code):
            store.write([Run("new").started()], [], sync=True)
        assert store.entries("acme", "r")[:3] == run.entries[:3]
        assert not store.audit(None).ok
    assert files(path) == before


def crashes(act):
    """Runs `act` with a disk that dies at its first change, then its second, and so on."""
    for at in itertools.count(1):
        disk = FaultyDisk()
        disk.fail(Crash, at=at)
        try:
            act(disk, at)
        except Crash:
            yield at
        else:
            assert at > 4
            return


@pytest.mark.slow
def test_a_crash_at_any_point_of_creation_leaves_a_store_that_opens(tmp_path):
    for at in crashes(lambda disk, at: FolderStore.open(tmp_path / str(at), disk=disk).close()):
        with opened(tmp_path / str(at)) as store:
            assert store.unwritable is None
        assert sorted(os.listdir(tmp_path / str(at))) == ["head", "store.duckdb"]


def test_a_closed_store_refuses_calls_and_closes_again_quietly(store):
    store.close()
    store.close()
    with refused("runtime.closed"):
        store.run_ids("acme")
