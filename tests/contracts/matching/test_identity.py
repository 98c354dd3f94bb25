"""Which calls are the same call: equal writes, partials and methods."""

from affidavit.contracts.vocabulary import CallStatus
from tests.contracts.matching.rig import (
    LIVE,
    NOTHING,
    REPLAY,
    RETRY,
    history,
    inherited,
    played,
    recorded,
    returned,
    table,
)

ANN_THEN_BOB = history(returned("pay:a", on="ann"), returned("pay:a#1", on="bob"))


@table(
    (
        "if the first happens the second is marked as a repeat",
        NOTHING,
        LIVE,
        "ask pay:a by=1 -> send",
        "ask pay:a' by=2",
        "finish pay:a -> send pay:a#1 repeating pay:a",
    ),
    (
        "if the first fails the second is simply sent",
        NOTHING,
        LIVE,
        "ask pay:a by=1 -> send",
        "ask pay:a' by=2",
        "fail pay:a -> deliver",
        "take pay:a -> send pay:a#1",
    ),
    (
        "a third waits for the second if the first fails",
        NOTHING,
        LIVE,
        "ask pay:a by=1 -> send",
        "ask pay:a' by=2",
        "ask pay:a'' by=3",
        "fail pay:a -> deliver",
        "take pay:a -> send pay:a#1",
        "finish pay:a' -> send pay:a#2 repeating pay:a#1",
    ),
    (
        "waiting for an equal write is no divergence",
        NOTHING,
        LIVE,
        "ask pay:a by=1 -> send",
        "ask pay:a' by=2",
        "waiting -> no",
        "stall",
    ),
    (
        "a repeatable write is not held",
        NOTHING,
        LIVE,
        "ask pay:a by=1 repeatable -> send",
        "ask pay:a' by=2 repeatable -> send pay:a#1",
    ),
    (
        "identical reads are not held",
        NOTHING,
        LIVE,
        "ask look:a by=1 -> send",
        "ask look:a' by=2 -> send look:a#1",
    ),
    (
        "writes with other arguments are not held",
        NOTHING,
        LIVE,
        "ask pay:a by=1 -> send",
        "ask pay:b by=2 -> send",
    ),
    (
        "writes in different items are not held",
        NOTHING,
        LIVE,
        "ask map:xy -> send",
        "visit x",
        "visit y",
        "ask pay:a@x -> send",
        "ask pay:a@y -> send",
    ),
    (
        "writes on different objects are not held",
        NOTHING,
        LIVE,
        "ask pay:a by=1 on=ann -> send",
        "ask pay:a' by=2 on=bob -> send pay:a#1",
    ),
    (
        "equal writes on record need no asking",
        history(
            returned("pay:a"),
            returned("pay:a#1"),
            order="ask pay:a 2, ask pay:a#1 3, answer pay:a, answer pay:a#1",
        ),
        LIVE,
        "ask pay:a by=1",
        "ask pay:a' by=2 -> recall",
        "finish pay:a -> recall pay:a#1",
    ),
)
def test_a_write_is_held_while_an_identical_one_has_yet_to_return(row):
    assert played(row) == row.lines


@table(
    (
        "the same values are recalled",
        history(returned("pay:a", bound="x")),
        LIVE,
        "ask pay:a bound=x -> recall",
    ),
    (
        "other values diverge at once",
        history(returned("pay:a", bound="x")),
        LIVE,
        "ask pay:a bound=y -> diverge against pay:a",
    ),
    (
        "no approval carries over to other values",
        history(recorded(CallStatus.REQUESTED, "pay:a", bound="x", approved=True, tries=0)),
        LIVE,
        "ask pay:a bound=y -> diverge against pay:a",
    ),
    (
        "other values diverge in a replay",
        inherited(returned("look:a", bound="x")),
        REPLAY,
        "ask look:a bound=y -> diverge against look:a",
    ),
    (
        "a fork reads anew with other values",
        inherited(returned("look:a", bound="x")),
        LIVE,
        "ask look:a bound=y -> send",
    ),
    (
        "a fork doesn't write anew with other values",
        inherited(returned("pay:a", bound="x")),
        LIVE,
        "ask pay:a bound=y",
        "stall -> diverge pay:a against pay:a",
    ),
    (
        "a call of format 1 matches any",
        history(returned("pay:a"), format=1),
        LIVE,
        "ask pay:a bound=y -> recall",
    ),
)
def test_the_bound_values_of_a_partial_must_be_those_on_record(row):
    assert played(row) == row.lines


