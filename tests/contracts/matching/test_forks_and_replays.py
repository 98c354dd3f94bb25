"""Passes that are answered from another run's record."""

from affidavit.contracts.matching.history import ANOTHER_ATTEMPT, MatchPolicy
from affidavit.contracts.vocabulary import Cut
from tests.contracts.matching.rig import (
    LIVE,
    NOTHING,
    REPLAY,
    failed,
    history,
    inherited,
    key_of,
    played,
    returned,
    table,
    unknown,
)

SLOW_READ = inherited(returned("look:a", took_us=300))
MAY_PACE = MatchPolicy(sends=False, may_pace_us=1000)
PACED = MatchPolicy(sends=False, may_pace_us=1000, paced=True)
REPEAT_PAY = MatchPolicy(repeats=frozenset({key_of("pay:a")}))
CUT = MatchPolicy(sends=False, was_cut=True)


@table(
    (
        "the parent's outcomes are recalled",
        inherited(returned("look:a"), returned("pay:a")),
        LIVE,
        "ask look:a -> recall",
        "finish look:a",
        "ask pay:a -> recall",
        "finish pay:a",
        "ask pay:b -> send",
    ),
    (
        "a changed prompt is sent at once",
        inherited(returned("think:a"), returned("pay:a")),
        LIVE,
        "ask think:b -> send",
    ),
    (
        "a changed write diverges",
        inherited(returned("pay:a")),
        LIVE,
        "ask pay:b",
        "stall -> diverge pay:b against pay:a",
    ),
    (
        "an adopted write answers one that differs",
        inherited(returned("pay:a"), adopt=True),
        LIVE,
        "ask pay:b -> recall from pay:a",
        "return pay:b -> deliver",
    ),
    (
        "an adopted write answers only once",
        inherited(returned("pay:a"), adopt=True),
        LIVE,
        "ask pay:b -> recall from pay:a",
        "finish pay:b",
        "ask pay:c -> send",
    ),
    (
        "an adopted write that is asked for unchanged answers no other",
        inherited(returned("pay:a"), adopt=True),
        LIVE,
        "ask pay:a -> recall",
        "finish pay:a",
        "ask pay:b -> send",
    ),
    (
        "the adopted write of the same tool is preferred",
        inherited(returned("mail:a"), returned("pay:a"), adopt=True),
        LIVE,
        "ask pay:b -> recall from pay:a",
    ),
    (
        "a write that is set aside holds nothing back",
        inherited(returned("pay:a"), set_aside=True),
        LIVE,
        "ask pay:b -> send",
    ),
    (
        "a write to repeat doesn't wait for the parent's later writes",
        inherited(returned("mail:a")),
        REPEAT_PAY,
        "ask pay:a -> send",
        "finish pay:a",
        "ask mail:a -> recall",
    ),
    (
        "a write to repeat takes no adopted answer",
        inherited(returned("mail:a"), adopt=True),
        REPEAT_PAY,
        "ask pay:a -> send",
    ),
    (
        "a write to repeat has no rival",
        inherited(returned("pay:a", step="other")),
        REPEAT_PAY,
        "ask pay:a -> send",
    ),
    (
        "a write to repeat waits for the fork's own recorded writes",
        history(returned("mail:a")),
        REPEAT_PAY,
        "ask pay:a",
        "stall -> diverge pay:a against mail:a",
    ),
    (
        "a changed copy of a write to repeat is held like any other",
        inherited(returned("mail:a")),
        REPEAT_PAY,
        "ask pay:b",
        "stall -> diverge pay:b against mail:a",
    ),
    (
        "a write that an earlier fork repeated is not sent with other bound values",
        inherited(returned("pay:a", bound="north")),
        REPEAT_PAY,
        "ask pay:a bound=south",
        "stall -> diverge pay:a against pay:a",
    ),
    (
        "the same write in another step is a rival",
        inherited(returned("pay:a", step="other")),
        LIVE,
        "ask pay:a -> diverge against pay:a",
    ),
    (
        "a different write in another step is none",
        inherited(returned("pay:a", step="other")),
        LIVE,
        "ask pay:b -> send",
    ),
    (
        "a rival that is adopted is recalled",
        inherited(returned("pay:a", step="other"), adopt=True),
        LIVE,
        "ask pay:a -> recall from pay:a",
    ),
    (
        "a write of the parent may be left out",
        inherited(returned("pay:a")),
        LIVE,
        "end",
        "unasked -> none",
    ),
)
def test_a_fork_repeats_no_write_of_its_parent(row):
    assert played(row) == row.lines


