"""Keeping a later pass to the order of its record, whatever the speed of the machine."""

from affidavit.contracts.vocabulary import Cut
from tests.contracts.matching.rig import (
    LIVE,
    NOTHING,
    REPLAY,
    RETRY,
    failed,
    history,
    inherited,
    played,
    returned,
    table,
    unknown,
)

RACE = history(
    returned("look:a"),
    returned("look:b"),
    order="ask look:a 2, ask look:b 3, answer look:b, answer look:a",
)
TIMED_OUT = history(
    unknown("look:a", cut=Cut.ABANDONED),
    returned("pay:a"),
    order="ask look:a, leave look:a 200, ask pay:a, answer pay:a",
)
TWO_TASKS = history(
    returned("look:a"),
    returned("pay:a"),
    order="ask look:a 2, answer look:a, ask pay:a 3, answer pay:a",
)


@table(
    (
        "the call that was answered first is answered first",
        RACE,
        LIVE,
        "ask look:a by=1",
        "ask look:b by=2 -> recall",
        "finish look:b -> recall look:a",
        "finish look:a",
    ),
    (
        "the order of asking makes no difference",
        RACE,
        LIVE,
        "ask look:b by=2",
        "ask look:a by=1 -> recall look:b",
        "finish look:b -> recall look:a",
    ),
    (
        "the next answer waits for the caller to yield",
        RACE,
        LIVE,
        "ask look:a by=1",
        "ask look:b by=2 -> recall",
        "return look:b -> deliver",
        "delivered look:b",
        "waiting -> no",
        "yielded -> recall look:a",
    ),
    (
        "a new call waits until the record has been gone through",
        RACE,
        LIVE,
        "ask look:a by=1",
        "ask count:c by=3",
        "ask look:b by=2 -> recall",
        "finish look:b -> recall look:a",
        "finish look:a -> send count:c",
    ),
    (
        "a slow recall is no reason for a stall",
        RACE,
        LIVE,
        "ask look:a by=1",
        "waiting -> yes",
        "ask look:b by=2 -> recall",
        "waiting -> no",
    ),
)
def test_answers_come_in_their_recorded_order(row):
    assert played(row) == row.lines


@table(
    (
        "with no stall if its own task has gone past it",
        history(returned("look:a"), returned("pay:a")),
        LIVE,
        "ask pay:a -> recall",
        "finish pay:a",
        "skipped -> look:a",
        "turns -> skip look:a, ask pay:a, answer pay:a",
    ),
    (
        "with no stall if another read by its tool takes its place",
        history(returned("look:a")),
        LIVE,
        "ask look:b -> send",
    ),
    (
        "after a stall if it was another task's",
        TWO_TASKS,
        LIVE,
        "ask pay:a by=2",
        "waiting -> yes",
        "stall -> recall pay:a",
        "finish pay:a",
        "skipped -> look:a",
    ),
    (
        "not if it is only late",
        TWO_TASKS,
        LIVE,
        "ask pay:a by=2",
        "ask look:a by=1 -> recall",
        "finish look:a -> recall pay:a",
        "skipped -> none",
    ),
    (
        "after a stall if a new write waits behind it",
        history(returned("look:a")),
        LIVE,
        "ask pay:a",
        "stall -> send pay:a",
    ),
    (
        "in the same stall, if the new call that waits behind it is still held",
        history(
            returned("look:a"),
            returned("look:b"),
            returned("pay:a"),
            order="ask look:a 2, ask look:b 3, answer look:a, ask pay:a 2",
        ),
        LIVE,
        "ask look:a by=1",
        "ask think:a by=2",
        "stall -> recall look:a",
    ),
    (
        "with no second stall on the next pass",
        history(
            returned("look:a"), returned("pay:a"), order="skip look:a, ask pay:a 3, answer pay:a"
        ),
        LIVE,
        "ask pay:a by=2 -> recall",
    ),
    (
        "but a write is not passed over without a stall",
        history(returned("pay:a"), returned("look:a")),
        LIVE,
        "ask look:a",
        "stall -> recall look:a",
        "finish look:a",
        "unasked -> pay:a",
    ),
)
def test_a_recorded_read_that_is_not_asked_for_is_passed_over(row):
    assert played(row) == row.lines


