import pytest

from affidavit.contracts.record.indexes import AT_ONCE
from affidavit.contracts.summaries.listings import DueSelection, RequestSelection, Selection
from affidavit.contracts.vocabulary import Mode
from tests.storage.records import Run

LATER = 2 * 10**15
PLANS = ("f" * 64,)


@pytest.fixture(params=["in one commit", "one at a time", "each by a new runtime"])
def store(request, opened):
    """Rows that are worked out from memory must be those that are worked out from the tables."""
    names = "answered", "timer", "resumed", "sealed", "closed", "dry"
    answered, timer, resumed, sealed, closed, dry = map(Run, names)
    entries = [
        answered.started(session="chat", labels=[["a", "b"], ["c", 'd"]']]),
        timer.started("other", labels=[["b", "a"]]),
        *(run.started() for run in (resumed, sealed, closed, Run("timer", "rival"))),
        dry.started(mode=Mode.DRY_RUN),
        answered.event("session.queued", session="chat"),
        *(
            run.event("request.opened", id="a", request_kind="approval")
            for run in (answered, sealed)
        ),
        answered.event("request.opened", id="b", request_kind="question", expires_us=LATER),
        timer.event("request.opened", id="c", request_kind="timer", expires_us=LATER),
        *(run.event("run.paused", status="waiting") for run in (answered, resumed, sealed)),
        *(run.event("run.paused", status="waiting", due_us=LATER) for run in (timer, dry)),
        closed.event("run.paused", status="interrupted"),
        answered.event("request.answered", id="a"),
        resumed.event("run.resumed"),
        sealed.event("run.sealed", status="cancelled"),
    ]
    if request.param == "each by a new runtime":
        for first in range(0, len(entries) - 4, 6):
            with opened() as store:
                store.write(entries[first : first + 6], [])
        entries = entries[18:]
    with opened() as store:
        for commit in [entries] if request.param == "in one commit" else [[e] for e in entries]:
            store.write(commit, [])
        yield store


def test_runs_that_are_running_or_were_left(store):
    assert store.unpaused_runs() == (("rival", "timer"), ("acme", "resumed"))
    end, runs = store.runnable_runs(None, ("refund",), 0)
    assert (end, [run[:4] for run in runs]) == (
        21,
        [
            ("acme", "resumed", 20, False),
            ("acme", "closed", 18, True),
            ("rival", "timer", 6, False),
        ],
    )
    assert [run[1] for run in store.runnable_runs(("acme",), ("refund",), 18)[1]] == ["resumed"]
    assert store.runnable_runs(None, ("other",), 0)[1] == ()
    assert [*store.queued({("acme", "answered"), ("acme", "timer")})] == [
        ("acme", "answered", "chat")
    ]


def test_due_runs_come_in_order_and_only_until_they_were_seen(store):
    def due(after=(-1, 0), limit=9, **options):
        wanted = {"tenants": None, "flows": ("refund", "other"), "plans": PLANS} | options
        return store.due_runs(DueSelection(**wanted), after, limit)[1]

    first, second = (AT_ONCE, 19, "acme", "answered"), (LATER, 16, "acme", "timer")
    assert due() == due(plans=("0",), other_plans=True) == (first, second)
    assert (
        due(limit=1) == due(flows=("refund",)) == due(seen_position=18, seen_us=LATER) == (first,)
    )
    assert due(after=first[:2]) == due(seen_position=19, seen_us=LATER - 1) == (second,)
    assert due(tenants=("rival",)) == due(other_plans=True) == due(tenants=()) == ()


def test_runs_are_listed_by_whether_they_are_due(store):
    def due(now_us, **options):
        wanted = Selection(due_by_us=now_us, **options)
        return store.run_ids("acme", wanted, running=(), before=None, limit=None)

    assert due(LATER - 1) == due(LATER, session="chat") == ("answered",)
    assert due(LATER) == due(LATER, statuses=("waiting",)) == ("dry", "timer", "answered")


def test_open_requests_are_found_oldest_first(store):
    def found(tenant="acme", limit=9, offset=0, **options):
        wanted = RequestSelection(**{"now_us": LATER - 1} | options)
        assert store.request_count(tenant, wanted) == len(store.open_requests(tenant, wanted, 9, 0))
        return store.open_requests(tenant, wanted, limit, offset)

    question, timer = (11, "answered", "b"), (12, "timer", "c")
    assert found() == found(kinds=("timer", "question")) == (question, timer)
    assert found(now_us=LATER) == (timer,)
    assert found(limit=1) == found(session="chat") == found(kinds=("question",)) == (question,)
    assert found(labels=(("a", "b"), ("c", 'd"]'))) == (question,)
    assert found(after=11) == found(offset=1) == found(labels=(("b", "a"),)) == (timer,)
    assert (
        found("rival")
        == found(labels=(("a", "b"), ("b", "a")))
        == found(labels=(("c", "d"),))
        == ()
    )
