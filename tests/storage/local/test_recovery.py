import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from affidavit.contracts.payloads import refs_in
from affidavit.storage.local import committer
from affidavit.storage.local.journal import HEADER_BYTES, intact_frames
from affidavit.storage.local.store import FolderStore
from tests.paths import ROOT
from tests.storage.records import Crash, FaultyDisk, Run, abandon, files, opened, refused


def killed(path, syncs, *, fold_after=None, **options):
    """Leaves a store that made one commit for each of `syncs`, and was not closed."""
    disk, run = FaultyDisk(), Run("r")
    store = FolderStore.open(path, disk=disk, **options)
    for number, sync in enumerate(syncs, 1):
        run.step(store, number, sync=sync)
        if number == fold_after:
            store.flush_journal()
    abandon(store, disk)
    return run


def spoil_frame(path, number, offset=HEADER_BYTES + 20):
    data = bytearray((path / "journal").read_bytes())
    [frame] = [frame for frame in intact_frames(bytes(data)) if frame.number == number]
    data[frame.end - len(frame.body) - HEADER_BYTES + offset] ^= 0x40
    (path / "journal").write_bytes(data)


def assert_holds(path, entries):
    with opened(path) as store:
        assert store.unwritable is None
        assert store.entries("acme", "r") == entries
        assert store.audit(None).problems == ()
    assert set(os.listdir(path)) <= {"head", "store.duckdb", "payloads"}


def assert_runs_nothing(path):
    before = files(path)
    with opened(path) as store:
        with refused("store.damaged", "journal"):
            Run("new").step(store, 1)
        assert "journal" in store.audit(None).problems[0]
    assert files(path) == before


def test_a_commit_is_one_write_and_no_duckdb_work(path):
    disk, run = FaultyDisk(), Run("r")
    with opened(path, disk=disk) as store:
        run.step(store, 1)
        disk.log.clear()
        run.step(store, 2, sync=False)
        assert disk.log == ["pwrite"]
        assert store.unflushed_rows > 0


def test_what_a_reader_sees_is_durable(path):
    disk, run = FaultyDisk(), Run("r")
    with opened(path, disk=disk) as store:
        run.step(store, 1, sync=False)
        disk.log.clear()
        assert store.entries("acme", "r") == run.entries
        assert "fdatasync" in disk.log
        run.step(store, 2, sync=False)
        disk.log.clear()
        assert store.tenants() == ("acme",)
        assert disk.log.index("fdatasync") < disk.log.index("commit")
        assert store.unflushed_rows == 0


def test_a_look_up_joins_the_database_and_the_journal_without_a_flush(store):
    run, late = Run("r"), Run("late")
    run.step(store, 1)
    store.flush_journal()
    run.step(store, 2)
    late.step(store, 3)
    assert store.entries("acme", "r") == run.entries
    assert store.entries("acme", "r", after_seq=len(run.entries) - 1) == run.entries[-1:]
    assert store.entries_of("acme", ["late", "r"]) == {"late": late.entries, "r": run.entries}
    assert store.entries("acme", "late") and not store.entries("other", "late")
    refs = [ref for entry in run.entries for ref in refs_in(entry.body)]
    assert store.payloads("acme", refs).keys() == set(refs) != set()
    assert not store.payloads("other", refs, missing_ok=True)
    assert store.unflushed_rows > 0


def test_the_unfolded_tail_is_bounded(store, monkeypatch):
    monkeypatch.setattr(committer, "MOST_TAIL_ROWS", 20)
    run = Run("r")
    for number in range(30):
        run.step(store, number, sync=False)
        assert store.unflushed_rows <= 20


def test_a_line_break_in_an_entry_is_refused_before_it_can_spoil_the_journal(store):
    with pytest.raises(ValueError, match="line break"):
        store.write([Run("a\nb").started()], [], sync=True)
    Run("r").step(store, 1)
    assert store.audit(None).events == 1


@pytest.mark.parametrize("fold_after", [None, 2, 4])
def test_a_kill_loses_nothing_and_repeats_nothing(path, fold_after):
    assert_holds(path, killed(path, [True, False, True, False], fold_after=fold_after).entries)


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-20]])
def test_the_journal_makes_up_for_a_damaged_write_ahead_log(path, spoil):
    run = killed(path, [True] * 4, fold_after=3)
    log = path / "store.duckdb.wal"
    log.write_bytes(spoil(log.read_bytes()))
    assert_holds(path, run.entries)


@pytest.mark.parametrize("offset", [0, 5, 9, 17, 25, HEADER_BYTES + 50])
def test_a_torn_unsynced_frame_is_dropped_with_all_after_it(path, offset):
    run = killed(path, [True, True, False, False])
    spoil_frame(path, 3, offset)
    assert_holds(path, run.entries[:2])


def test_a_dropped_frame_does_not_come_back_after_the_same_commit_is_made_again(path):
    run = killed(path, [True, False, False])
    spoil_frame(path, 2)
    disk = FaultyDisk()
    store = FolderStore.open(path, disk=disk)
    Run("r", entries=run.entries[:1]).step(store, 2, sync=False)
    abandon(store, disk)
    assert_holds(path, run.entries[:2])


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("offset", [0, 25, HEADER_BYTES + 50])
def test_damage_to_an_acknowledged_frame_stops_all_runs(path, number, offset):
    killed(path, [True, True, True])
    spoil_frame(path, number, offset)
    assert_runs_nothing(path)


