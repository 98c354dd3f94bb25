"""Outcomes and spend over time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from attrs import frozen

from affidavit.contracts.reading.runs import moment
from affidavit.contracts.record.ledger import dollars

MOST_PERIODS = 60
_LENGTHS_SECONDS = (1, 5, 15, 60, 300, 900, 3600, 6 * 3600, 86400, 7 * 86400, 28 * 86400)
"""Each divides the next, so that counts made for a shorter one add up to a longer one's."""


class Count(NamedTuple):
    start_us: int
    flow: str
    status: str
    runs: int
    tokens: int
    usd_units: int


@frozen
class Counted:
    """One stretch of the store."""

    counts: tuple[Count, ...]
    times_us: tuple[int, ...]
    """The first and last time at which any of the tenant's runs was sealed, in the range asked."""
    position: int | None
    """Where to go on from, if anywhere."""


@frozen(kw_only=True)
class Period:
    start: datetime
    runs: Mapping[str, int]
    """How many were sealed in it, by status."""
    tokens: int
    usd: Decimal
    """All that those runs spent."""


@frozen(kw_only=True)
class Activity:
    period_seconds: int
    periods: tuple[Period, ...]
    """Oldest first, and only those in which a run was sealed."""
    flows: tuple[str, ...]


def period_us(span_us: int) -> int:
    fitting = (n for n in _LENGTHS_SECONDS if n * 10**6 * (MOST_PERIODS - 1) >= span_us)
    return next(fitting, _LENGTHS_SECONDS[-1]) * 10**6


def activity_of(counts: Iterable[Count], length_us: int) -> Activity:
    groups: dict[int, list[Count]] = {}
    for count in counts:
        groups.setdefault(count.start_us // length_us * length_us, []).append(count)
    periods = []
    for start_us, group in sorted(groups.items()):
        runs: Counter[str] = Counter()
        for count in group:
            runs[count.status] += count.runs
        tokens, units = sum(c.tokens for c in group), sum(c.usd_units for c in group)
        periods.append(
            Period(start=moment(start_us), runs=dict(runs), tokens=tokens, usd=dollars(units))
        )
    flows = sorted({count.flow for group in groups.values() for count in group})
    return Activity(period_seconds=length_us // 10**6, periods=tuple(periods), flows=tuple(flows))
