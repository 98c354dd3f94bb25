from decimal import Decimal

import pytest

from affidavit.contracts.summaries.listings import Selection, activity_of
from affidavit.contracts.summaries.spending import SpendingSelection
from tests.storage.either import sql
from tests.storage.records import Run, refused


def send(run, call, tool="think", effect="model", **reserve):
    run.event("call.intent", call={"id": call, "tool": tool, "effect": effect}, reserve=reserve)


def pay(run, call, usd, tool="think", **more):
    send(run, call, tool, usd="9", model="asked")
    run.event("call.receipt", id=call, cost={"usd": usd, "tokens": 1, "model": "big"}, **more)


def spending(store, by="run", tenant="acme", **options):
    return store.spending(tenant, SpendingSelection(**{"by": by, "runs": Selection()} | options))


def sums(store, by="run", **options):
    groups = spending(store, by, **options).groups
    return [(group.key, group.calls, str(group.usd), group.estimated_calls) for group in groups]


def activity(store, running=(), **options):
    [period] = activity_of(store.count("acme", Selection(**options), running=running)).periods
    return period.runs, str(period.usd), period.estimated_calls


def test_a_runs_spending_is_whole_after_every_event_whoever_wrote_the_last(opened):
    run, expected, odd = Run("long"), [], "a\"]'"
    run.started(labels=[["customer", odd]])
    for calls in range(1, 21):
        pay(run, f"c{calls}", "0.10")
        expected += [(calls, Decimal(calls + 89) / 10, 1), (calls, Decimal(calls) / 10, 0)]
    send(run, "doubted", "refund", "write", usd="5")
    run.event("call.unknown", id="doubted")
    run.event("request.opened", id="r", request_kind="unknown_outcome", call={"id": "doubted"})
    run.event("run.paused", status="waiting")
    run.event("request.answered", id="r", granted=False)
    run.event("run.resumed")
    run.event("run.sealed", status="failed")
    expected += [(21, 7, 1)] * 4 + [(21, 2, 0)] * 3
    steps = list(zip(run.entries, [(0, 0, 0), *expected], strict=True))
    for part in (steps[:6], steps[6:38], steps[38:45], steps[45:]):
        with opened() as store:
            for entry, figures in part:
                store.write([entry], [])
                for by in ("tool", "label:customer"):
                    total = spending(store, by).total
                    assert (total.calls, total.usd, total.estimated_calls) == figures
                assert Decimal(activity(store)[1]) == figures[1]
    with opened() as store:
        assert sums(store, "model") == [("big", 20, "2.00", 0), (None, 1, "0.00", 0)]
        assert sums(store, within=("label:customer", odd)) == [("long", 21, "2.00", 0)]
        period = {"since_us": run.entries[3].at_us, "until_us": run.entries[35].at_us}
        assert sums(store, **period) == [("long", 16, "1.60", 0)]
        assert sums(store, "tool", **period) == [("think", 16, "1.60", 0)]
        assert store.audit(None, None).ok


@pytest.fixture
def runs():
    old, new, running, dry = map(Run, ("old", "new", "running", "dry"))
    theirs = Run("old", "rival")
    old.started(labels=[["plan", "pro"]], session="chat")
    running.started("other", labels=[["plan", "pro"]])
    dry.started(mode="dry-run")
    for run in (new, theirs):
        run.started()
    for run in (old, new, dry, theirs):
        pay(run, "a", "1")
        pay(run, "b", "2", "search", estimated=True)
        run.event("run.sealed", status="accepted")
    pay(running, "a", "4")
    return [entry for run in (old, new, running, dry, theirs) for entry in run.entries]


