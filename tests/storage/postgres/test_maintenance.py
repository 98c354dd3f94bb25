"""Audit, SQL and backup of a store in PostgreSQL."""

import shutil
import tempfile

import pytest

import affidavit as af
from tests.storage.records import refused
from tests.storage.shop import Shop, standing

pytest.importorskip("psycopg")
from affidavit.storage.postgres import folder_tables, maintenance, mirror
from tests.postgres.stores import opened_host

SEALED = "run_id = 'sealed'"
DAMAGE = {
    "events": [
        (f"UPDATE {{}} SET body = '{{{{}}}}' WHERE {SEALED} AND seq = 2", "sealed was changed"),
        (f"DELETE FROM {{}} WHERE {SEALED} AND seq = 2", "event 2 of run sealed is missing"),
        (f"UPDATE {{}} SET position = -5 WHERE {SEALED} AND seq = 2", "was moved"),
        ("INSERT INTO {} VALUES (9999, 999, 'default', 'forged', 1, 0, 'x', '', '')", "forged"),
    ],
    "commits": [
        ("DELETE FROM {} WHERE number = 3", "commit 3 is missing"),
        ("INSERT INTO {} VALUES (999, 0, '[]', '')", "commit 999 was inserted"),
    ],
    "head": [("UPDATE {} SET hash = store", "not the one that its head names")],
    "payloads": [
        ("UPDATE {} SET content = set_byte(content, 0, 0) WHERE size > 20000", "its hash"),
        ("UPDATE {} SET size = 1 WHERE size > 20000", "was changed"),
        ("DELETE FROM {} WHERE size > 20000", "is missing"),
    ],
    "tombstones": [("DELETE FROM {}", "tombstones")],
    "session_appends": [
        ("DELETE FROM {} WHERE run_id = 'signalled'", "session_appends"),
        ("INSERT INTO {} VALUES ('default', 'sealed', 9999, 1, 'talk', 70)", "session_appends"),
    ],
    "session_signals": [("UPDATE {} SET past = NOT past", "session_signals")],
    "session_removals": [("DELETE FROM {}", "session_removals")],
    "erased_runs": [("DELETE FROM {}", "erased_runs")],
    "key_events": [
        (f"DELETE FROM {{}} WHERE {SEALED}", "key_events"),
        (f"UPDATE {{}} SET holder = '[]' WHERE {SEALED}", "key_events"),
        (f"UPDATE {{}} SET kind = 'carried', holder = '[]' WHERE {SEALED}", "key_events"),
    ],
}


@pytest.fixture(scope="module")
def filled(postgres_server):
    with postgres_server.fresh_schema() as name:
        yield name, Shop().fill(postgres_server.url(name))


@pytest.mark.parametrize("table", DAMAGE)
def test_an_audit_finds_rows_that_were_changed_moved_deleted_or_forged(
    filled, postgres_server, table
):
    name, anchor = filled
    admin, stored, saved = postgres_server.admin, f"{name}.{table}", f"{name}.saved"
    with opened_host(postgres_server.url(name)) as store:
        for statement, words in DAMAGE[table]:
            admin(f"CREATE TABLE {saved} AS TABLE {stored}; {statement.format(stored)}")
            try:
                report = store.audit(None, anchor)
            finally:
                admin(
                    f"DELETE FROM {stored}; INSERT INTO {stored} TABLE {saved}; DROP TABLE {saved}"
                )
            assert not report.ok and words in " ".join(report.problems), statement


def test_a_copy_is_made_in_pages_and_leaves_no_file(filled, postgres_server, tmp_path, monkeypatch):
    name, anchor = filled
    for module in (mirror, folder_tables):
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 3)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with af.open_sync_runtime(postgres_server.url(name)) as runtime:
        report, before = runtime.audit(anchor), standing(runtime)
        assert (report.problems, report.runs, report.events) == ((), 7, len(before["events"]))
        assert runtime.sql("SELECT count(*) FROM events", tenant="other").rows == ((0,),)
        copy = runtime.backup(tmp_path / "copy")
        assert not runtime.confirm_restore(by="ops")
    assert [*tmp_path.iterdir()] == [copy.path]
    with af.open_sync_runtime(copy.path) as runtime:
        assert (standing(runtime), runtime.audit(anchor)) == (before, report)
        assert runtime.confirm_restore(by="ops")


