import shutil
from hashlib import sha256

import pytest

from affidavit.contracts.record.chain import entry_hash
from affidavit.storage import blobs
from affidavit.storage.local import audit as store_audit
from affidavit.storage.local import payload_audit
from tests.storage.records import Run, opened, payload, refused, sql

MESSAGES = [{"role": "user", "content": f"{n} " * 300} for n in range(30)]
SMALL = payload("alpha 1").ref
LARGE = payload("x" * 100_000).ref
TRANSCRIPT = payload({"messages": MESSAGES}).ref
THIRD = "WHERE run_id = 'alpha' AND seq = 3"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Commits 1 to 6 each have an event of runs alpha, beta and, for another tenant, secret."""
    path = tmp_path_factory.mktemp("audited") / "store"
    together = [Run("alpha"), Run("beta"), Run("secret", "rival")]
    with opened(path) as store:
        for number in range(6):
            outputs = [(run.tenant, payload(f"{run.id} {number}")) for run in together]
            entries = [
                run.event("step.finished", output=output.ref)
                for run, (_, output) in zip(together, outputs, strict=True)
            ]
            store.write(entries, outputs, sync=False)
        alone = Run("gamma")
        alone.step(store, "x" * 100_000)
        for count in range(5, 31):
            alone.step(store, {"messages": MESSAGES[:count]})
        store.write([], [("acme", payload("spare"))], sync=False)
        Run("omega").step(store, 0)
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


def audit(path, tenant=None, anchor=None):
    with opened(path) as store:
        return store.audit(tenant, anchor)


def assert_names(path, *names, most=1):
    report = audit(path)
    assert not report.ok
    for name in names:
        assert any(name in problem for problem in report.problems), report.problems
    assert len(report.problems) <= most, report.problems


def test_an_untouched_store_passes_and_counts_are_the_tenants(path):
    whole, rival = audit(path), audit(path, "rival")
    assert (whole.ok, whole.anchored, whole.runs, whole.events) == (True, False, 5, 46)
    assert (rival.ok, rival.runs, rival.events, rival.payloads) == (True, 1, 6, 6)


def test_the_verdict_is_the_same_when_little_fits_in_memory(path, monkeypatch):
    monkeypatch.setattr(store_audit, "_REMEMBERED_RUNS", 1)
    monkeypatch.setattr(store_audit, "_WINDOW_COMMITS", 2)
    for name in ("_WINDOW_ROWS", "_BATCH_REFS"):
        monkeypatch.setattr(payload_audit, name, 3)
    monkeypatch.setattr(blobs, "_BATCH_BYTES", 3)
    monkeypatch.setattr(payload_audit, "_REMEMBERED", 1)
    assert audit(path).problems == ()
    sql(path, f"UPDATE events SET at_us = 0 {THIRD}")
    assert_names(path, "event 3 (step.finished) of run alpha")


@pytest.mark.parametrize(
    "change",
    [
        "position = 999",
        "position = 1",
        "commit_number = 1",
        "commit_number = 5",
        "commit_number = 999",
        "tenant = 'rival'",
        "run_id = 'beta'",
        "run_id = 'new'",
        "seq = 4",
        "seq = 99",
        "at_us = at_us + 1",
        "kind = 'run.sealed'",
        "body = 'not json'",
        "body = body || ' '",
        f"""body = '{{"output":"sha256:{"0" * 64}"}}'""",
        "hash = sha256('other')",
    ],
)
def test_a_change_to_any_column_of_an_event_is_one_problem_that_names_it(path, change):
    sql(path, f"UPDATE events SET {change} {THIRD}")
    assert_names(path, "event 3 ", "of run alpha")


@pytest.mark.parametrize(
    ("which", "name"),
    [
        ("run_id = 'alpha' AND seq = 1", "event 1 of run alpha is missing"),
        ("run_id = 'alpha' AND seq = 3", "event 3 of run alpha is missing"),
        ("run_id = 'alpha' AND seq = 6", "event 6 of run alpha is missing"),
        ("run_id = 'alpha'", "events 1 to 6 of run alpha are missing"),
        ("run_id = 'gamma'", "events 1 to 27 of run gamma are missing"),
        ("run_id = 'omega'", "event 1 of run omega is missing"),
    ],
)
def test_deleted_events_are_named(path, which, name):
    sql(path, f"DELETE FROM events WHERE {which}")
    assert_names(path, name)


def test_a_run_deleted_together_with_its_commits_leaves_a_gap(path):
    sql(path, "DELETE FROM events WHERE run_id = 'gamma'")
    sql(path, "DELETE FROM commits WHERE members LIKE '%gamma%'")
    assert_names(path, "commits 7 to 33 are missing")


def test_a_copied_event_is_named(path):
    sql(path, f"INSERT INTO events FROM events {THIRD}")
    assert_names(path, "event 3 of run alpha was inserted")


@pytest.mark.parametrize("commit", [6, 35, 36])
def test_a_forged_event_with_a_right_hash_is_named(path, commit):
    [(last,)] = sql(path, "SELECT hash FROM events WHERE run_id = 'alpha' AND seq = 6")
    columns = "acme", "alpha", 7, 0, "run.sealed", "{}"
    sql(path, f"INSERT INTO events VALUES {(47, commit, *columns, entry_hash(last, *columns))}")
    assert_names(path, "event 7 of run alpha was inserted")


@pytest.mark.parametrize("seq", [3, 6])
def test_an_event_rewritten_with_a_right_hash_is_found_by_its_commit(path, seq):
    [(last,)] = sql(path, f"SELECT hash FROM events WHERE run_id = 'alpha' AND seq = {seq - 1}")
    forged = entry_hash(last, "acme", "alpha", seq, 0, "step.finished", "{}")
    where = f"WHERE run_id = 'alpha' AND seq = {seq}"
    sql(path, f"UPDATE events SET at_us = 0, body = '{{}}', hash = '{forged}' {where}")
    assert_names(path, f"event {seq} of run alpha")


@pytest.mark.parametrize("swap", ["seq = 7 - seq", "position = 17 - position"])
def test_swapped_events_are_both_named(path, swap):
    sql(path, f"UPDATE events SET {swap} WHERE run_id = 'alpha' AND seq IN (3, 4)")
    assert_names(path, "event 3 of run alpha", "event 4 of run alpha", most=2)


@pytest.mark.parametrize(
    ("change", "most"),
    [
        ("UPDATE commits SET hash = sha256('x') WHERE number = 3", 1),
        ("UPDATE commits SET last_position = 2 WHERE number = 3", 1),
        ("UPDATE commits SET members = '[]' WHERE number = 3", 1),
        ("UPDATE commits SET members = 'junk' WHERE number = 3", 1),
        ("UPDATE commits SET members = replace(members, 'beta', 'b') WHERE number = 3", 1),
        ("UPDATE commits SET number = 4 WHERE number = 3", 2),
        ("UPDATE commits SET number = 999 WHERE number = 3", 3),
        ("UPDATE commits SET number = 7 - number WHERE number IN (3, 4)", 2),
        ("DELETE FROM commits WHERE number = 3", 1),
        ("INSERT INTO commits FROM commits WHERE number = 3", 1),
    ],
)
def test_a_changed_commit_is_named(path, change, most):
    sql(path, change)
    assert_names(path, "commit 3 ", most=most)


@pytest.mark.parametrize("ref", [SMALL, LARGE, TRANSCRIPT])
@pytest.mark.parametrize(
    ("change", "most"),
    [
        ("UPDATE payloads SET position = 999", 2),
        ("UPDATE payloads SET key = key // 2", 1),
        ("UPDATE payloads SET checksum = 0", 1),
        ("UPDATE payloads SET tenant = 'rival'", 2),
        ("UPDATE payloads SET ref = 'sha256:' || sha256('x')", 2),
        ("UPDATE payloads SET size = size + 1", 1),
        ("UPDATE payloads SET data = 'forged'::BLOB", 1),
        ("UPDATE payloads SET parts = 'forged'::BLOB", 1),
        ("DELETE FROM payloads", 1),
        ("INSERT INTO payloads FROM payloads", 1),
    ],
)
def test_a_changed_payload_row_is_named(path, ref, change, most):
    sql(path, f"{change} WHERE ref = '{ref}'")
    assert_names(path, ref, most=most)


def test_an_inserted_payload_with_a_right_hash_is_named(path):
    forged = payload(123)
    values = f"2 AS position, '{forged.ref}' AS ref, '123'::BLOB AS data, 3 AS size"
    sql(path, f"INSERT INTO payloads SELECT * REPLACE ({values}) FROM payloads WHERE position = 1")
    assert_names(path, forged.ref)


def test_deleting_a_payload_that_no_event_needs_is_found(path):
    sql(path, f"DELETE FROM payloads WHERE ref = '{payload('spare').ref}'")
    assert_names(path, "deleted")


@pytest.mark.parametrize("change", ["UPDATE payloads SET data = 'x'::BLOB", "DELETE FROM payloads"])
def test_a_bad_piece_is_one_problem_however_many_payloads_share_it(path, change):
    [(piece,)] = sql(path, "SELECT ref FROM payloads WHERE decode(data) LIKE '%\"2 2 2 %'")
    sql(path, f"{change} WHERE ref = '{piece}'")
    assert_names(path, piece, "event 2 of run gamma", payload({"messages": MESSAGES[:5]}).ref)


@pytest.mark.parametrize("spoil", [lambda file: file.write_text("x"), lambda file: file.unlink()])
def test_a_changed_payload_file_is_named(path, spoil):
    spoil(path / "payloads" / sha256(b"acme").hexdigest() / LARGE.removeprefix("sha256:"))
    assert_names(path, LARGE, "event 1 of run gamma")


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE events SET body = '{}' WHERE tenant = 'rival'",
        "DELETE FROM events WHERE tenant = 'rival'",
        "UPDATE events SET tenant = 'acme' WHERE tenant = 'rival'",
        "DELETE FROM payloads WHERE tenant = 'rival'",
        "UPDATE payloads SET data = 'x'::BLOB WHERE tenant = 'rival'",
        "DELETE FROM commits WHERE number = 3",
    ],
)
def test_a_tenant_learns_that_anothers_rows_changed_but_nothing_about_them(path, change):
    sql(path, change)
    report = audit(path, "acme")
    assert not report.ok
    assert not any(word in str(report) for word in ("rival", "secret", "sha256:"))


def test_the_list_of_problems_is_capped(path):
    sql(path, "UPDATE events SET at_us = 0; UPDATE payloads SET size = 0")
    problems = audit(path).problems
    assert len(problems) == 51
    assert "more problems" in problems[-1]


def test_a_changed_row_cannot_put_control_characters_in_a_report(path):
    sql(path, f"UPDATE events SET kind = chr(27) || '[2J' {THIRD}")
    [problem] = audit(path).problems
    assert problem.isprintable()


def test_a_head_removed_while_the_store_is_open_is_found(path):
    with opened(path) as store:
        (path / "head").unlink()
        assert "head" in store.audit(None).problems[0]


def test_an_anchor_holds_as_the_store_grows(tmp_path):
    with opened(tmp_path) as store:
        for number in range(3):
            anchor = store.audit(None).head
            Run(f"r{number}").step(store, number)
            report = store.audit("acme", anchor + "\n")
            assert (report.ok, report.anchored) == (True, True)


def test_only_an_anchor_finds_a_rollback_or_a_rewrite(path, original, tmp_path):
    with opened(path) as store:
        Run("true").step(store, 1)
        anchor = store.audit(None).head
    forged = shutil.copytree(original, tmp_path / "forged")
    assert "no longer has" in audit(forged, anchor=anchor).problems[0]
    with opened(forged) as store:
        Run("false").step(store, 1)
    assert audit(forged).ok
    assert "rewritten" in audit(forged, anchor=anchor).problems[0]
    assert "anchor is that of store" in audit(tmp_path / "new", anchor=anchor).problems[0]


@pytest.mark.parametrize("anchor", ["", "x", "a:1:b", f"{'a' * 32}:-1:{'b' * 64}"])
def test_a_malformed_anchor_is_refused(path, anchor):
    with refused("option.invalid", "anchor"):
        audit(path, anchor=anchor)
