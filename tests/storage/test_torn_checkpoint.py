"""A kill can stop a write between two pages, and DuckDB rewrites some blocks in place."""

import pytest

from affidavit.storage.store import Store
from storage.records import Crash, FaultyDisk, Run, files, opened, refused

PAGE, BLOCK = 4096, 65536
HEADERS = 3 * PAGE


class KilledAfterTheCheckpoint(FaultyDisk):
    """`before` is the folder as it was when DuckDB began to write."""

    def rename(self, source, target):
        super().rename(source, target)
        if target.suffix == ".rollback":
            self.before = files(target.parent)
            self.fail(Crash)


def checkpointed(path, rounds):
    """The run, and the files from before the last checkpoint. The folder has those from after."""
    run = Run("r")
    for number in range(rounds):
        with opened(path) as store:
            run.step(store, number)
    disk = KilledAfterTheCheckpoint()
    store = Store.open(path, disk=disk)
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
        Store.open(path)


def test_a_checkpoint_that_ended_is_not_rolled_back(path):
    run, _ = checkpointed(path, 2)
    assert (path / "store.duckdb.rollback").exists()
    assert_whole(path, run)