def test_groups_are_ordered_cut_and_narrowed(store, runs):
    store.write(runs, [])
    running, new, old = ("running", 1, "4.00", 0), ("new", 2, "3.00", 1), ("old", 2, "3.00", 1)
    assert sums(store) == [running, new, old]
    assert sums(store, limit=1, offset=1) == sums(store, within=("label:plan", None)) == [new]
    for options in ({"limit": 0}, {"offset": 3}):
        cut = spending(store, **options)
        assert (cut.groups, cut.group_count, cut.total.usd) == ((), 3, 10)
    search, think = (1, "2.00", 1), (1, "1.00", 0)
    assert sums(store, within=("tool", "search")) == [("new", *search), ("old", *search)]
    assert sums(store, within=("flow", "other")) == [running]
    assert sums(store, "tool", within=("run", "old")) == [("search", *search), ("think", *think)]
    by_plan = sums(store, "label:plan", within=("tool", "search"))
    assert by_plan == [(None, *search), ("pro", *search)]
    pro = Selection(labels=(("plan", "pro"),))
    assert sums(store, "model", runs=pro) == [("big", 3, "7.00", 1)]
    assert sums(store, tenant="rival") == [old]
    for nothing in (("model", "asked"), ("model", None), ("run", None), ("run", "nobody")):
        assert spending(store, within=nothing).group_count == 0


def test_activity_has_the_listed_runs_by_their_start_and_all_that_they_spent(store, runs):
    assert store.count("acme", Selection(), running=()).counts == ()
    store.write(runs, [])
    assert activity(store, ["running"]) == ({"accepted": 3, "running": 1}, "13.00", 3)
    assert activity(store, statuses=("interrupted",)) == ({"interrupted": 1}, "4.00", 0)
    assert activity(store, until_us=runs[0].at_us + 1)[1] == "13.00"
    for one in ({"session": "chat"}, {"modes": ("dry-run",)}):
        assert activity(store, **one) == ({"accepted": 1}, "3.00", 1)
    assert activity(store, labels=(("plan", "pro"),), statuses=("accepted", "running"))[1] == "3.00"
    assert store.count("acme", Selection(since_us=runs[0].at_us + 1), running=()).counts == ()


@pytest.mark.parametrize("is_sealed", [False, True])
def test_an_unreadable_cost_stops_no_commit_and_is_refused_and_not_left_out(store, is_sealed):
    run = Run("odd")
    run.started(labels=[1, ["a"], ["b", None], ["plan", "pro"]])
    pay(run, "a", "1")
    costs = [{"usd": "free"}, {"usd": "1e999999999"}, {"usd": []}, {"tokens": 2**63}, {"model": 1}]
    for number, cost in enumerate(costs):
        send(run, f"c{number}", **cost)
    send(run, "d", None)
    run.event("call.intent", call=None)
    run.event("call.receipt", id=[])
    if is_sealed:
        run.event("run.sealed", status="failed")
    store.write(run.entries, [])
    with refused("record.tampered", "event 4 of run 'odd'"):
        spending(store)
    assert sums(store, "label:plan", until_us=run.entries[3].at_us) == [("pro", 1, "1.00", 0)]
    assert spending(store, tenant="rival").groups == ()
    assert activity(store)[1:] == ("1.00", 8)


def test_a_cost_too_great_to_add_up_is_marked(store):
    run = Run("dear")
    run.started()
    for call in "abc":
        pay(run, call, "1e100")
    store.write(run.entries, [])
    assert sums(store) == [("dear", 3, f"{3 * 10**14}.00", 3)]


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE run_charges SET usd = 0 WHERE started = 1",
        "UPDATE run_charges SET tool = 'other' WHERE started = 1",
        "DELETE FROM {starts} WHERE run_id = 'new'",
        "UPDATE {starts} SET flow = 'other' WHERE run_id = 'new'",
        "UPDATE {seals} SET status = 'failed' WHERE {started} = 1",
    ],
)
def test_an_audit_finds_a_change_to_what_is_listed_or_added_up(opened, either_store, runs, edit):
    with opened() as store:
        store.write(runs, [])
        assert store.audit(None, None).ok
    names = {"starts": "run_starts", "seals": "run_seals", "started": "started"}
    if isinstance(either_store, str):
        names = {"starts": "runs", "seals": "runs", "started": "position"}
    sql(either_store, statement := edit.format(**names))
    with opened() as store:
        [problem] = store.audit("acme", None).problems
    assert f"the index {statement.replace(' FROM', '').split()[1]} was changed" in problem
