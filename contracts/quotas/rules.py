"""Which quotas bind a run, where their periods lie, and whether a call fits.

Amounts are whole numbers, as in the ledger of a budget.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from attrs import evolve

from affidavit.contracts.budgets import Budget, Exhaustion
from affidavit.contracts.labels import Labels
from affidavit.contracts.limits import MAX_QUOTAS, microseconds, moment
from affidavit.contracts.record.events import QuotaRemoved, QuotaSet, Shortage
from affidavit.contracts.record.ledger import dollars, limits_of
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Lack, Mode, Period

QUOTA_CHAIN = "~quota:"
"""With an id after it, the run id of a change to a quota. No run's id can hold a `~`."""
DIMENSIONS = ("calls", "tokens", "usd")
Counts: TypeAlias = Sequence[int]
"""An amount in each of `DIMENSIONS`."""
FOR_EVER = 2**63 - 1
LENGTHS_US = {Period.MINUTE: 60 * 10**6, Period.HOUR: 3600 * 10**6, Period.DAY: 86_400 * 10**6}


def period_around(period: Period | None, at_us: int) -> tuple[int, int]:
    """Its first microsecond, and the first of the next."""
    if period is None:
        return -FOR_EVER, FOR_EVER
    if length_us := LENGTHS_US.get(period):
        start_us = at_us - at_us % length_us
        return start_us, start_us + length_us
    return _month_around(at_us - at_us % LENGTHS_US[Period.DAY])


@lru_cache(maxsize=8)
def _month_around(midnight_us: int) -> tuple[int, int]:
    first = moment(midnight_us).replace(day=1)
    following = (first + timedelta(days=31)).replace(day=1)
    return microseconds("at", first), microseconds("at", following)


class Standing(NamedTuple):
    """A quota that is in force."""

    id: str
    """Of the change that first set it. Its use goes by this, so one that was removed has none."""
    first_us: int
    revision: str
    """The id of the change that last set it."""
    terms: QuotaSet
    limits: tuple[int | None, ...]
    """In each of `DIMENSIONS`."""

    @classmethod
    def of(cls, id: str, first_us: int, revision: str, terms: QuotaSet) -> "Standing":
        limits = limits_of(Budget(calls=terms.calls, tokens=terms.tokens, usd=terms.usd))
        return cls(id, first_us, revision, terms, tuple(map(limits.get, DIMENSIONS)))


@lru_cache(maxsize=4096)
def standing_from(quota_id: str, first_us: int, revision: str, terms: str) -> Standing:
    """As a store keeps it, with its terms as JSON."""
    return Standing.of(quota_id, first_us, revision, structure(loads(terms), QuotaSet))


class Allowance(NamedTuple):
    """The part of a quota that a run draws on."""

    quota: Standing
    value: str
    """Of the label `per`, or empty, which no label's value is."""


def is_news(standing: Mapping[str, Standing], change: QuotaSet | QuotaRemoved) -> bool:
    """Whether it changes a tenant's quotas, which are given by name. A misfit is refused."""
    name, before = change.name, standing.get(change.name)
    if isinstance(change, QuotaRemoved):
        if before is None:
            hint = suggestion(name, standing) or " List the quotas to see their names."
            raise Refusal("quota.unknown", f"There is no quota {name!r}.{hint}")
    elif before is None and len(standing) >= MAX_QUOTAS:
        raise Refusal(
            "quota.invalid",
            f"The tenant has {MAX_QUOTAS:,} quotas, which is the limit. Remove one. To give each "
            "of many customers an allowance, use one quota with per=.",
        )
    elif before is not None and before.terms.per != change.per:
        raise Refusal(
            "quota.invalid",
            f"Quota {name!r} has per={before.terms.per!r}, and what was spent can't be divided "
            f"anew by per={change.per!r}. Use another name, or remove it and start from zero.",
        )
    return before is None or evolve(change, by=before.terms.by) != before.terms


def allowances(
    quotas: Iterable[Standing], mode: str | None, labels: Mapping[str, str]
) -> tuple[Allowance, ...]:
    """Those of a run. A replay's fresh calls are no customer's doing, and a dry run makes none."""
    if mode == Mode.DRY_RUN:
        return ()
    if mode in (Mode.REPLAY, Mode.EXPERIMENT):
        return tuple(Allowance(q, "") for q in quotas if not (q.terms.where or q.terms.per))
    return tuple(
        Allowance(quota, labels.get(quota.terms.per or "", ""))
        for quota in quotas
        if all(labels.get(key) == value for key, value in quota.terms.where)
    )


