"""Outcomes and spend over time, as bars."""

from collections import Counter
from datetime import timedelta
from decimal import Decimal

from attrs import frozen

import affidavit as af

HEIGHT = 96
OUTCOMES = (
    *("accepted", "non_certifiable", "cancelled", "failed", "rejected"),
    *("interrupted", "waiting", "running"),
)
_FEWEST_SLOTS = 16


@frozen
class Column:
    period: af.Period
    left: float
    """In percent, as `width` is."""
    width: float
    outcomes: list[tuple[str, float, float]]
    """Each with its top and its height."""
    spend_height: float


@frozen
class Charts:
    columns: list[Column]
    runs: Counter[str]
    most_runs: int
    tokens: int
    usd: Decimal
    estimated_calls: int
    estimated_usd: Decimal
    most_spend: Decimal | int
    """In dollars, or in tokens if no money was spent."""
    length: timedelta


def draw_charts(activity: af.Activity) -> Charts:
    periods, length = activity.periods, timedelta(seconds=activity.period_seconds)
    usd, tokens = sum((p.usd for p in periods), Decimal(0)), sum(p.tokens for p in periods)
    spends: list[Decimal | int] = [period.usd if usd else period.tokens for period in periods]
    most_runs = max((sum(period.runs.values()) for period in periods), default=0)
    most_spend = max(spends, default=0)
    slots = [(period.start - periods[0].start) // length for period in periods]
    slot_width = 100 / (max(slots, default=0) + 1)
    width = min(slot_width, 100 / _FEWEST_SLOTS) * 0.8
    columns, runs = [], Counter[str]()
    for period, slot, spend in zip(periods, slots, spends, strict=True):
        runs.update(period.runs)
        top, outcomes = float(HEIGHT), []
        for status in filter(period.runs.get, OUTCOMES):
            top -= (height := period.runs[status] / most_runs * HEIGHT)
            outcomes.append((status, round(top, 1), round(max(height, 1), 1)))
        left = round((slot + 0.5) * slot_width - width / 2, 2)
        spend_height = round(float(spend) / float(most_spend or 1) * HEIGHT, 1)
        columns.append(Column(period, left, round(width, 2), outcomes, spend_height))
    guessed = sum(p.estimated_calls for p in periods)
    guessed_usd = sum((p.estimated_usd for p in periods), Decimal(0))
    return Charts(columns, runs, most_runs, tokens, usd, guessed, guessed_usd, most_spend, length)