@table(
    (
        "the record is recalled and no turns are noted",
        inherited(returned("look:a"), returned("pay:a")),
        REPLAY,
        "ask look:a -> recall",
        "finish look:a",
        "ask pay:a -> recall",
        "finish pay:a",
        "turns -> none",
    ),
    (
        "an unrecorded read diverges after a stall",
        NOTHING,
        REPLAY,
        "ask look:a",
        "waiting -> yes",
        "stall -> diverge look:a",
    ),
    (
        "an unrecorded read that is cancelled in time is no difference",
        NOTHING,
        REPLAY,
        "ask look:a by=1",
        "cancel look:a -> cancelled",
        "leave look:a",
        "yielded",
        "stall",
    ),
    (
        "a read in the place of a recorded one diverges at once",
        inherited(returned("look:a")),
        REPLAY,
        "ask look:b -> diverge",
    ),
    (
        "a stray write diverges at once",
        NOTHING,
        REPLAY,
        "ask pay:a -> diverge",
    ),
    (
        "an unrecorded read in a tool's code diverges at once",
        NOTHING,
        MatchPolicy(sends=False, attempt=ANOTHER_ATTEMPT),
        "ask look:a -> diverge",
    ),
    (
        "a new child flow is run so that its steps show the difference",
        NOTHING,
        REPLAY,
        "ask flow:c -> send",
    ),
    (
        "a fresh tool is sent and the others are recalled",
        inherited(returned("think:a"), returned("pay:a")),
        MatchPolicy(sends=False, fresh=frozenset({"think"})),
        "ask think:a -> send",
        "finish think:a",
        "ask pay:a -> recall",
    ),
    (
        "a fresh tool is sent with new arguments too",
        inherited(returned("think:a")),
        MatchPolicy(sends=False, fresh=frozenset({"think"})),
        "ask think:b -> send",
    ),
    (
        "a timeout that fired fires again",
        inherited(
            unknown("look:a", cut=Cut.ABANDONED),
            returned("pay:a"),
            order="ask look:a, leave look:a, ask pay:a, answer pay:a",
        ),
        REPLAY,
        "ask look:a",
        "cancel look:a -> cancelled",
        "leave look:a",
        "yielded",
        "ask pay:a -> recall",
    ),
    (
        "a timeout that didn't fire is put off",
        inherited(returned("look:a")),
        REPLAY,
        "ask look:a -> recall",
        "cancel look:a -> put off",
        "return look:a -> deliver",
    ),
    (
        "a call that is still waiting for its turn at the end is counted",
        inherited(
            returned("look:a"),
            returned("look:b"),
            order="ask look:a 2, ask look:b 3, answer look:b, answer look:a",
        ),
        REPLAY,
        "ask look:a by=1",
        "end -> recall look:a",
        "return look:a",
    ),
)
def test_a_replay_sends_nothing_but_its_fresh_tools(row):
    assert played(row) == row.lines


@table(
    (
        "a failure takes as long as it did",
        inherited(failed("look:a", took_us=300), returned("look:b")),
        REPLAY,
        "ask look:a -> recall in 300",
    ),
    (
        "an answer that can't end the step comes at once",
        inherited(returned("look:a", took_us=300), returned("look:b", took_us=200)),
        REPLAY,
        "ask look:a -> recall",
        "finish look:a",
        "ask look:b -> recall in 200",
    ),
    (
        "a write beside a failure is a difference",
        inherited(failed("look:a", took_us=300), order="ask look:a 2, answer look:a"),
        REPLAY,
        "ask look:a by=1 -> recall in 300",
        "ask pay:a by=2 -> diverge",
    ),
    (
        "a stray write that may come of haste asks for a paced pass",
        SLOW_READ,
        MAY_PACE,
        "ask look:a -> recall in 300",
        "finish look:a",
        "ask pay:a -> pace",
    ),
    (
        "in the paced pass it is a difference",
        SLOW_READ,
        PACED,
        "ask look:a -> recall in 300",
        "finish look:a",
        "ask pay:a -> diverge",
    ),
    (
        "in the paced pass every answer takes as long as it did",
        inherited(returned("look:a", took_us=300), returned("look:b")),
        PACED,
        "ask look:a -> recall in 300",
    ),
    (
        "a run that took too long gets no paced pass",
        inherited(returned("look:a", took_us=1001)),
        MAY_PACE,
        "ask look:a -> recall in 1001",
        "finish look:a",
        "ask pay:a -> diverge",
    ),
    (
        "a write in the place of a recorded one gets no paced pass",
        inherited(returned("look:a", took_us=300), returned("pay:a")),
        MAY_PACE,
        "ask look:a -> recall",
        "finish look:a",
        "ask pay:b -> diverge",
    ),
    (
        "a resume is not paced",
        history(failed("look:a", took_us=300)),
        LIVE,
        "ask look:a -> recall",
    ),
)
def test_a_replay_gives_other_work_the_time_that_it_had(row):
    assert played(row) == row.lines


@table(
    (
        "the record is spent after its last answer",
        inherited(returned("look:a")),
        CUT,
        "spent -> no",
        "ask look:a -> recall",
        "spent -> no",
        "finish look:a",
        "spent -> yes",
    ),
    (
        "a write past the end is held and is no difference",
        inherited(returned("look:a")),
        CUT,
        "ask look:a -> recall",
        "finish look:a",
        "ask pay:a",
        "spent -> yes",
    ),
    (
        "the call that was cut is not sent",
        inherited(unknown("pay:a", cut=Cut.STOPPED)),
        CUT,
        "ask pay:a",
        "spent -> yes",
    ),
    (
        "a changed write before the end is a difference",
        inherited(returned("look:a"), returned("pay:a")),
        CUT,
        "ask look:a -> recall",
        "finish look:a",
        "ask pay:b -> diverge",
    ),
    (
        "a child flow of format 1 is waited for",
        inherited(children=(("s/flow:c#0", 0),), format=1),
        CUT,
        "spent -> no",
        "ask flow:c -> send",
        "finish flow:c",
        "spent -> yes",
    ),
)
def test_the_replay_of_a_step_that_was_cut_ends_where_its_record_does(row):
    assert played(row) == row.lines