@table(
    (
        "a first pass notes where it fired",
        NOTHING,
        LIVE,
        "ask look:a -> send",
        "cancel look:a -> cancelled",
        "leave look:a",
        "turns -> ask look:a, leave look:a",
    ),
    (
        "an asking that is given up before its turn stays in the order",
        history(returned("look:a"), order="ask look:a 2, answer look:a, ask pay:a 3"),
        LIVE,
        "ask pay:a by=2",
        "cancel pay:a -> cancelled",
        "leave pay:a",
        "yielded",
        "ask look:a by=1 -> recall",
        "finish look:a",
        "turns -> ask pay:a, leave pay:a, ask look:a, answer look:a",
    ),
    (
        "a read that timed out is not sent again",
        TIMED_OUT,
        LIVE,
        "ask look:a",
        "cancel look:a -> cancelled",
        "leave look:a",
        "yielded",
        "ask pay:a -> recall",
    ),
    (
        "the wait for it is as long as it was, on top of the stall",
        TIMED_OUT,
        LIVE,
        "ask look:a",
        "patience -> 200",
    ),
    (
        "an answer that came too late is not delivered",
        history(returned("look:a"), order="ask look:a, leave look:a"),
        LIVE,
        "ask look:a",
        "cancel look:a -> cancelled",
    ),
    (
        "one that didn't fire is put off until the answer is there",
        history(returned("look:a")),
        LIVE,
        "ask look:a -> recall",
        "cancel look:a -> put off",
        "return look:a -> deliver",
    ),
    (
        "one that fires early waits for the answers before it",
        history(
            unknown("look:a", cut=Cut.ABANDONED),
            returned("look:b"),
            order="ask look:a 2, ask look:b 3, answer look:b, leave look:a",
        ),
        LIVE,
        "ask look:a by=1",
        "cancel look:a -> put off",
        "ask look:b by=2 -> recall",
        "finish look:b -> let_cancel look:a",
    ),
    (
        "an answer after it waits for it to fire",
        history(
            unknown("look:a", cut=Cut.ABANDONED),
            returned("look:b"),
            order="ask look:a 2, ask look:b 3, leave look:a, answer look:b",
        ),
        LIVE,
        "ask look:a by=1",
        "ask look:b by=2",
        "cancel look:a -> cancelled",
        "leave look:a",
        "yielded -> recall look:b",
    ),
    (
        "if it never fires the read is sent after a stall",
        history(unknown("look:a", cut=Cut.ABANDONED), order="ask look:a, leave look:a"),
        LIVE,
        "ask look:a",
        "stall -> let_cancel look:a, send look:a",
    ),
    (
        "a dropped stream gives its chunks again",
        history(
            unknown("words:a", cut=Cut.ABANDONED, result="chunks"),
            order="ask words:a, drop words:a",
        ),
        LIVE,
        "ask words:a -> recall",
        "fetched words:a",
        "leave words:a 2",
        "yielded",
        "ask pay:a -> send",
    ),
    (
        "reading past the end of a dropped stream diverges",
        history(
            unknown("words:a", cut=Cut.ABANDONED, result="chunks"),
            order="ask words:a, drop words:a",
        ),
        LIVE,
        "ask words:a -> recall",
        "fetched words:a",
        "stall -> diverge words:a",
    ),
)
def test_a_timeout_of_the_step_fires_where_it_fired_in_the_run(row):
    assert played(row) == row.lines


