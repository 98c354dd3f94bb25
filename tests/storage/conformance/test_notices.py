from affidavit.storage.notices import MOST_NEW
from tests.storage.records import Run

SECOND = 10**6


def seal(store, run_id, tenant="acme"):
    run = Run(run_id, tenant)
    store.write([run.started(), run.event("run.sealed", status="accepted")], [])


def deliver(store, tenants=None, now_us=0):
    owed = store.owed_notices(tenants, now_us).owed
    for each in owed:
        store.settle_notice(tenants, each, None)
    return [each.run_id for each in owed]


def test_notices_are_owed_from_their_beginning_and_until_they_are_settled(store):
    seal(store, "before")
    store.begin_notices(("acme",))
    seal(store, "ours")
    seal(store, "unheard", "rival")
    store.begin_notices(None)
    seal(store, "theirs", "rival")
    assert store.owed_notices(None, 0) == store.owed_notices(None, 0)
    assert deliver(store, ("acme",)) == ["ours"]
    assert deliver(store) == ["theirs"]
    assert deliver(store) == []


def test_a_long_backlog_comes_in_batches(store):
    store.begin_notices(None)
    for run_id in (run_ids := [f"r{number}" for number in range(MOST_NEW + 1)]):
        seal(store, run_id)
    assert [deliver(store), deliver(store)] == [run_ids[:-1], run_ids[-1:]]


def test_one_that_failed_is_tried_again_with_backoff_and_holds_up_no_other(opened):
    with opened() as store:
        store.begin_notices(None)
        seal(store, "fails")
        [owed] = store.owed_notices(None, 0).owed
        store.settle_notice(None, owed, 0)
    with opened() as store:
        seal(store, "next")
        assert deliver(store) == ["next"]
        assert store.owed_notices(None, 0).retry_us == SECOND
        [again] = store.owed_notices(None, SECOND).owed
        store.settle_notice(None, again, SECOND)
        assert deliver(store, now_us=3 * SECOND - 1) == []
        assert deliver(store, now_us=3 * SECOND) == ["fails"]
        assert store.owed_notices(None, 9 * SECOND).retry_us is None
