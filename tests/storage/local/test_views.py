import json
from datetime import datetime
from decimal import Decimal

import pytest

from affidavit.contracts.budgets import Cost
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry, entry_hash, next_entry
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.vocabulary import (
    CallStatus,
    Cut,
    Effect,
    Mode,
    RequestKind,
    Result,
    Status,
    Verdict,
)
from tests.storage.records import opened, sql

CENT, DIME = Cost(tokens=1, usd="0.01"), Cost(tokens=10, usd="0.10")
FLOW = e.Admission(
    name="refund",
    fingerprint="f",
    plan="plan",
    inputs=(e.Input("order", "in"),),
    inputs_digest="d",
    policy="p",
)


def call(name):
    return e.Call(name, "pay", "pay", "refund", Effect.WRITE, "d", "arguments")


def unknown(name):
    asked = e.RequestOpened(f"ask {name}", RequestKind.UNKNOWN_OUTCOME, "pay", call(name))
    return e.CallIntent(call(name), DIME), e.CallUnknown(name, Cut.CRASH), asked


def approval(name):
    return e.RequestOpened(f"ask {name}", RequestKind.APPROVAL, "pay", call(name))


BUSY = [
    e.StepStarted("look"),
    e.StepFailed("look", "error", final=False),
    e.StepStarted("look", attempt=2),
    e.StepFinished("look", "out"),
    e.Found("", "limit", ("look",), Result.PASSED),
    e.Found("", "tone", ("look", "order"), Result.FAILED, blocking=False, calls=("a", "b")),
    e.StepStarted("pay"),
    e.ChildStarted("pay/flow:0", "pay", FLOW),
    e.CallIntent(call("retried"), DIME),
    e.CallFailed("retried", "error", CENT, final=False),
    e.CallIntent(call("retried"), DIME),
    e.CallReceipt("retried", "result", CENT),
    *unknown("open"),
    *unknown("happened"),
    e.RequestAnswered("ask happened", "ops", True, "given"),
    *unknown("void"),
    e.RequestAnswered("ask void", "ops", False),
    approval("approved"),
    e.RequestAnswered("ask approved", "ops", True),
    approval("denied"),
    e.RequestAnswered("ask denied", "ops", False, "no"),
    e.RequestOpened("ask answered", RequestKind.QUESTION, "pay", call("answered")),
    e.RequestAnswered("ask answered", "ops", True, "said"),
    e.CallDenied(call("guarded"), "rule"),
    e.CallReused(
        e.CallState(call("reused"), CallStatus.RETURNED, 1, 1, 0, result="old", cost=DIME)
    ),
    e.CallIntent(call("sent"), DIME),
    e.RequestOpened("question", RequestKind.BUDGET, None),
    e.RunPaused(Status.WAITING),
]
STOP = e.Stop(Status.FAILED, "budget.usd", "out of money")
RUNS = {
    "busy": [e.RunStarted(FLOW, Mode.LIVE, "1"), *BUSY],
    "cut": [e.RunStarted(FLOW, Mode.LIVE, "1"), e.RunPaused(Status.WAITING), e.RunResumed()],
    "failed": [e.RunStarted(FLOW, Mode.LIVE, "1"), e.RunSealed(Status.FAILED, "p", STOP)],
    "replay": [
        e.RunStarted(FLOW, Mode.REPLAY, "1", parent="busy"),
        *BUSY,
        e.RunSealed(Status.NON_CERTIFIABLE, "p", verdict=Verdict.ACCEPTABLE),
    ],
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("views")
    with opened(path) as store:
        for run_id, events in RUNS.items():
            entry = None
            for second, event in enumerate(events):
                entry = next_entry(entry, "acme", run_id, event, second * 1_000_000, [])
                store.write([entry], [], sync=False)
    return path


def test_runs_has_a_row_for_each_run_with_its_status_and_spend(path):
    columns = "run_id, flow, status, calls, tokens, usd, stop_code, ended_at"
    assert sql(path, f"SELECT {columns} FROM runs ORDER BY run_id") == [
        ("busy", "refund", "waiting", 6, 22, Decimal("0.22"), None, None),
        ("cut", "refund", "interrupted", 0, 0, 0, None, None),
        ("failed", "refund", "failed", 0, 0, 0, "budget.usd", datetime(1970, 1, 1, 0, 0, 1)),
    ]


def test_steps_has_a_row_for_each_step_however_many_attempts(path):
    assert sql(path, "SELECT step, kind, status, attempts, output FROM steps ORDER BY seq") == [
        ("look", "step", "finished", 2, "out"),
        ("pay", "step", "suspended", 1, None),
    ]


def test_calls_has_a_row_for_each_call_with_its_latest_outcome_and_all_its_cost(path):
    columns = "call_id, status, dispatches, usd, estimated, result, error, decided_by"
    assert sql(path, f"SELECT {columns} FROM calls ORDER BY seq") == [
        ("retried", "returned", 2, Decimal("0.02"), False, "result", None, None),
        ("open", "unknown", 1, Decimal("0.10"), True, None, None, None),
        ("happened", "returned", 1, Decimal("0.10"), True, "given", None, "ops"),
        ("void", "void", 1, None, False, None, None, "ops"),
        ("approved", "requested", 0, None, False, None, None, None),
        ("denied", "denied", 0, None, False, None, "no", "ops"),
        ("answered", "returned", 0, None, False, "said", None, "ops"),
        ("guarded", "denied", 0, None, False, None, None, "rule"),
        ("reused", "returned", 0, None, False, "old", None, None),
        ("sent", "sent", 1, None, False, None, None, None),
    ]
    assert sql(path, "SELECT DISTINCT step, tool, effect FROM calls") == [
        ("pay", "refund", "write")
    ]


def test_artifacts_has_inputs_and_outputs(path):
    query = """
        SELECT artifact_id, scope, ref FROM artifacts
        WHERE run_id IN ('busy', 'replay') ORDER BY seq
    """
    assert sql(path, query) == [
        ("busy~order", "input", "in"),
        ("busy~look", "output", "out"),
        ("busy~pay/flow:0/order", "input", "in"),
    ]


def test_findings_restores_the_defaults_that_events_leave_out(path):
    assert sql(
        path, "SELECT rule, targets, result, blocking, engine, calls FROM findings ORDER BY seq"
    ) == [
        ("limit", ["look"], "passed", True, "check", []),
        ("tone", ["look", "order"], "failed", False, "check", ["a", "b"]),
    ]


def test_replays_are_listed_apart(path):
    query = "SELECT replay_id, run_id, verdict FROM replays"
    assert sql(path, query) == [("replay", "busy", "acceptable")]


def stored(event):
    return event.kind, unstructure(event)


def repeat(name, *answer):
    yield stored(e.RequestOpened(f"ask {name}", RequestKind.REPEAT, "pay", call(name)))
    if answer:
        yield stored(e.RequestAnswered(f"ask {name}", "ops", *answer))


def test_a_refused_call_and_a_denied_repeat_have_outcomes_that_cost_nothing(tmp_path):
    def refused(name):
        bound = {**unstructure(call(name)), "bound": "values", "receiver": "account"}
        return "call.refused", {"call": bound, "error": "why"}

    def failed(name):
        return map(stored, [e.CallIntent(call(name), DIME), e.CallFailed(name, "error", CENT)])

    events = [
        stored(e.RunStarted(FLOW, Mode.LIVE, "1", format=2, backend="asyncio")),
        refused("refused"),
        ("calls.ordered", {"path": "pay", "attempt": 1, "start": 0, "turns": ["refused"]}),
        *repeat("held"),
        *repeat("denied", False, "first"),
        *repeat("approved", True),
        stored(e.CallIntent(call("approved"), DIME)),
        stored(e.CallReceipt("approved", "second", CENT)),
        *failed("later refused"),
        refused("later refused"),
        *failed("later denied"),
        *repeat("later denied", False, "first"),
    ]
    with opened(tmp_path) as store:
        link = ""
        for seq, (kind, body) in enumerate(events, 1):
            fields = "acme", "r", seq, seq, kind, json.dumps(body)
            link = entry_hash(link, *fields)
            store.write([Entry(*fields, link)], [], sync=False)
    columns = "call_id, status, dispatches, usd, estimated, result, error, decided_by"
    assert sql(tmp_path, f"SELECT {columns} FROM calls ORDER BY seq") == [
        ("refused", "failed", 0, None, False, None, "why", None),
        ("held", "requested", 0, None, False, None, None, None),
        ("denied", "returned", 0, None, False, "first", None, "ops"),
        ("approved", "returned", 1, Decimal("0.01"), False, "second", None, None),
        ("later refused", "failed", 1, Decimal("0.01"), False, None, "why", None),
        ("later denied", "returned", 1, Decimal("0.01"), False, "first", None, "ops"),
    ]
    assert sql(tmp_path, "SELECT calls, usd FROM runs") == [(3, Decimal("0.03"))]