def listed_allowances(
    quotas: Iterable[Standing], labels: Labels | None
) -> Sequence[tuple[Standing, str | None]]:
    """By name, those of a run with these labels, or else all. `None` stands for every value."""
    ordered = sorted(quotas, key=lambda quota: quota.terms.name)
    if labels is not None:
        return allowances(ordered, Mode.LIVE, dict(labels))
    return [(quota, None if quota.terms.per else "") for quota in ordered]


class Demand(NamedTuple):
    """What a call asks of its quotas."""

    at_us: int
    need: tuple[int | None, ...]
    """In each of `DIMENSIONS`. `None` is what its reserve doesn't state."""
    is_paid: bool
    is_inside_tool: bool
    """The reservation that it would wait for may be that of the tool around it."""


def shortage_in(
    allowance: Allowance, demand: Demand, used: Counts, in_flight: Counts
) -> Shortage | None:
    """`used` has calls in flight at their reserve. `in_flight` is the part that may yet settle."""
    quota, found = allowance.quota, []
    for dimension, limit, need, spent, open_ in zip(
        DIMENSIONS, quota.limits, demand.need, used, in_flight, strict=True
    ):
        if limit is None or not (need or demand.is_paid):
            continue
        if need is None:
            lack = Lack.UNRESERVED
        elif need <= limit - spent:
            continue
        elif need > limit > 0:
            lack = Lack.TOO_LARGE
        elif need <= limit - spent + open_ and not demand.is_inside_tool:
            lack = Lack.RESERVED
        else:
            lack = Lack.PARKED if quota.terms.on_exhaustion is Exhaustion.WAIT else Lack.SPENT
        end_us = period_around(quota.terms.period, demand.at_us)[1]
        most, taken, wanted = (_shown(dimension, each) for each in (limit, spent, need or 0))
        # No period brings room to a limit of 0.
        until_us = end_us if limit and end_us != FOR_EVER else None
        name, value = quota.terms.name, allowance.value or None
        figures = most, taken, wanted, value, until_us
        found.append(Shortage(name, quota.revision, dimension, lack, *figures, quota.id))
    return gravest(found) if found else None


def room_left(allowance: Allowance, demand: Demand, used: Counts) -> tuple[int | None, ...]:
    """How much more could have been used in each dimension, for a call that fits to fit still."""
    return tuple(
        None if limit is None or not (need or demand.is_paid) else limit - spent - (need or 0)
        for limit, need, spent in zip(allowance.quota.limits, demand.need, used, strict=True)
    )


_GRAVITY = {lack: rank for rank, lack in enumerate(Lack)}


def gravest(shortages: Iterable[Shortage]) -> Shortage | None:
    """The one that decides: a failure before a wait, and of waits, the one that lasts longest."""
    return min(shortages, key=lambda s: (_GRAVITY[s.lack], -(s.until_us or FOR_EVER)), default=None)


def _shown(dimension: str, amount: int) -> Decimal:
    return dollars(amount) if dimension == "usd" else Decimal(amount)


def figures_of(shortage: Shortage) -> dict[str, object]:
    """The `arguments` of its request."""
    number = Decimal if shortage.dimension == "usd" else int
    return {
        "quota": shortage.quota,
        "value": shortage.value,
        "dimension": shortage.dimension,
        "limit": number(shortage.limit),
        "used": number(shortage.used),
    }


def explained(shortage: Shortage, tool: str) -> str:
    """What didn't fit, and what to do. It has no full stop, like the summary of a `Stop`."""
    dimension = shortage.dimension
    limit, used, needed = (
        f"${amount}" if dimension == "usd" else f"{amount:,}"
        for amount in (shortage.limit, shortage.used, shortage.needed)
    )
    if dimension != "usd":
        needed += " " + (dimension.removesuffix("s") if shortage.needed == 1 else dimension)
    quota = f"quota {shortage.quota!r}" + (f" for {shortage.value!r}" if shortage.value else "")
    if shortage.lack is Lack.UNRESERVED:
        return (
            f"A call to {tool} is paid for and reserves no {dimension}, which {quota} limits. "
            "Give the tool's reserve an upper bound, or 0 if it is free"
        )
    if shortage.lack is Lack.TOO_LARGE:
        return (
            f"A call to {tool} reserves {needed}, above the whole limit of {limit} "
            f"in {quota}. Raise the limit, or lower the tool's reserve"
        )
    said = f"A call to {tool} needs {needed}, and {quota} has used {used} of {limit}"
    if shortage.until_us is None:
        return said
    return f"{said} in the period that ends at {moment(shortage.until_us):%Y-%m-%d %H:%M} UTC"
