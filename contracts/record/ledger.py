"""What each budget's owner has spent and reserved.

Amounts are whole numbers, so that no host's decimal context can round them: microseconds for
`seconds`, and for `usd` units of 1e-18 dollars, with finer costs rounded up.
"""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from types import MappingProxyType
from typing import TypeAlias

from attrs import field, frozen

from affidavit.contracts.budgets import DIMENSIONS, Budget, Cost
from affidavit.contracts.names import UNDO_SEGMENT
from affidavit.contracts.results import Spent

Amounts: TypeAlias = Mapping[str, int]

_USD_PLACES = 18


def amounts_of(cost: Cost) -> Amounts:
    return _amounts(cost.tokens, cost.usd)


@lru_cache(maxsize=256)
def _amounts(tokens: int | None, usd: Decimal | None) -> Amounts:
    amounts = {}
    if tokens:
        amounts["tokens"] = tokens
    if usd:
        amounts["usd"] = usd_units(usd)
    return MappingProxyType(amounts)


def usd_units(usd: Decimal) -> int:
    numerator, denominator = usd.as_integer_ratio()
    return int(-(-numerator * 10**_USD_PLACES // denominator))


@lru_cache(maxsize=256)
def limits_of(budget: Budget | None) -> Amounts:
    scales = {"seconds": 10**6, "usd": 10**_USD_PLACES}
    return MappingProxyType(
        {
            dimension: math.floor(Fraction(limit) * scales.get(dimension, 1))
            for dimension in DIMENSIONS
            if (limit := getattr(budget, dimension, None)) is not None
        }
    )


def dollars(units: int) -> Decimal:
    whole, fraction = divmod(units, 10**_USD_PLACES)
    return Decimal(f"{whole}.{f'{fraction:0{_USD_PLACES}}'.rstrip('0'):0<2}")


@frozen
class Shortfall:
    """The budget and dimension that something doesn't fit."""

    account: str
    dimension: str
    for_now: bool = False
    """It would fit if open reservations settled for less."""
    needed: int = field(default=0, eq=False)
    left: int = field(default=0, eq=False)
    tool: str | None = field(default=None, eq=False)
    """The tool whose call didn't fit, if it was a call."""

    def explained(self) -> str | None:
        """What didn't fit, what was left, and how to need less."""
        if not self.needed:
            return None
        needed, left = (
            f"${dollars(amount)}" if self.dimension == "usd" else f"{amount:,}"
            for amount in (self.needed, max(0, self.left))
        )
        if self.tool is None or self.dimension not in ("tokens", "usd"):
            what = f"a call to {self.tool}" if self.tool else "the step"
            return f"{what} needed {needed}, and {left} was left. Raise the budget, or use fewer"
        return (
            f"a call to {self.tool} needed a reserve of {needed}, and {left} was left. Raise the "
            "budget, or lower the tool's reserve, as with a model's limit on output tokens"
        )


class Account:
    """The run, a step or a child flow. What it spends, every account that encloses it spends.

    It doesn't know the accounts under it. That would be a cycle, and a finished run's state would
    have to wait for the garbage collector.
    """

    __slots__ = (
        "active_since",
        "budget",
        "is_exempt",
        "limits",
        "parent",
        "path",
        "reserved",
        "spent",
    )

    def __init__(self, path: str, parent: "Account | None", budget: Budget | None) -> None:
        self.path = path
        self.parent = parent
        self.is_exempt = path.startswith(UNDO_SEGMENT)
        """It is an undo's, which is charged like any other, and stopped by no budget."""
        self.spent: dict[str, int] = {}
        self.reserved: dict[str, int] = {}
        self.active_since: int | None = None
        """The run's active time when this account's clock was last started."""
        self.set_budget(budget)

    def set_budget(self, budget: Budget | None) -> None:
        self.budget = budget
        self.limits = limits_of(budget)

    def enclosing(self) -> Iterator["Account"]:
        account: Account | None = self
        while account is not None:
            yield account
            account = account.parent

    def charge(self, amounts: Amounts, sign: int = 1) -> None:
        for dimension, amount in amounts.items():
            account: Account | None = self
            while account is not None:
                account.spent[dimension] = account.spent.get(dimension, 0) + sign * amount
                account = account.parent

    def reserve(self, amounts: Amounts, sign: int = 1) -> None:
        for dimension, amount in amounts.items():
            account: Account | None = self
            while account is not None:
                account.reserved[dimension] = account.reserved.get(dimension, 0) + sign * amount
                account = account.parent

    def shortfall(self, need: Amounts) -> Shortfall | None:
        """The budget that `need` doesn't fit. With no need, the one that is already overrun."""
        found = None
        account: Account | None = None if self.is_exempt else self
        while account is not None:
            for dimension, limit in account.limits.items():
                if dimension == "seconds":
                    continue
                needed, left = need.get(dimension, 0), limit - account.spent.get(dimension, 0)
                if needed > left:
                    found = Shortfall(account.path, dimension, False, needed, left)
                elif dimension in need and found is None:
                    unreserved = left - account.reserved.get(dimension, 0)
                    if needed > unreserved:
                        found = Shortfall(account.path, dimension, True, needed, unreserved)
            account = account.parent
        return found

    def stop_clock(self, active_us: int) -> None:
        self.spent["seconds"] = self.elapsed_us(active_us)
        self.active_since = None

    def elapsed_us(self, active_us: int) -> int:
        running = 0 if self.active_since is None else active_us - self.active_since
        return self.spent.get("seconds", 0) + running

    def time_left(self, active_us: int) -> tuple[int, "Account"] | None:
        """Microseconds until the nearest enclosing `seconds` limit, and whose that is."""
        nearest = None
        account: Account | None = None if self.is_exempt else self
        while account is not None:
            if "seconds" in account.limits:
                left = account.limits["seconds"] - account.elapsed_us(active_us)
                if nearest is None or left <= nearest[0]:
                    nearest = (left, account)
            account = account.parent
        return nearest

    def statement(self, active_us: int) -> Amounts:
        return MappingProxyType({**self.spent, "seconds": self.elapsed_us(active_us)})


def spent_of(amounts: Amounts) -> Spent:
    counts = {name: amounts.get(name, 0) for name in DIMENSIONS}
    return Spent(
        seconds=counts.pop("seconds") / 10**6,
        usd=dollars(counts.pop("usd")),
        estimated=amounts.get("estimates", 0) > 0,
        **counts,
    )
