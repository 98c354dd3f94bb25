"""What many runs spent, by the time at which each call was sent: the question and its answer."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from attrs import frozen

from affidavit.contracts.labels import checked_key
from affidavit.contracts.record.ledger import dollars
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.vocabulary import Mode

EXECUTED = (Mode.LIVE, Mode.UNSAFE, Mode.REPLAY, Mode.EXPERIMENT)
"""The modes whose calls this runtime really sent. The last two send only their fresh ones."""
LABEL = "label:"


@frozen(kw_only=True)
class SpendingGroup:
    key: str | None
    """`None` for the calls with no such label or no model, and for a total."""
    calls: int
    """Each try counts."""
    tokens: int
    usd: Decimal
    estimated_calls: int
    """Those of `calls` that are in flight, have an unknown outcome, or have no exact price."""
    estimated_usd: Decimal
    """Their part of `usd`."""

    @property
    def estimated(self) -> bool:
        return self.estimated_calls > 0


@frozen(kw_only=True)
class Spending:
    by: str
    groups: tuple[SpendingGroup, ...]
    """The dearest first."""
    group_count: int
    """How many there are with no `limit` or `offset`."""
    total: SpendingGroup
    dropped_runs: int
    """How many runs have been dropped for an archive since the period began. None is counted."""


@frozen(kw_only=True)
class SpendingSelection:
    """Which calls to add up, and how to group them."""

    by: str
    runs: Selection
    """Only its flow, labels and modes count. With no modes, those of `EXECUTED` do."""
    since_us: int | None = None
    until_us: int | None = None
    """These bound when a call was sent."""
    within: tuple[str, str | None] | None = None
    """A grouping, and the key of the only group of it whose calls count."""
    limit: int | None = None
    offset: int = 0

    @property
    def modes(self) -> tuple[str, ...]:
        return self.runs.modes or tuple(mode.value for mode in EXECUTED)

    @property
    def period_us(self) -> tuple[int, int]:
        since_us = -(2**63) + 1 if self.since_us is None else self.since_us
        return since_us, 2**63 - 1 if self.until_us is None else self.until_us


def checked_grouping(by: object) -> str:
    if isinstance(by, str) and by.startswith(LABEL):
        return LABEL + checked_key(by.removeprefix(LABEL))
    if by not in ("flow", "tool", "model", "run"):
        raise Refusal(
            "option.invalid",
            f"Spending can't be grouped by {by!r:.80}. Give flow, tool, model, run or label:KEY.",
        )
    return str(by)


def checked_group(within: object) -> tuple[str, str | None]:
    if not (isinstance(within, tuple | list) and len(within) == 2):
        raise Refusal(
            "option.invalid",
            f"within is {within!r:.80}. Give a grouping and a key, such as ('tool', 'search').",
        )
    by, key = within
    if not (key is None or (isinstance(key, str) and key.isprintable())):
        raise Refusal(
            "option.invalid", f"A group's key can't be {key!r:.80}. Give printable text or None."
        )
    return checked_grouping(by), key and str(key)


def spending_of(
    by: str, total: Sequence[Any], groups: Iterable[Sequence[Any]], dropped_runs: int
) -> Spending:
    """Each row has a key, or for the total the count of groups, and then the sums of `AMOUNTS`."""
    return Spending(
        by=by,
        groups=tuple(_group(*row) for row in groups),
        group_count=total[0],
        total=_group(None, *total[1:]),
        dropped_runs=dropped_runs,
    )


def _group(key: str | None, *sums: Any) -> SpendingGroup:
    calls, tokens, usd, estimated_calls, estimated_usd = (int(each or 0) for each in sums)
    return SpendingGroup(
        key=key,
        calls=calls,
        tokens=tokens,
        usd=dollars(usd),
        estimated_calls=estimated_calls,
        estimated_usd=dollars(estimated_usd),
    )