@table(
    (
        "calls on two objects are different calls",
        NOTHING,
        LIVE,
        "ask pay:a on=ann -> send",
        "finish pay:a",
        "ask pay:a' on=bob -> send pay:a#1",
    ),
    (
        "each object gets its own result in any order",
        history(
            returned("pay:a", on="ann"),
            returned("pay:a#1", on="bob"),
            order="ask pay:a 2, ask pay:a#1 3, answer pay:a#1, answer pay:a",
        ),
        LIVE,
        "ask pay:a by=1 on=bob",
        "ask pay:a' by=2 on=ann -> recall pay:a#1",
        "finish pay:a -> recall",
    ),
    (
        "the only object is the same one in a changed state",
        history(returned("pay:a", on="ann")),
        LIVE,
        "ask pay:a on=ann.richer -> recall",
    ),
    (
        "one with another name is another object",
        history(returned("pay:a", on="ann")),
        LIVE,
        "ask pay:a on=bob -> ambiguous",
    ),
    (
        "a changed object is told from another by its name",
        ANN_THEN_BOB,
        LIVE,
        "ask pay:a on=ann.richer -> recall",
    ),
    (
        "another object is not taken for one that still exists",
        history(returned("pay:a", on="ann")),
        RETRY,
        "ask pay:a on=ann.other beside=ann",
        "ask pay:a' by=1 on=ann -> recall, send pay:a#1",
    ),
    (
        "a changed object can't be told from two namesakes on record",
        history(returned("pay:a", on="ann"), returned("pay:a#1", on="ann.poorer")),
        LIVE,
        "ask pay:a on=ann.richer -> ambiguous",
    ),
    (
        "a task's unknown object waits for the recorded one",
        history(returned("look:a", on="ann")),
        RETRY,
        "ask look:a by=1 on=ann.other",
        "ask look:a' by=2 on=ann -> recall, send look:a#1",
    ),
    (
        "after a stall it is taken for the recorded one",
        history(returned("pay:a", on="ann")),
        RETRY,
        "ask pay:a by=1 on=ann.richer",
        "stall -> recall pay:a",
    ),
    (
        "the recorded object turning up after that stops the pass",
        history(returned("pay:a", on="ann")),
        LIVE,
        "ask pay:a on=ann.richer -> recall",
        "finish pay:a",
        "ask pay:a' on=ann -> ambiguous",
    ),
    (
        "reads on objects that look alike are told apart in sequence",
        history(returned("look:a", on="ann"), returned("look:a#1", on="ann#1")),
        LIVE,
        "ask look:a on=ann -> recall",
        "finish look:a",
        "ask look:a' on=ann' -> recall look:a#1",
    ),
    (
        "writes on them are not",
        history(returned("pay:a", on="ann"), returned("pay:a#1", on="ann#1")),
        LIVE,
        "ask pay:a on=ann -> ambiguous",
    ),
    (
        "objects that look alike can't be told apart in tasks",
        history(returned("pay:a", on="ann"), returned("pay:a#1", on="ann#1")),
        LIVE,
        "ask pay:a by=1 on=ann -> ambiguous",
    ),
    (
        "format 1 matches objects in sequence",
        history(returned("pay:a"), returned("pay:a#1"), format=1),
        LIVE,
        "ask pay:a on=ann -> recall",
        "finish pay:a",
        "ask pay:a' on=bob -> recall pay:a#1",
    ),
    (
        "format 1 can't tell two objects apart in tasks",
        history(returned("pay:a", closed=30), returned("pay:a#1"), format=1),
        LIVE,
        "ask pay:a by=1 on=ann",
        "ask pay:a' by=2 on=bob -> ambiguous",
    ),
)
def test_a_method_never_gets_the_result_of_another_object(row):
    assert played(row) == row.lines
