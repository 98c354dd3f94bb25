"""Flushes and checkpoints go on in a thread, and neither hold up commits nor put one at risk."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

from affidavit.contracts.payloads import refs_in
from affidavit.storage.local import committer
from affidavit.storage.local.journal import PAGE_BYTES, intact_frames
from affidavit.storage.local.store import FolderStore
from tests.storage.records import FaultyDisk, Run, opened, refused

JOURNAL_BYTES = 5 * PAGE_BYTES


class HeldDisk(FaultyDisk):
    """Within `holding`, the flush's thread stops just before a change of that name."""

    def __init__(self):
        super().__init__()
        self._held = None
        self.reached, self._released = threading.Event(), threading.Event()

    @contextmanager
    def holding(self, name):
        self._held = name
        try:
            yield
        finally:
            self._held = None
            self._released.set()

    def _change(self, name, real, *arguments):
        if name == self._held and threading.current_thread().name.startswith("affidavit-flush"):
            self.reached.set()
            assert self._released.wait(60)
        return super()._change(name, real, *arguments)


def fill_a_half(store, run):
    """Ends with the first commit in the other half, and the checkpoint that it began."""
    store.flush_journal()
    run.step(store, len(run.entries))
    while store._committer._flush is None:
        run.step(store, len(run.entries))


def assert_reads(store, run):
    refs = {ref for entry in run.entries for ref in refs_in(entry.body)}
    assert store.entries("acme", "r") == run.entries
    assert store.entries_of("acme", ["r"]) == {"r": run.entries}
    assert store.payloads("acme", refs).keys() == refs


def assert_recovers(path, run):
    with opened(path) as store:
        assert store.unwritable is None
        assert_reads(store, run)
        assert store.audit(None).problems == ()


@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize("change", ["commit", "checkpoint", "remove"])
def test_commits_and_look_ups_go_on_during_a_checkpoint_and_survive_a_crash_in_it(
    path, tmp_path, change, turns
):
    disk, run = HeldDisk(), Run("r")
    with opened(path, disk=disk, journal_bytes=JOURNAL_BYTES) as store:
        for _ in range(turns):
            fill_a_half(store, run)
        store.flush_journal()
        with disk.holding(change):
            fill_a_half(store, run)
            assert disk.reached.wait(60) and store.is_busy
            for value in "abc":
                run.step(store, value)
            assert_reads(store, run)
            crashed = shutil.copytree(path, tmp_path / "crashed")
        assert store.audit(None).problems == ()
        assert_reads(store, run)
    (crashed / "store.duckdb.wal").unlink(missing_ok=True)
    assert_recovers(crashed, run)


def test_a_half_is_not_written_again_until_its_checkpoint_has_ended(path):
    disk, run = HeldDisk(), Run("r")
    with (
        opened(path, disk=disk, journal_bytes=JOURNAL_BYTES) as store,
        ThreadPoolExecutor(1) as writer,
    ):
        with disk.holding("checkpoint"):
            fill_a_half(store, run)
            writing = writer.submit(lambda: [run.step(store, -number) for number in range(40)])
            assert wait([writing], timeout=0.5).not_done
            numbers = [frame.number for frame in intact_frames((path / "journal").read_bytes())]
            assert numbers == list(range(len(numbers)))
        writing.result()
    assert_recovers(path, run)


def test_frames_too_large_for_a_half_may_come_anywhere(path, tmp_path):
    run = Run("r")
    with opened(path, journal_bytes=3 * PAGE_BYTES) as store:
        for number, size in enumerate([1900, 1900, 5000, 9, 1900, 1900, 1900, 9000, 5000, 9]):
            run.step(store, str(number) * size)
            store.flush_journal()
            crashed = shutil.copytree(path, tmp_path / str(number))
            (crashed / "store.duckdb.wal").unlink(missing_ok=True)
            assert_recovers(crashed, run)


@pytest.mark.parametrize("change", ["commit", "checkpoint", "rename"])
def test_a_failure_in_the_thread_stops_the_store_and_loses_nothing(path, change):
    disk, run = FaultyDisk(), Run("r")
    store = FolderStore.open(path, disk=disk, journal_bytes=JOURNAL_BYTES)
    run.step(store, "first")
    disk.fail(OSError(errno.ENOSPC, "full"), named=change)
    with refused("store.full"):
        for number in range(100):
            acknowledged = list(run.entries)
            run.step(store, number)
    with refused("store.full"):
        store.sync()
    store.close()
    with opened(path) as store:
        assert store.entries("acme", "r") in (acknowledged, run.entries)
        assert store.audit(None).problems == ()


def test_quick_writes_give_way_when_a_flush_is_due_and_each_row_is_flushed_once(store, monkeypatch):
    monkeypatch.setattr(committer, "FLUSH_ROWS", 10)
    run = Run("r")
    for _ in range(60):
        entry = run.event("step.started")
        if not store.write_nowait([entry], []):
            store.write([entry], [])
        assert store.entries_of("acme", ["r"]) == {"r": run.entries}
    assert store.unflushed_rows < 120
    report = store.audit(None)
    assert (report.problems, report.events) == ((), 60)
