"""How long a write that was cut may still land."""

import pytest

from affidavit.contracts.record.calls import settle_left_seconds
from affidavit.contracts.vocabulary import Cut
from tests.contracts.matching.rig import unknown

CUT_AT_SECONDS = 100
ROWS = {
    "all of it is left at a timeout": (Cut.TIMEOUT, 10, 0, 10),
    "it counts from a cancellation": (Cut.ABANDONED, 10, 4, 6),
    "it counts from a stop": (Cut.STOPPED, 10, 9.5, 0.5),
    "it counts from when a crash was noticed": (Cut.CRASH, 10, 1, 9),
    "none is left at its end": (Cut.TIMEOUT, 10, 10, 0),
    "none is left after its end": (Cut.CRASH, 10, 3600, 0),
    "a clock that was set back adds nothing": (Cut.TIMEOUT, 10, -50, 10),
    "a tool that raised has nothing under way": (Cut.ERROR, 10, 0, 0),
    "zero turns it off": (Cut.TIMEOUT, 0, 0, 0),
}


@pytest.mark.parametrize(("cut", "settle", "passed", "left"), ROWS.values(), ids=ROWS)
def test_a_cut_write_may_land_until_settle_seconds_have_passed(cut, settle, passed, left):
    state = unknown("pay:a", cut=cut, ended_us=CUT_AT_SECONDS * 10**6)
    now_us = round((CUT_AT_SECONDS + passed) * 10**6)
    assert settle_left_seconds(state, settle, None, now_us) == left