def test_the_copy_that_a_killed_host_left_goes_with_the_next(postgres_url, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with opened_host(postgres_url) as store:
        with mirror.mirrored(store._link) as copy:
            assert store.audit(None).ok
            shutil.copytree(copy.scratch, f"{copy.scratch}-killed")
        assert store.audit(None).ok
    assert [*tmp_path.iterdir()] == []


def test_a_host_runs_resumes_and_replays_with_no_folder_of_its_own(
    postgres_url, tmp_path, monkeypatch
):
    shop = Shop()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with af.open_sync_runtime(postgres_url) as runtime:
        shop.run(runtime, "first", wait="ask", note=shop.long_text)
        runtime.answer("first", "yes", by="ops")
        assert runtime.resume("first", shop.flow).status == "accepted"
        assert runtime.replay("first", shop.flow).verdict == "acceptable"
        assert [*tmp_path.iterdir()] == []


def test_what_other_hosts_do_during_an_audit_is_no_damage(postgres_url, tmp_path, monkeypatch):
    shop, blobs = Shop(), af.FolderPayloadStore(tmp_path)
    with af.open_sync_runtime(postgres_url, payload_store=blobs) as other:
        shop.run(other, "first")
        other.signal_session("talk", "go", "now")
        chores = [
            lambda: shop.run(other, "second", wait="signal"),
            lambda: other.erase(run_id="first", by="ops"),
        ]
        real = maintenance.audit

        def meanwhile(*arguments, **options):
            if chores:
                chores.pop()()
            return real(*arguments, **options)

        monkeypatch.setattr(maintenance, "audit", meanwhile)
        with opened_host(postgres_url, payload_store=blobs) as store:
            assert (store.audit(None, None).problems, chores) == ((), [])


def test_a_store_that_is_behind_goes_on_from_its_backup(postgres_server, postgres_url, tmp_path):
    shop, name = Shop(), postgres_url.rpartition("=")[2]
    with af.open_sync_runtime(postgres_url) as runtime:
        shop.run(runtime, "first", wait="ask")
    postgres_server.admin(f"UPDATE {name}.head SET behind = 'it no longer has commit 99'")
    with postgres_server.fresh_schema() as new_name:
        new = postgres_server.url(new_name)
        with refused("store.behind"):
            af.move_store(postgres_url, to=new)
        with af.open_sync_runtime(postgres_url) as runtime:
            assert "no longer has commit 99" in runtime.audit().problems[0]
            copy = runtime.backup(tmp_path / "copy")
        af.move_store(copy.path, to=new)
        with af.open_sync_runtime(new) as runtime, af.open_sync_runtime(new) as other:
            assert shop.run(runtime, "doubted").waiting_on[0].kind == "unknown_outcome"
            with refused("store.restored"):
                runtime.fork("first", shop.flow)
            assert [other.confirm_restore(by="ops") for _ in range(2)] == [True, False]
            assert shop.run(runtime, "free").status == "accepted"
            assert runtime.audit(copy.head).ok
    assert shop.refunded == ["first", "free"]


def test_a_store_that_has_lost_events_is_not_backed_up(postgres_server, postgres_url, tmp_path):
    with af.open_sync_runtime(postgres_url) as runtime:
        Shop().run(runtime, "first")
        name = postgres_url.rpartition("=")[2]
        postgres_server.admin(f"DELETE FROM {name}.events WHERE seq = 2")
        with refused("store.damaged"):
            runtime.backup(tmp_path / "copy")
    assert not [*tmp_path.iterdir()]
