"""Failures that a step went on from."""

import pytest

from affidavit.contracts.matching.failures import Replacements
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import Order
from affidavit.contracts.vocabulary import CallStatus, Effect, TurnKind
from tests.contracts.matching.rig import (
    LIVE,
    RETRY,
    failed,
    history,
    inherited,
    played,
    returned,
    table,
)


@table(
    *(
        (
            f"{call} stands once a model has answered after it",
            history(failed(call), returned("think:b"), failed("think:c")),
            RETRY,
            f"ask {call} -> recall",
            f"finish {call}",
            "ask think:b -> recall",
            "finish think:b",
            "ask think:c -> send",
        )
        for call in ("look:a", "pay:a", "think:a")
    ),
    *(
        (
            rule,
            history(failed("look:a"), returned("think:b"), order=f"ask look:a 1, {turns}"),
            RETRY,
            f"ask look:a -> {move}",
        )
        for rule, turns, move in (
            (
                "it stands if it was delivered before the model was asked",
                "answer look:a, ask think:b 1, answer think:b",
                "recall",
            ),
            (
                "a model that was asked before it was delivered was not told",
                "ask think:b 2, answer look:a, answer think:b",
                "send",
            ),
            (
                "nor was one told of a failure that was never delivered",
                "leave look:a, ask think:b 1, answer think:b",
                "send",
            ),
        )
    ),
    (
        "a model call that failed holds the step to nothing",
        history(failed("look:a"), failed("think:a")),
        RETRY,
        "ask look:a -> send",
    ),
    (
        "a write that clears up after a read leaves it to be made anew",
        history(failed("look:a"), returned("mail:a")),
        RETRY,
        "ask look:a -> send",
    ),
    (
        "another item's model was not told",
        history(returned("think:a@y"), failed("look:a@x"), returned("think:b@y")),
        RETRY,
        "ask map:xy -> send",
        "visit x",
        "ask look:a@x -> send",
    ),
)
def test_a_retry_keeps_a_failure_that_a_model_may_have_been_told_of(row):
    assert played(row) == row.lines


@table(
    (
        "the write of an unfinished step is missed",
        inherited(returned("pay:a"), returned("mail:a"), owed=True),
        LIVE,
        "ask pay:a -> recall",
        "finish pay:a",
        "unasked -> mail:a",
    ),
    (
        "so is one in a map",
        inherited(returned("pay:a@x"), owed=True),
        LIVE,
        "unasked -> pay:a@x",
    ),
    ("that of a finished step is not", inherited(returned("pay:a")), LIVE, "unasked -> none"),
)
def test_a_fork_owes_the_writes_of_a_step_that_did_not_finish(row):
    assert played(row) == row.lines


@table(
    (
        "a failure takes as long as it did",
        inherited(failed("look:a", took_us=70)),
        LIVE,
        "ask look:a -> recall in 70",
    ),
    ("a result doesn't", inherited(returned("look:a", took_us=70)), LIVE, "ask look:a -> recall"),
)
def test_a_fork_leaves_time_for_the_work_beside_an_inherited_failure(row):
    assert played(row) == row.lines


@pytest.mark.parametrize(
    ("turns", "is_replaced"),
    [
        ("ask:card ask:mail ask:cash answer:card", False),
        ("ask:card ask:mail answer:card ask:cash", True),
        ("ask:card ask:mail leave:card ask:cash answer:card", True),
        ("ask:card ask:mail answer:card", True),
        ("ask:card ask:mail ask:cash", True),
        ("", True),
    ],
)
def test_writes_asked_for_before_a_recorded_error_was_delivered_replace_nothing(turns, is_replaced):
    def write(tool, status, opened):
        call = e.Call(tool, "step", "step", tool, Effect.WRITE, "", "")
        return e.CallState(call, status, 1, opened, 0, closed=opened + 1)

    failed = write("card", CallStatus.FAILED, 1)
    later = [write(tool, CallStatus.RETURNED, 3) for tool in ("mail", "cash")]
    pairs = (turn.split(":") for turn in turns.split())
    order = Order(1, tuple(e.Turn(TurnKind(kind), key) for kind, key in pairs))
    assert Replacements([failed, *later], {}, {}, order).replaced(failed) is is_replaced
