"""A kill can stop a write between two pages, and DuckDB rewrites some blocks in place."""

import errno
import shutil
import tempfile

import pytest

from affidavit.storage.disk import Disk
from affidavit.storage.local.store import FolderStore
from tests.storage.records import Crash, FaultyDisk, Run, files, opened, refused

PAGE, BLOCK = 4096, 65536
HEADERS = 3 * PAGE


class KilledAfterTheCheckpoint(FaultyDisk):
    """`before` is the folder as it was when DuckDB began to write."""

    def rename(self, source, target):
        super().rename(source, target)
        if target.suffix == ".rollback":
            self.before = files(target.parent)
            self.fail(Crash)


class ReadOnly(Disk):
    def writable(self, path):
        return False


def checkpointed(path, rounds):
    """The run, and the files from before the last checkpoint. The folder has those from after."""
    run = Run("r")
    for number in range(rounds):
        with opened(path) as store:
            run.step(store, number)
    disk = KilledAfterTheCheckpoint()
    store = FolderStore.open(path, disk=disk)
    run.step(store, "last")
    with pytest.raises(Crash):
        store.close()
    return run, disk.before


def tear(path, before):
    """Only the first page of each block was written, and the header wasn't reached."""
    old, new = before["store.duckdb"], (path / "store.duckdb").read_bytes()
    torn = bytearray(old)
    for at in range(HEADERS, min(len(old), len(new)), BLOCK):
        torn[at : at + PAGE] = new[at : at + PAGE]
    for name, data in (before | {"store.duckdb": torn}).items():
        (path / name).write_bytes(data)


def assert_whole(path, run):
    with opened(path) as store:
        assert store.entries("acme", "r") == run.entries
        assert not store.audit(None).problems
    assert not (path / "store.duckdb.rollback").exists()


@pytest.mark.parametrize("rounds", [0, 1, 2, 7])
def test_a_checkpoint_that_was_cut_short_loses_nothing(path, rounds):
    run, before = checkpointed(path, rounds)
    tear(path, before)
    assert_whole(path, run)


def test_duckdb_alone_does_not_survive_it(path):
    _, before = checkpointed(path, 1)
    tear(path, before)
    (path / "store.duckdb.rollback").unlink()
    with refused("store.damaged", "checksum"):
        FolderStore.open(path)


def test_a_checkpoint_that_ended_is_not_rolled_back(path):
    run, _ = checkpointed(path, 2)
    assert (path / "store.duckdb.rollback").exists()
    assert_whole(path, run)


@pytest.mark.parametrize("rounds", [0, 1, 7])
def test_it_can_be_read_and_backed_up_on_a_disk_that_takes_no_writes(
    path, tmp_path, monkeypatch, rounds
):
    run, before = checkpointed(path, rounds)
    tear(path, before)
    torn = files(path)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with opened(path, disk=ReadOnly()) as store:
        assert store.entries("acme", "r") == run.entries
        assert not store.audit(None).problems
        assert files(scratch) == {}
        store.backup(tmp_path / "copy")
    assert files(path) == torn
    assert_whole(tmp_path / "copy", run)


def test_with_no_room_for_a_repaired_copy_the_refusal_blames_the_disk(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tear(path, checkpointed(path, 1)[1])
    monkeypatch.setattr(shutil, "copyfile", full)
    with refused("store.io", "Make it writable"):
        FolderStore.open(path, disk=ReadOnly())
