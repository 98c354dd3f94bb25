"""What a host passes on from its own users is stored as given, or refused with nothing stored."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial
from uuid import uuid4

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import affidavit as af
from affidavit.contracts.values.codec import encode
from tests.fuzz.desk import FLOW, commits, waiting
from tests.fuzz.documents import AWKWARD, costly, typed, values

REFUSED = object()
EAST = timezone(timedelta(hours=23))
TIMES = [when.replace(tzinfo=zone) for when in (datetime.min, datetime.max) for zone in (UTC, EAST)]
ODD = [*AWKWARD, *TIMES, datetime.min, b"a", True, (), {}, Decimal("sNaN"), Decimal("1e-99")]
odd = typed | st.sampled_from(ODD) | st.floats()
anything = odd | st.lists(odd, max_size=2) | st.dictionaries(typed, odd, max_size=2)
names = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=4) | typed


def tried(act, *arguments, **options):
    with commits() as seen:
        try:
            return act(*arguments, **options)
        except af.Refusal as refusal:
            assert not refusal.code.startswith(("runtime.", "store.", "record.")), refusal
            assert len(refusal.message.encode()) < 3000
            assert seen == []
            return REFUSED


@costly
@given(names, st.dictionaries(names, names, max_size=2))
def test_a_run_is_found_by_just_the_session_and_labels_that_it_was_given(host, session, labels):
    run = tried(host.run, FLOW, {"what": "hi"}, session=session, labels=labels)
    if run is not REFUSED:
        found = host.runs(session=session, labels=labels)
        assert found[0].id == run.id
        assert all(one.session == session and labels.items() <= one.labels.items() for one in found)
        assert host.session_items(session, last=2)[0] == {"role": "user", "content": "hi"}
        for key, value in labels.items():
            assert value in [group.key for group in host.spending(by=f"label:{key}").groups]


@costly
@given(
    values({"$int": "0x1", "a": [1.0, {"$str": "b"}]})[1] | odd, st.none() | names, st.booleans()
)
def test_a_signal_arrives_as_it_was_sent(host, value, key, by_session):
    run = host.run(FLOW, {"what": "signal"}, session=str(uuid4()))
    send = partial(host.signal_session, run.session) if by_session else partial(host.signal, run.id)
    if tried(send, "paid", value, idempotency_key=key) is not REFUSED:
        assert encode(host.resume(run.id, FLOW).outputs["work"]) == encode([value])


amounts = st.decimals(0, 10**11).map(str) | st.integers(0, 2**53) | odd
counts = st.integers(0, 2**53) | st.sampled_from(AWKWARD)
QUOTA = {"usd": amounts, "tokens": counts, "per": names, "where": st.dictionaries(names, names)}


@costly
@given(names, st.fixed_dictionaries({"calls": st.integers(0, 9)}, optional=QUOTA))
def test_a_quota_is_listed_as_it_was_declared(host, name, declared):
    ours = host.for_tenant("quotas")
    if (quota := tried(af.Quota, name, **declared)) is not REFUSED:
        ours.set_quota(quota, by="ops")
        assert [report.quota for report in ours.quotas()] == [quota]
        ours.remove_quota(name, by="ops")


NOW = datetime(2025, 1, 31, tzinfo=UTC)
CHOICE = {"flow": "desk", "labels": {"plan": "free"}, "mode": "live", "since": NOW, "until": None}
CALLS = {
    "runs": {**CHOICE, "status": "waiting", "session": "chat", "limit": 5, "before": "signal"},
    "activity": {**CHOICE, "status": None, "session": "chat"},
    "spending": {**CHOICE, "by": "run", "within": ("tool", "think"), "limit": 5, "offset": 0},
    "requests": {"kind": "approval", "session": None, "labels": None, "limit": 5, "offset": 0},
    "session_items": {"session": "chat", "last": 1},
    "session_turns": {"session": "chat", "limit": 1, "before": None},
    "quotas": {"labels": {"plan": "free"}, "limit": 1},
    "experiments": {"limit": 1, "before": None, "tenant": "default"},
    "experiment_report": {"experiment_id": "trial"},
    "signal": {"run_id": "question", "name": "paid", "value": 1, "idempotency_key": None},
    "signal_session": {"session": "chat", "name": "paid", "value": 1, "idempotency_key": None},
    "upgrade": {"flow": FLOW, "by": "ops", "run_ids": ["signal"], "check": True},
    "remove_quota": {"name": "none", "by": "ops"},
    "erase": {"session": "none", "labels": None, "by": "ops"},
}
PLACES = [(method, name) for method, options in CALLS.items() for name in options]


@given(st.sampled_from(PLACES), anything | st.tuples(st.sampled_from(["tool", "label:a"]), odd))
@example(("runs", "status"), -1)
def test_any_one_argument_is_taken_or_refused(host, place, value):
    method, name = place
    tried(getattr(host, method), **CALLS[method] | {name: value})
    assert host.get("all").status == "accepted"


@pytest.mark.parametrize("kind", [af.Budget, af.Cost, partial(af.Quota, "name", calls=1)])
def test_an_amount_is_exact_or_refused(kind):
    @given(st.sampled_from(["usd", "tokens", "seconds"][: 2 + (kind is af.Budget)]), amounts)
    @example("seconds" if kind is af.Budget else "tokens", 10**400)
    def check(name, amount):
        if (made := tried(kind, **{name: amount})) is not REFUSED:
            assert 0 <= getattr(made, name) == (Decimal(amount) if name == "usd" else amount)

    check()


@costly
@given(
    st.dictionaries(st.sampled_from(["to", "cents", "due", "notes"]) | typed, anything, max_size=2)
)
def test_a_tool_gets_edited_arguments_only_of_its_own_types(host, edits):
    request = waiting(host, "approval")
    if tried(host.approve, request.run_id, by="ops", arguments=edits) is not REFUSED:
        sent = host.resume(request.run_id, FLOW).outputs["work"]
        assert [type(each).__name__ for each in sent] == ["str", "int", "date", "dict"]
        assert sent[:2] == [edits.get("to", "shop"), edits.get("cents", 5)]
