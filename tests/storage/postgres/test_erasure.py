"""Erasure beside other hosts, which commit while it is being planned, carried out and swept."""

import itertools
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

import affidavit as af
from affidavit.contracts.record.events import SessionSignalled
from affidavit.storage.disk import Disk
from affidavit.storage.maintenance import Archived, Erasure, EveryRun, OneRun, OneSession
from affidavit.storage.postgres import erasure as erasing
from affidavit.storage.postgres.erasure import Erasing
from affidavit.storage.protocols import ERASED
from tests.postgres.stores import opened_host
from tests.storage.records import Run, files, payload, refused
from tests.waiting import eventually

LONG = [secrets.token_hex(1_000) for _ in range(3)]
"""It is stored in pieces."""


class Blobs(af.FolderPayloadStore):
    """Before it puts or deletes, it calls the first that is left in that list."""

    def __init__(self, folder):
        super().__init__(folder)
        self.before_put, self.before_delete = [], []

    def put(self, tenant, blobs):
        if self.before_put:
            self.before_put.pop(0)()
        super().put(tenant, blobs)

    def delete(self, tenant, refs):
        if self.before_delete:
            self.before_delete.pop(0)()
        super().delete(tenant, refs)


@pytest.fixture
def blobs(tmp_path):
    return Blobs(tmp_path)


@pytest.fixture
def host(postgres_url):
    with ExitStack() as stack:
        yield lambda blobs=None: stack.enter_context(opened_host(postgres_url, payload_store=blobs))


@pytest.fixture(params=["in the database", "in a payload store"])
def hosts(request, host, blobs):
    return [host(blobs if request.param == "in a payload store" else None) for _ in range(2)]


@pytest.fixture
def after_planning(monkeypatch):
    """Has each action done between one plan and its carrying out. Gives the plans so far."""

    def arrange(*actions):
        carry_out, left, plans = Erasing._carry_out, list(actions), []

        def late(store, plan):
            plans.append(plan)
            if left:
                left.pop(0)()
            return carry_out(store, plan)

        monkeypatch.setattr(Erasing, "_carry_out", late)
        return plans

    return arrange


def begun(store, run_id, *events, tenant="acme", **fields):
    run = Run(run_id, tenant)
    store.write([run.started(**fields), *(run.event(kind, **body) for kind, body in events)], [])
    return run


def sealed(store, run_id, value, *events, **fields):
    run = begun(store, run_id, *events, **fields)
    run.output = run.step(store, value)
    store.write([run.event("run.sealed", status="accepted")], [])
    return run


def erase(store, scope, tenant="acme"):
    return store.erase(
        Erasure(tenant, OneRun(scope) if isinstance(scope, str) else scope, "ops", 1)
    )


def dropping(*runs):
    return Archived("there", tuple(run.entries[-1].hash for run in runs), 2**62)


def read(store, run):
    ref = run.output.ref
    return store.payloads(run.tenant, [ref], missing_ok=False, mark_erased=True)[ref]


def is_whole(store, *runs):
    store.follow()
    assert store.audit(None, None).problems == ()
    return all(read(store, run) == run.output.data for run in runs)


def fail():
    raise OSError("it is down")


def holds(folder, text):
    return any(text.encode() in data for data in files(folder).values())


@pytest.mark.parametrize("value", [LONG, [*LONG[:2], "another end"]], ids=["whole", "pieces"])
def test_what_another_host_commits_meanwhile_is_spared(hosts, after_planning, value):
    one, other = hosts
    gone, kept = sealed(other, "gone", LONG), []
    after_planning(lambda: kept.append(sealed(other, "kept", value)))
    assert erase(one, EveryRun()).runs == ("gone",)
    assert is_whole(one, *kept)
    assert read(one, gone) == (gone.output.data if value == LONG else ERASED)


