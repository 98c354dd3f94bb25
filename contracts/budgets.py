"""Limits, costs and retry schedules, as users declare them."""

import sys
from decimal import Decimal, InvalidOperation
from enum import StrEnum
from typing import Any

from attrs import Attribute, field, frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.refusals import Refusal

DIMENSIONS = (
    "seconds",
    "steps",
    "calls",
    "tokens",
    "usd",
    "artifacts",
    "artifact_bytes",
    "evidence",
    "events",
)
LONGEST_LABEL = 200


def _invalid(name: str, value: object, wanted: str) -> Refusal:
    return Refusal("budget.invalid", f"{name}={value!r:.80} is not valid. Give {wanted}.")


def _dollars(value: Decimal | str | int | None) -> Decimal | None:
    if value is None:
        return None
    wanted = 'an exact amount of zero or more, as a string such as "0.50" or a Decimal'
    if type(value) not in (Decimal, str, int):
        raise _invalid("usd", value, wanted)
    try:
        amount = Decimal(value)
    except InvalidOperation:
        raise _invalid("usd", value, wanted) from None
    if not amount.is_finite() or amount < 0 or abs(amount.adjusted()) > 100:
        raise _invalid("usd", value, wanted)
    return amount


def _count(_: object, attribute: "Attribute[Any]", value: object) -> None:
    if value is not None and (type(value) is not int or value < 0):
        raise _invalid(attribute.name, value, "a whole number of zero or more")
    if isinstance(value, int) and value >= 2**53:
        raise _invalid(attribute.name, value, f"at most {2**53 - 1:,}")


def _label(_: object, attribute: "Attribute[Any]", value: object) -> None:
    if value is not None and not (
        type(value) is str and value.isprintable() and len(value) <= LONGEST_LABEL
    ):
        raise _invalid(attribute.name, value, f"a name of at most {LONGEST_LABEL} characters")


def checked_seconds(name: str, value: object) -> float:
    most = sys.float_info.max
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        raise _invalid(name, value, "a finite number of zero or more")
    return float(value)


def _seconds(value: float | None) -> float | None:
    return None if value is None else checked_seconds("seconds", value)


def _delay(value: float) -> float:
    return checked_seconds("backoff", value)


class Exhaustion(StrEnum):
    FAIL = "fail"
    WAIT = "wait"


def _exhaustion(value: str) -> Exhaustion:
    if value not in tuple(Exhaustion):
        raise _invalid("on_exhaustion", value, "'fail' or 'wait'")
    return Exhaustion(value)


@frozen(kw_only=True)
class Budget:
    """Upper limits for a run, a step or a child flow. A dimension left out has none.

    With `on_exhaustion="wait"` the run waits for a person to raise the limit instead of failing.
    """

    seconds: float | None = field(default=None, converter=_seconds)
    steps: int | None = field(default=None, validator=_count)
    calls: int | None = field(default=None, validator=_count)
    tokens: int | None = field(default=None, validator=_count)
    usd: Decimal | None = field(default=None, converter=_dollars)
    artifacts: int | None = field(default=None, validator=_count)
    artifact_bytes: int | None = field(default=None, validator=_count)
    evidence: int | None = field(default=None, validator=_count)
    events: int | None = field(default=None, validator=_count)
    on_exhaustion: Exhaustion = field(default=Exhaustion.FAIL, converter=_exhaustion)


@frozen(kw_only=True)
class Cost:
    """What one call reserves or costs. `None` means unknown, which is never taken for free."""

    tokens: int | None = field(default=None, validator=_count)
    usd: Decimal | None = field(default=None, converter=_dollars)
    estimated: bool = False
    """From a `cost` function: the call cost something that this doesn't state exactly."""
    provider: str | None = field(default=None, validator=_label, metadata=ADDED)
    model: str | None = field(default=None, validator=_label, metadata=ADDED)
    input_tokens: int | None = field(default=None, validator=_count, metadata=ADDED)
    """With the cached ones. This and the next two say how `tokens` divide, and bind no budget."""
    cached_tokens: int | None = field(default=None, validator=_count, metadata=ADDED)
    output_tokens: int | None = field(default=None, validator=_count, metadata=ADDED)

    def exceeds(self, other: "Cost") -> bool:
        """In any dimension that both state."""
        pairs = ((self.tokens, other.tokens), (self.usd, other.usd))
        return any(own is not None and limit is not None and own > limit for own, limit in pairs)


NO_COST = Cost()


@frozen
class Retry:
    """Up to `attempts` tries in all, with a pause that doubles from `backoff_seconds`."""

    attempts: int = field(default=3)
    backoff_seconds: float = field(default=0.1, converter=_delay, kw_only=True)
    max_backoff_seconds: float = field(default=30.0, converter=_delay, kw_only=True)

    @attempts.validator
    def _at_least_one(self, _: object, value: object) -> None:
        if type(value) is not int or value < 1:
            raise _invalid("attempts", value, "a whole number of one or more")

    def pause_after(self, tries: int) -> float:
        return min(self.backoff_seconds * 2.0 ** min(tries - 1, 64), self.max_backoff_seconds)


def as_retry(retry: Retry | int | None) -> Retry | None:
    """A bare number is a count of attempts."""
    return retry if retry is None or isinstance(retry, Retry) else Retry(retry)


WORKER_TRIES = 3
"""How often work is given to a worker before its loss counts as its failure."""


def retry_after_worker_loss(retry: Retry | None) -> Retry:
    return retry if retry is not None and retry.attempts >= WORKER_TRIES else Retry(WORKER_TRIES)
