"""A quota as a host declares it, and as `Runtime.quotas` reports it."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal

from attrs import field, frozen

from affidavit.contracts.budgets import Budget, Exhaustion
from affidavit.contracts.labels import checked_key, checked_labels
from affidavit.contracts.limits import MAX_QUOTA_USD
from affidavit.contracts.names import checked_name
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Period


def _name(name: str) -> str:
    return checked_name("the name of a quota", name)


def _invalid(problem: str) -> Refusal:
    return Refusal("quota.invalid", problem)


def _as_in_a_budget(**given: object) -> Budget:
    try:
        return Budget(**given)  # type: ignore[arg-type]
    except Refusal as refusal:
        raise _invalid(refusal.message) from None


def _usd(usd: Decimal | str | int | None) -> Decimal | None:
    amount = _as_in_a_budget(usd=usd).usd
    if amount is not None and amount > MAX_QUOTA_USD:
        raise _invalid(f"usd={usd!r:.80} is not valid. Give at most {MAX_QUOTA_USD:,}.")
    return amount


def _period(period: str | None) -> Period | None:
    if period is not None and period not in tuple(Period):
        periods = ", ".join(repr(each.value) for each in Period)
        raise _invalid(f"period={period!r:.80} is not valid. Give {periods}, or None for all time.")
    return None if period is None else Period(period)


def _per(key: str | None) -> str | None:
    # That is how `spending` names a label. Here, it would put all runs in one allowance.
    if isinstance(key, str) and key.startswith("label:"):
        bare = key.removeprefix("label:")
        raise _invalid(f"per={key!r:.80} is not valid. Give the label's key alone: {bare!r:.80}.")
    return None if key is None else checked_key(key)


def _where(labels: Mapping[str, str] | None) -> Mapping[str, str]:
    return dict(checked_labels(labels, "where"))


def _exhaustion(value: str) -> Exhaustion:
    return _as_in_a_budget(on_exhaustion=value).on_exhaustion


@frozen
class Quota:
    """Upper limits on what a tenant's runs spend together, in each `period` or in all time.

    It binds the runs that have the labels in `where`. Each value of the label `per` has an
    allowance of its own. With `on_exhaustion="wait"` a run parks until there is room again.
    """

    name: str = field(converter=_name)
    usd: Decimal | None = field(default=None, converter=_usd, kw_only=True)
    tokens: int | None = field(default=None, kw_only=True)
    calls: int | None = field(default=None, kw_only=True)
    period: Period | None = field(default=None, converter=_period, kw_only=True)
    per: str | None = field(default=None, converter=_per, kw_only=True)
    where: Mapping[str, str] = field(default=None, converter=_where, kw_only=True, hash=False)
    on_exhaustion: Exhaustion = field(default=Exhaustion.FAIL, converter=_exhaustion, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _as_in_a_budget(tokens=self.tokens, calls=self.calls)
        if (self.usd, self.tokens, self.calls) == (None, None, None):
            raise _invalid(f"Quota {self.name!r} limits nothing. Give usd, tokens or calls.")


@frozen(kw_only=True)
class QuotaUse:
    """What one allowance has used in the present period. Calls in flight count at their reserve."""

    value: str | None
    """Of the label `per`. `None` is the runs without it, or all runs if there is no `per`."""
    calls: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)


@frozen(kw_only=True)
class QuotaReport:
    quota: Quota
    by: str
    """Who last set it."""
    since: datetime
    """When it was first set, or the start of its period if that is later."""
    resets_at: datetime | None
    use: tuple[QuotaUse, ...]
    """The allowances that are nearest to a limit, the nearest first."""
    allowances: int
    """How many have been used in the period, those left out of `use` included."""