@pytest.mark.parametrize("drops", [False, True])
def test_a_commit_that_the_erasure_had_to_wait_for_is_spared(host, postgres_url, drops):
    one, other = host(), host()
    gone = sealed(other, "gone", "shared")
    kept = begun(other, "kept")
    blocked = (
        "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    )
    with ThreadPoolExecutor(1) as thread:
        with other._link.connection.transaction():
            kept.output = kept.step(other, "shared")
            report = thread.submit(erase, one, dropping(gone) if drops else "gone")
            eventually(lambda: other._link.once(blocked))
        assert (report.result().runs, report.result().shared) == (("gone",), 1)
    assert is_whole(one, kept)


def test_a_host_that_knew_the_erased_bytes_stores_them_again(hosts):
    one, other = hosts
    gone = sealed(other, "gone", LONG)
    erase(one, "gone")
    assert read(other, gone) == ERASED
    assert is_whole(one, sealed(other, "again", LONG))


APPENDED = "session.appended", {"session": "s", "step": "a", "number": 0, "items": []}
READ = "session.read", {"session": "s", "spans": [[0, 1]]}
NEEDS = {
    "cites": lambda store: begun(store, "new", ("artifact.cited", {"source": "gone~said"})),
    "replays": lambda store: begun(store, "new", mode="replay", parent="gone"),
    "reads": lambda store: begun(store, "new", READ, session="s"),
    "forks a reader": lambda store: begun(store, "new", mode="fork", parent="reader"),
}


@pytest.mark.parametrize("need", NEEDS)
def test_a_run_that_a_new_one_needs_is_not_erased(host, after_planning, need):
    one, other = host(), host()
    gone = sealed(other, "gone", "needed", APPENDED, session="s")
    sealed(other, "reader", "its own", READ, session="s")
    after_planning(lambda: NEEDS[need](other))
    with refused("run.busy"):
        erase(one, "gone")
    assert read(one, gone) == gone.output.data
    assert one.cited_by_open_runs("acme") == (() if need == "replays" else ("gone",))


def test_a_run_that_is_forked_meanwhile_is_not_dropped(host, after_planning):
    one, other = host(), host()
    forked, alone = sealed(other, "forked", "a"), sealed(other, "alone", "b")
    after_planning(lambda: begun(other, "new", mode="fork", parent="forked"))
    assert erase(one, dropping(forked, alone)).runs == ("alone",)
    assert is_whole(one, forked)
    assert one.next_seal("acme", one.next_seal("acme", 0).position).position is None
    assert one._follower.head["edits"] == one._follower.head["checked_edits"] == 1


def test_no_run_is_dropped_while_it_is_owed_a_notice(host):
    store = host()
    store.begin_notices(None)
    runs = [sealed(store, run_id, run_id) for run_id in ("sent", "failed", "untried")]
    sent, failed, _ = store.owed_notices(None, 0).owed
    store.settle_notice(None, sent, None)
    store.settle_notice(None, failed, 1)
    assert erase(store, dropping(*runs)).runs == ("sent",)


def test_a_signal_is_kept_for_a_run_that_starts_meanwhile(host, after_planning):
    one, other, value = host(), host(), payload("yes")
    signal = other.signal_entry("acme", SessionSignalled("s", "id", "go", value.ref), 1)
    other.write([signal], [("acme", value)])
    after_planning(lambda: begun(other, "new", session="s"))
    erase(one, OneSession("s"))
    assert one.unreceived_signals("acme", "s") == (signal,)


def test_commits_that_need_nothing_of_it_cost_no_second_plan(host, after_planning):
    one, other = host(), host()
    sealed(other, "gone", "private", APPENDED, session="s")
    later = "session.read", {"session": "s", "spans": [[1, 2]]}
    plans = after_planning(
        lambda: [
            sealed(other, "a", LONG, later, session="s"),
            sealed(other, "b", "private", tenant="b"),
        ]
    )
    assert (erase(one, "gone").payloads, len(plans)) == (1, 1)


def test_an_erasure_that_is_upset_again_and_again_keeps_the_others_waiting(host, after_planning):
    one, other, tries = host(), host(), range(erasing.TRIES_BESIDE_OTHERS)
    for number in range(len(tries) + 1):
        sealed(other, f"old-{number}", number)
    kept = []

    def is_locked():
        with pytest.raises(psycopg.errors.LockNotAvailable):
            other._link.once("SELECT FROM affidavit.head FOR NO KEY UPDATE NOWAIT")

    upsets = [lambda n=n: kept.append(sealed(other, f"new-{n}", n)) for n in tries]
    plans = after_planning(*upsets, is_locked)
    report = erase(one, EveryRun())
    assert (len(plans), report.payloads, report.shared) == (len(tries) + 1, 1, len(tries))
    assert is_whole(one, *kept, sealed(other, "afterwards", "free"))


def test_two_erasures_at_once_leave_nothing_that_only_they_shared(hosts, after_planning, tmp_path):
    one, other = hosts
    first, _ = sealed(one, "first", "private"), sealed(other, "second", "private")
    after_planning(lambda: erase(other, "second"))
    assert erase(one, "first").payloads == 1
    assert (read(one, first), holds(tmp_path, "private"), is_whole(one)) == (ERASED, False, True)


def test_an_erasure_whose_answer_is_lost_is_recorded_once(host, monkeypatch):
    store, carry_out, answers = host(), Erasing._carry_out, []
    sealed(store, "gone", "private")

    def unanswered(store, plan):
        answers.append(carry_out(store, plan))
        if len(answers) == 1:
            raise psycopg.OperationalError("the connection is lost")
        return answers[-1]

    monkeypatch.setattr(Erasing, "_carry_out", unanswered)
    assert (erase(store, "gone").runs, answers) == (("gone",), [True, True])
    query = "SELECT count(*) FROM affidavit.events WHERE kind = 'store.erased'"
    assert store._link.value(query) == 1


@pytest.mark.parametrize("tenant", ["acme", "another"])
def test_a_blob_that_is_stored_again_during_a_sweep_outlives_it_though_another_sweep_ends(
    host, blobs, tmp_path, tenant
):
    one, other, again = host(blobs), host(blobs), []
    sealed(other, "gone", "private")

    def store_again():
        erase(other, EveryRun(), tenant)
        again.append(sealed(other, "again", "private"))
        other.deliver_payloads("acme")

    blobs.before_delete.append(store_again)
    erase(one, "gone")
    assert is_whole(other, *again) and not holds(tmp_path, "private")
    other.deliver_payloads("acme")
    assert is_whole(one, *again) and holds(tmp_path, "private")


def test_a_sweep_that_failed_is_finished_at_the_next_open_with_the_payload_store(
    host, blobs, tmp_path
):
    store = host(blobs)
    sealed(store, "gone", "private")
    blobs.before_delete.append(fail)
    with refused("payload.unavailable", "is recorded"):
        erase(store, "gone")
    kept = sealed(store, "kept", "public")
    host()
    assert holds(tmp_path, "private") and holds(tmp_path, "public")
    assert is_whole(host(blobs), kept) and not holds(tmp_path, "private")


def test_a_blob_that_is_erased_on_its_way_to_the_payload_store_does_not_stay_there(
    host, blobs, tmp_path
):
    one, other = host(blobs), host(blobs)
    blobs.before_put += [fail, lambda: erase(one, "gone")]
    gone = sealed(other, "gone", "private")
    other.deliver_payloads("acme")
    assert read(one, gone) == ERASED and not holds(tmp_path, "private")


def test_hosts_can_put_one_blob_in_a_folder_at_once(tmp_path, monkeypatch):
    blobs, blob, rename = af.FolderPayloadStore(tmp_path), payload("shared"), Disk.rename

    def overtaken(*paths):
        monkeypatch.setattr(Disk, "rename", rename)
        blobs.put("acme", {blob.ref: blob.data})
        rename(*paths)

    monkeypatch.setattr(Disk, "rename", overtaken)
    blobs.put("acme", {blob.ref: blob.data})
    assert [*files(tmp_path).values()] == [blob.data]


def test_a_host_that_lost_its_sweep_with_its_lease_deletes_nothing_that_it_had_listed(
    host, blobs, tmp_path, monkeypatch
):
    one, kept = host(blobs), []
    sealed(one, "gone", "private")
    is_ours = erasing.Sweeper._is_ours

    def stalled(sweeper, sweep_id):
        monkeypatch.setattr(erasing.Sweeper, "_is_ours", is_ours)
        one._link.once("UPDATE affidavit.sweeps SET host = -1")  # No such host has a lease.
        other = host(blobs)
        assert not holds(tmp_path, "private")
        kept.append(sealed(other, "again", "private"))
        return is_ours(sweeper, sweep_id)

    monkeypatch.setattr(erasing.Sweeper, "_is_ours", stalled)
    erase(one, "gone")
    assert is_whole(one, *kept) and holds(tmp_path, "private")


def test_hosts_that_keep_committing_the_same_payloads_lose_none_to_erasures(hosts):
    (one, other), is_over, kept = hosts, threading.Event(), []

    def keep_committing():
        for number in itertools.count():
            run = begun(other, f"run-{number}")
            run.output = run.step(other, [*LONG, number % 3])
            assert read(other, run) == run.output.data
            other.deliver_payloads("acme")
            other.write([run.event("run.sealed", status="accepted")], [])
            kept.append(run)
            if is_over.is_set():
                return

    with ThreadPoolExecutor(1) as thread:
        committing, erased = thread.submit(keep_committing), set()
        try:
            eventually(lambda: kept or committing.done())
            for _ in range(3):
                erased.update(erase(one, EveryRun()).runs)
        finally:
            is_over.set()
        committing.result()
    assert erased and is_whole(one, *[run for run in kept if run.id not in erased][-20:])
