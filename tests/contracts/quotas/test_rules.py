"""Where periods lie, and which shortage decides."""

from datetime import datetime

import pytest

from affidavit.contracts.budgets import Exhaustion
from affidavit.contracts.limits import microseconds
from affidavit.contracts.quotas.rules import (
    Allowance,
    Demand,
    Standing,
    gravest,
    period_around,
    shortage_in,
)
from affidavit.contracts.record.events import QuotaSet
from affidavit.contracts.vocabulary import Period


def us(text):
    return microseconds("at", datetime.fromisoformat(f"{text}+00:00"))


def shortage(need, used, in_flight=0, *, inside=False, **terms):
    quota = Standing.of("id", 0, "id", QuotaSet("name", "ann", **{"tokens": 10, **terms}))
    demand = Demand(0, (1, need, None), is_paid=True, is_inside_tool=inside)
    return shortage_in(Allowance(quota, ""), demand, (0, used, 0), (0, in_flight, 0))


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        ("minute", "2028-02-29T23:59", "2028-03-01T00:00"),
        ("hour", "2028-02-29T23:00", "2028-03-01T00:00"),
        ("day", "2028-02-29T00:00", "2028-03-01T00:00"),
        ("month", "2028-02-01T00:00", "2028-03-01T00:00"),
        ("month", "2027-12-01T00:00", "2028-01-01T00:00"),
    ],
)
def test_a_period_has_its_first_and_last_microsecond(period, start, end):
    bounds = us(start), us(end)
    assert {period_around(Period(period), at) for at in (bounds[0], bounds[1] - 1)} == {bounds}


@pytest.mark.parametrize(
    ("found", "lack"),
    [
        (shortage(4, 6), None),
        (shortage(5, 6), "spent"),
        (shortage(5, 6, 1), "reserved"),
        (shortage(6, 6, 1), "spent"),
        (shortage(5, 6, 1, inside=True), "spent"),
        (shortage(0, 11), "spent"),
        (shortage(11, 0, on_exhaustion=Exhaustion.WAIT), "too_large"),
        (shortage(11, 0, tokens=0, on_exhaustion=Exhaustion.WAIT), "parked"),
        (shortage(None, 0), "unreserved"),
    ],
)
def test_what_a_call_lacks(found, lack):
    assert (found and found.lack) == lack


def test_a_failure_comes_before_a_wait_and_a_longer_wait_before_a_shorter():
    minute, day, for_good = (
        shortage(5, 6, period=period, on_exhaustion=Exhaustion.WAIT)
        for period in (Period.MINUTE, Period.DAY, None)
    )
    ranked = [shortage(5, 6), for_good, day, minute, shortage(5, 6, 1)]
    assert [gravest(reversed(ranked[place:])) for place in range(5)] == ranked
