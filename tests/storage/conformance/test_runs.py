from concurrent.futures import ThreadPoolExecutor

import pytest

from affidavit.contracts.summaries.listings import Names, Selection
from affidavit.contracts.vocabulary import Mode, Status
from tests.storage.records import Run, refused

LIVES = {
    "done": [("run.paused", "waiting"), ("run.resumed", None), ("run.sealed", "accepted")],
    "waits": [("run.paused", "waiting"), ("request.answered", None)],
    "again": [("run.paused", "waiting"), ("run.resumed", None)],
    "fresh": [],
    "do%e": [("run.paused", "interrupted")],
}


@pytest.fixture
def listed(store):
    runs = [Run(name) for name in LIVES]
    entries = [run.started("other" if run.id == "waits" else "refund") for run in runs]
    for run in runs:
        entries += [run.event(kind, **({"status": s} if s else {})) for kind, s in LIVES[run.id]]
    entries += [Run("copy").started(mode="replay"), Run("done", "rival").started()]
    store.write(entries, [])
    return store


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "do%e fresh again waits done"),
        ({"limit": 2}, "do%e fresh"),
        ({"limit": 0}, ""),
        ({"before": "fresh", "limit": 2}, "again waits"),
        ({"before": "done"}, ""),
        ({"flow": "other"}, "waits"),
        ({"prefix": "do"}, "do%e done"),
        ({"prefix": "do%"}, "do%e"),
        ({"modes": [Mode.REPLAY]}, "copy"),
        ({"modes": {"live", "replay"}, "limit": 2}, "copy do%e"),
        ({"statuses": [Status.ACCEPTED, Status.WAITING], "limit": 9}, "waits done"),
        ({"statuses": ["waiting"], "limit": 9}, "waits"),
        ({"statuses": ["interrupted"]}, "do%e fresh again"),
        ({"statuses": ["interrupted"], "running": {"again"}}, "do%e fresh"),
        ({"statuses": ["running"], "running": {"again", "done"}}, "again"),
    ],
)
def test_runs_are_listed_newest_first_by_what_is_asked(listed, options, expected):
    own = {name: options[name] for name in options.keys() & {"limit", "before", "running"}}
    wanted = Selection(**{name: options[name] for name in options.keys() - own.keys()})
    own = {"running": (), "before": None, "limit": None} | own
    assert listed.run_ids("acme", wanted, **own) == tuple(expected.split())


def test_paging_from_another_tenants_run_is_refused(listed):
    with refused("run.unknown"):
        listed.run_ids("rival", Selection(), running=(), before="fresh", limit=None)


def test_entries_are_one_tenants_in_order_whatever_the_names_hold(store):
    name = "x'); DROP TABLE events; -- $1 ? é\\"
    own, other, rival = Run(name, name), Run("other", name), Run(name, "rival")
    for number in range(3):
        for run in (own, other, rival):
            run.step(store, number)
    assert store.entries(name, name) == own.entries
    assert store.entries(name, name, after_seq=2) == own.entries[2:]
    assert store.entries("nobody", name) == []
    assert store.entries_of(name, ["other", name, "unknown"]) == {
        "other": other.entries,
        name: own.entries,
        "unknown": [],
    }
    assert store.entries_of(name, []) == {}
    assert store.audit(name, None).ok


def test_calls_may_come_from_different_threads(store):
    run = Run("r")
    for number in range(3):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run.step, store, number).result()
        assert store.entries("acme", "r") == run.entries


def test_citing_runs_are_the_tenants_own_and_no_replays(store):
    runs = [Run("b"), Run("a"), Run("replay"), Run("theirs", "globex"), Run("other")]
    for run in runs:
        run.started(mode="replay" if run.id == "replay" else "live")
        for _ in range(2):
            run.event("artifact.cited", source="r~x" if run.id == "other" else "r~é'\"")
        store.write(run.entries, [])
    assert store.citing_runs("acme", ("r~é'\"",)) == ("b", "a")
    assert store.citing_runs("acme", ("r~",)) == ()
    assert store.citing_runs("acme", ("r~x", "r~é'\"")) == ("b", "a", "other")


def test_citations_are_found_from_the_oldest_of_the_cited_runs_on(store):
    for name, source in [("old", None), ("a", "old~x"), ("new", None), ("b", "new~x")]:
        run = Run(name)
        run.started()
        if source:
            run.event("artifact.cited", source=source)
        store.write(run.entries, [])
    assert store.citing_runs("acme", ("new~x", "old~x")) == ("a", "b")
    assert store.citing_runs("acme", ("new~x",)) == ("b",)


def test_replays_are_found_by_their_source_newest_first(store):
    runs = [Run("first"), Run("second"), Run("theirs", "rival"), Run("other")]
    for run in runs:
        run.started(mode="replay")
        run.event("run.replays", source="x" if run.id == "other" else "r")
        store.write(run.entries, [])
    assert store.replay_ids("acme", "r") == ("second", "first")
    assert store.citing_runs("acme", ("r",)) == ()


def test_the_names_of_flows_labels_and_secrets_are_found(store):
    runs = [Run("a"), Run("b"), Run("theirs", "rival")]
    runs[0].started("refund", labels=[["plan", "pro"], ["é", "1"]])
    runs[1].started("Zed", mode="replay", labels=[["plan", "free"], ["Team", "x"]])
    runs[2].started("other", labels=[["theirs", "1"]])
    for run in runs:
        run.event("secret.used", name=f"KEY_{run.tenant}")
        store.write(run.entries, [])
    assert store.names("acme") == Names(flows=("Zed", "refund"), label_keys=("Team", "plan", "é"))
    assert store.names("nobody") == Names(flows=(), label_keys=())
    assert store.secret_names() == ("KEY_acme", "KEY_rival")