@table(
    (
        "in a first pass",
        NOTHING,
        LIVE,
        "ask look:a by=1 -> send",
        "ask look:b by=2 -> send",
        "return look:b -> deliver",
        "delivered look:b",
        "cancel look:a -> put off",
        "yielded -> let_cancel look:a",
    ),
    (
        "not if that turn is its own",
        NOTHING,
        LIVE,
        "ask look:a by=1 -> send",
        "return look:a -> deliver",
        "cancel look:a -> cancelled",
    ),
    (
        "in a first pass, after another timeout",
        NOTHING,
        LIVE,
        "ask look:a by=1 -> send",
        "ask look:b by=2 -> send",
        "cancel look:b -> cancelled",
        "leave look:b",
        "cancel look:a -> put off",
        "yielded -> let_cancel look:a",
    ),
    (
        "in a replay",
        inherited(
            unknown("look:a", cut=Cut.ABANDONED),
            returned("look:b"),
            order="ask look:a 2, ask look:b 3, answer look:b, leave look:a",
        ),
        REPLAY,
        "ask look:a by=1",
        "ask look:b by=2 -> recall",
        "return look:b -> deliver",
        "delivered look:b",
        "cancel look:a -> put off",
        "yielded -> let_cancel look:a",
    ),
    (
        "in a replay, after another timeout",
        inherited(
            unknown("look:a", cut=Cut.ABANDONED),
            unknown("look:b", cut=Cut.ABANDONED),
            order="ask look:a 2, ask look:b 3, leave look:b, leave look:a",
        ),
        REPLAY,
        "ask look:a by=1",
        "ask look:b by=2",
        "cancel look:b -> cancelled",
        "leave look:b",
        "cancel look:a -> put off",
        "yielded -> let_cancel look:a",
    ),
)
def test_a_timeout_waits_until_the_body_has_rested_from_its_last_turn(row):
    """Otherwise it overtakes, on one pass only, what `wait_for` is still handing to its caller."""
    assert played(row) == row.lines


@table(
    (
        "answers come in the order in which they closed",
        history(returned("look:a", closed=30), returned("look:b"), format=1),
        LIVE,
        "ask look:a by=1",
        "ask look:b by=2 -> recall",
        "finish look:b -> recall look:a",
    ),
    (
        "a read that its step left is not answered",
        history(
            unknown("look:a", cut=Cut.ABANDONED, left=True, waited_us=200),
            returned("pay:a"),
            format=1,
        ),
        LIVE,
        "ask look:a",
        "patience -> 200",
        "cancel look:a -> cancelled",
        "leave look:a",
        "yielded",
        "ask pay:a -> recall",
    ),
    (
        "a second attempt goes on with the calls of both",
        history(returned("pay:a"), failed("look:a", attempt=2), format=1),
        RETRY,
        "ask pay:a -> recall",
        "finish pay:a",
        "ask look:a -> recall",
    ),
    (
        "a changed write diverges",
        history(returned("pay:a"), format=1),
        LIVE,
        "ask pay:b",
        "stall -> diverge pay:b against pay:a",
    ),
    (
        "a map that has no turns starts at once",
        history(returned("pay:a@x"), format=1),
        LIVE,
        "ask map:x -> send",
        "visit x",
        "ask pay:a@x -> recall",
    ),
    (
        "a child flow that has no turns starts at once",
        history(returned("pay:a"), children=(("s/flow:c#0", 5),), format=1),
        LIVE,
        "ask flow:c -> send",
    ),
    (
        "the order is spelt out for the next pass",
        history(returned("look:a"), format=1),
        LIVE,
        "ask look:a -> recall",
        "finish look:a",
        "turns -> ask look:a, answer look:a",
    ),
)
def test_format_1_is_ordered_by_the_events_of_its_calls(row):
    assert played(row) == row.lines


@table(
    (
        "each answer but the last has the gap that the run had",
        history(
            returned("pay:a", took_us=80),
            returned("pay:b", took_us=30),
            order="ask pay:a 2, ask pay:b 3, answer pay:b, answer pay:a",
        ),
        LIVE,
        "ask pay:a by=1",
        "ask pay:b by=2 -> recall",
        "return pay:b -> deliver",
        "gap pay:b -> 50",
        "take pay:b -> recall pay:a",
        "return pay:a -> deliver",
        "gap pay:a -> None",
    ),
    ("a new call has none", history(), LIVE, "ask pay:a -> send", "gap pay:a -> None"),
)
def test_a_thread_is_given_the_time_that_it_had_before_the_next_answer(row):
    assert played(row) == row.lines