def test_damage_to_a_frame_that_was_folded_is_harmless(path):
    run = killed(path, [True] * 4, fold_after=2)
    spoil_frame(path, 2)
    assert_holds(path, run.entries)


@pytest.mark.parametrize(
    "spoil",
    [
        Path.unlink,
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(bytes(file.stat().st_size)),
        lambda file: os.truncate(file, 4096),
        lambda file: os.truncate(file, 4500),
    ],
)
def test_a_lost_or_truncated_journal_stops_all_runs(path, spoil):
    killed(path, [True, True, True])
    spoil(path / "journal")
    assert_runs_nothing(path)


def test_a_reused_journal_stays_small_and_its_old_frames_are_not_taken_for_new(path):
    run = killed(path, [True] * 38, journal_bytes=12_288)
    numbers = [frame.number for frame in intact_frames((path / "journal").read_bytes())]
    assert numbers[-1] < 38  # an old frame lies beyond the newest
    assert (path / "journal").stat().st_size == 12_288
    assert_holds(path, run.entries)


def test_a_frame_may_be_larger_than_the_journal(path):
    disk, run = FaultyDisk(), Run("r")
    store = FolderStore.open(path, disk=disk, journal_bytes=8192)
    for value in (1, "x" * 12_000, 2, "y" * 15_000):
        run.step(store, value)
    abandon(store, disk)
    assert_holds(path, run.entries)


@pytest.mark.slow
def test_a_crash_at_any_change_keeps_all_that_was_acknowledged(path, tmp_path):
    killed(path, [True])
    for at in itertools.count(1):
        copy, disk = shutil.copytree(path, tmp_path / str(at)), FaultyDisk()
        run, acknowledged = Run("r"), 0
        disk.fail(Crash, at=at)
        try:
            with opened(copy, disk=disk, journal_bytes=12_288) as store:
                run = Run("r", entries=store.entries("acme", "r"))
                for value in ("a" * 1900, "b" * 100_000, "c" * 1900):
                    run.step(store, value)
                    acknowledged = len(run.entries)
        except Crash:
            with opened(copy) as store:
                found = store.entries("acme", "r")
                assert len(found) >= max(1, acknowledged)
                assert found[: len(run.entries)] == run.entries[: len(found)]
                assert store.audit(None).problems == ()
        else:
            break
    assert disk.log.count("checkpoint") == 3  # at recovery, on reuse and at close


@pytest.mark.parametrize(
    ("named", "error", "code"),
    [
        ("pwrite", OSError(errno.ENOSPC, "full"), "store.full"),
        ("fdatasync", OSError(errno.EDQUOT, "quota"), "store.full"),
        ("fdatasync", OSError(errno.EIO, "broken"), "store.io"),
        ("commit", duckdb.TransactionException(os.strerror(errno.ENOSPC)), "store.full"),
        ("commit", duckdb.IOException("broken"), "store.io"),
    ],
)
def test_a_failure_stops_the_store_until_it_is_opened_again(path, named, error, code):
    disk, run = FaultyDisk(), Run("r")
    store = FolderStore.open(path, disk=disk)
    run.step(store, 1)
    disk.fail(error, named=named)
    with refused(code, "open the store again"):
        run.step(store, 2)
        store.flush_journal()
    disk.fail(None)
    disk.log.clear()
    for call in (
        store.sync,
        store.flush_journal,
        lambda: run.step(store, 3),
        lambda: store.audit(None),
    ):
        with refused(code):
            call()
    store.close()
    assert disk.log == []
    assert_holds(path, run.entries[: 1 if named == "pwrite" else 2])


def test_a_failure_at_close_is_reported_and_lets_go_of_the_store(path):
    disk, run = FaultyDisk(), Run("r")
    store = FolderStore.open(path, disk=disk)
    run.step(store, 1)
    disk.fail(OSError(errno.ENOSPC, "full"), named="checkpoint")
    with refused("store.full"):
        store.close()
    assert_holds(path, run.entries)


WRITER = """
import itertools, os, sys
from pathlib import Path
from affidavit.storage.local.store import FolderStore
from tests.storage.records import Run

store = FolderStore.open(Path(sys.argv[1]), journal_bytes=32768)
run = Run("r", entries=store.entries("acme", "r"))
for n in itertools.count(len(run.entries) + 1):
    run.step(store, str(n) * (1 if n % 9 else 70_000), sync=n % 3 == 0)
    os.write(1, b"%d\\n" % n)
    if n % 17 == 0:
        store.flush_journal()
"""


@pytest.mark.slow
def test_a_writer_that_is_really_killed_keeps_every_write_that_returned(path):
    chance = random.Random(7)
    for _ in range(6):
        command = [sys.executable, "-c", WRITER, path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as writer:
            lines = [writer.stdout.readline() for _ in range(chance.randrange(1, 150))]
            writer.kill()
            returned = int([*lines, *writer.stdout][-1])
        with opened(path) as store:
            assert len(store.entries("acme", "r")) in (returned, returned + 1)
            assert store.audit(None).problems == ()
