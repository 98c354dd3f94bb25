"""An index says the same of the same events, wherever they are and however they got there."""

import errno

import pytest

from affidavit.contracts.record import events as e
from affidavit.contracts.summaries.listings import RequestSelection
from affidavit.contracts.vocabulary import Effect, Mode, RequestKind
from affidavit.storage.local.store import FolderStore
from affidavit.storage.local.tables import events
from affidavit.storage.local.tables.indexes import INDEXES
from affidavit.storage.maintenance import Erasure, EveryRun
from affidavit.storage.migrations.runner import shipped
from tests.storage.records import FaultyDisk, Run, abandon, opened, payload, sql

UNPAUSED = (("acme", "it's"), ("other", "parked"), ("acme", "resumed"))


def history():
    parked, resumed, sealed, quoted = Run("parked"), Run("resumed"), Run("sealed"), Run("it's")
    return [
        *(run.started() for run in (parked, resumed, sealed, quoted, Run("parked", "other"))),
        *(run.event("request.opened", id="a", request_kind="approval") for run in (parked, sealed)),
        parked.event("request.opened", id="b", request_kind="timer"),
        *(run.event("run.paused", status="waiting") for run in (parked, resumed, sealed)),
        parked.event("request.answered", id="a"),
        resumed.event("run.resumed"),
        sealed.event("run.sealed", status="cancelled"),
    ]


def rows(path):
    return [sql(path, f"FROM {index.table} ORDER BY position") for index in INDEXES]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("indexes") / "store"
    with opened(path) as store:
        store.write(history(), [])
    assert sql(path, "SELECT run_id, id FROM open_requests") == [("parked", "b")]
    return rows(path)


@pytest.mark.parametrize("flushed", [3, 11])
def test_the_journals_tail_is_seen_without_a_flush(path, expected, flushed):
    with opened(path) as store:
        store.write(history()[:flushed], [])
        store.flush_journal()
        for entry in history()[flushed:]:
            store.unpaused_runs()
            store.write([entry], [])
        assert store.unpaused_runs() == UNPAUSED
        assert store.unflushed_rows == 2 * len(history()[flushed:])
    assert rows(path) == expected


def test_an_upgrade_fills_them(tmp_path, expected):
    path = tmp_path / "older"
    with opened(path, migrations=shipped()[:2]) as store:
        store.write(history(), [])
        store.flush_journal()
        assert store.unpaused_runs() == UNPAUSED
    with opened(path):
        pass
    assert rows(path) == expected


@pytest.mark.slow
def test_they_outlive_a_crash_an_erasure_and_a_backup(path, expected, tmp_path):
    store = FolderStore.open(path, disk=(disk := FaultyDisk()))
    store.write(history(), [], sync=True)
    abandon(store, disk)
    with opened(path) as store:
        assert store.erase(Erasure(tenant="acme", scope=EveryRun(), by="ann", at_us=1)).runs
        assert store.unpaused_runs() == UNPAUSED
        store.backup(tmp_path / "copy")
    assert rows(path) == rows(tmp_path / "copy") == expected


@pytest.mark.slow
def test_a_store_that_can_only_be_read_shows_what_a_crash_left_in_its_journal(path):
    store = FolderStore.open(path, disk=(disk := FaultyDisk()))
    store.write(history(), [], sync=True)
    abandon(store, disk)
    (full := FaultyDisk()).fail(OSError(errno.ENOSPC, "full"), named="create pwrite checkpoint")
    with opened(path, disk=full) as store:
        assert (store.unwritable.code, store.unpaused_runs()) == ("store.full", UNPAUSED)


def test_no_body_stops_a_flush(path):
    run = Run("odd")
    entries = [
        run.event("run.started", flow=3, mode=[]),
        run.event("request.opened", id={})._replace(body="{"),
        run.event("run.paused", due_us=2**63),
    ]
    with opened(path) as store:
        store.write(entries, [])
    assert sql(path, "SELECT flow, paused, due_us FROM open_runs") == [(None, True, None)]


def test_a_flush_of_only_payloads_hides_no_later_event(path):
    with opened(path) as store:
        store.write([], [("acme", payload("sent again"))])
        assert store.unpaused_runs() == ()
        store.flush_journal()
        store.write([Run("later").started()], [])
        assert store.unpaused_runs() == (("acme", "later"),)


def test_runs_that_lie_far_apart_are_read_whole(path, monkeypatch):
    monkeypatch.setattr(events, "_NEARBY_EVENTS", 1)
    with opened(path) as store:
        store.write(history(), [])
        store.flush_journal()
        found = store.entries_of("acme", ["parked", "sealed", "nobody"])
    for run_id, entries in found.items():
        assert entries == [entry for entry in history() if entry[:2] == ("acme", run_id)]


def test_a_request_that_ended_with_no_event_to_say_so_is_not_counted_after_migration(tmp_path):
    path, run = tmp_path / "old", Run("old")
    run.record(e.RunStarted(e.Admission("f", "f", "plan", (), "d", "p"), Mode.LIVE, "1"))
    for step in ("ended", "waits"):
        call = e.Call(step, step, step, "pay", Effect.WRITE, "d", "arguments")
        run.record(e.StepStarted(step))
        run.record(e.RequestOpened(step, RequestKind.APPROVAL, step, call))
    run.record(e.StepFailed("ended", "error"))
    with opened(path, migrations=shipped()[:2]) as store:
        store.write(run.entries, [])
    with opened(path) as store:
        assert store.open_requests("acme", RequestSelection(now_us=0), 9, 0) == (
            (5, "old", "waits"),
        )
