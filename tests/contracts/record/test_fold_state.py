"""What the fold holds, and which payloads a stored event names."""

import gc

import attrs
import pytest

from affidavit.contracts.budgets import Cost
from affidavit.contracts.payloads import ref_of, refs_in
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import after_outcome
from affidavit.contracts.record.fold import fold_events
from affidavit.contracts.record.transitions import IllegalEvent
from affidavit.contracts.values.jsontext import dumps_text
from affidavit.contracts.vocabulary import CallStatus, Effect, Mode, RequestKind

REF = ref_of(b"")
FLOW = e.Admission("flow", "", REF, (), "", "")


def nested_run():
    events = (
        e.RunStarted(FLOW, Mode.LIVE, ""),
        e.StepStarted("a"),
        e.StepStarted("b"),
        e.ChildStarted("a/flow:1", "a", FLOW),
        e.StepStarted("a/flow:1/c"),
    )
    return fold_events("tenant", "run", ((event, 0) for event in events))


def test_nothing_in_a_runs_accounts_leads_back_to_itself():
    for account in nested_run().accounts.values():
        parts = gc.get_referents(account)
        for part in parts:
            assert part is not account
            if isinstance(part, dict | list | type(account)):
                parts += gc.get_referents(part)


def test_each_account_comes_just_ahead_of_those_beneath_it():
    paths = [account.path for account in nested_run().accounts_under("")]
    assert paths == ["", "a", "a/flow:1", "a/flow:1/c", "b"]


def test_a_void_call_takes_a_receipt_only_if_it_was_sent():
    fold = nested_run()
    sent, unsent = (e.Call(name, "b", "b", "pay", Effect.WRITE, "", REF) for name in "xy")
    for event in (e.CallIntent(sent), e.CallVoid("x", "ops"), e.CallLeft(unsent)):
        fold.apply(event, 0)
    assert {state.status for state in fold.calls.values()} == {CallStatus.VOID}
    fold.apply(e.CallReceipt("x", REF), 0)
    assert fold.calls["x"].status is CallStatus.RETURNED
    with pytest.raises(IllegalEvent, match="never sent"):
        fold.apply(e.CallReceipt("y", REF), 0)


def test_a_child_flows_record_has_its_own_requests_and_products_in_order_and_no_others():
    fold, child = nested_run(), "a/flow:1"
    for number, step in enumerate((f"{child}/c", "b", child, "a")):
        fold.apply(e.RequestOpened(f"r{number}", RequestKind.BUDGET, step, account=step), number)
        fold.apply(e.EvidenceGiven(f"{step}/e", step, "tests", True), number)
    record = fold.freeze(child)
    assert [state.request for state in record.requests] == list(record.pending)
    assert [request.id for request in record.pending] == fold.unclosed_under(child) == ["r0", "r2"]
    assert (record.opened_us, set(record.products)) == (
        {"r0": 0, "r2": 2},
        {f"{child}/c/e", f"{child}/e"},
    )
    assert [request.id for request in fold.freeze().pending] == ["r0", "r1", "r2", "r3"]


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"a": REF, "b": [REF, REF]}, 3),
        ({"a": f'said "{REF}'}, 0),
        ({"a": f':"{REF}"'}, 0),
        ({"a": REF + "0", "b": REF[:-1], "c": " " + REF}, 0),
    ],
)
def test_only_a_whole_string_is_a_reference(fields, count):
    assert refs_in(dumps_text(fields)) == [REF] * count


def test_an_outcome_changes_only_its_own_fields_of_a_call():
    call = e.Call("id", "a", "a", "look", Effect.READ, "", REF)
    numbers = [field.name for field in attrs.fields(e.CallState) if field.type is int]
    distinct = {name: number for number, name in enumerate(numbers, 1)}
    before = e.CallState(call, CallStatus.SENT, **distinct, approved=True, repeats="other")
    receipt = e.CallReceipt("id", REF, Cost(tokens=5), by="reconcile")
    assert after_outcome(before, receipt, 100, 200) == attrs.evolve(
        before,
        status=CallStatus.RETURNED,
        result=REF,
        cost=receipt.cost,
        by="reconcile",
        ended_us=200,
        failed_again=0,
        lease_us=0,
        taken_us=0,
    )
