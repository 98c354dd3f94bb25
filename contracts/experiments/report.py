"""What an experiment hands back."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Any

from attrs import frozen

from affidavit.contracts.refusals import Refusal


class ExperimentOutcome(StrEnum):
    """A run has the first that applies."""

    UNSTABLE = "unstable"
    WORSE = "worse"
    CHANGED = "changed"
    INCONCLUSIVE = "inconclusive"
    BETTER = "better"
    SAME = "same"


@frozen(kw_only=True)
class ExperimentChange:
    """One thing that a sample did otherwise than its run, or why that can't be told."""

    kind: str
    """`write`, `rule`, `step` or `gap`."""
    how: str
    """A write is `new`, `missing`, `different` or `reordered`, and a rule or a step now `fails` or
    `passes`. A gap is in the `record` or the `budget`."""
    message: str
    name: str | None = None
    """Of the tool, rule or step."""
    step: str | None = None
    paths: tuple[str, ...] = ()
    """Where a different write's arguments differ, such as `$.flights[0].date`."""
    then: Any = None
    now: Any = None
    """A write's arguments in full, or the reason for a failure. `None` if there is none, or if it
    isn't operator-visible."""


@frozen(kw_only=True)
class ExperimentSample:
    """One try of a run. It is a record of its own, which `runtime.trace(id)` shows."""

    id: str
    outcome: ExperimentOutcome
    baseline: bool = False


@frozen(kw_only=True)
class ExperimentRun:
    run_id: str
    outcome: ExperimentOutcome
    changes: tuple[ExperimentChange, ...] = ()
    """Those of its first sample: writes, then rules and steps, then gaps."""
    samples: tuple[ExperimentSample, ...] = ()
    same_requests: bool = False
    """The run had made each of that sample's model requests, so it tested nothing new."""

    @property
    def difference(self) -> ExperimentChange | None:
        return self.changes[0] if self.changes else None


@frozen(kw_only=True)
class ExperimentGroup:
    """Runs with one outcome and the same change, list indexes aside. A run can be in several."""

    place: str
    outcome: ExperimentOutcome
    example: ExperimentChange
    run_ids: tuple[str, ...]


@frozen(kw_only=True)
class Rates:
    """Of the samples of one flow that weren't inconclusive."""

    samples: int = 0
    differing: int = 0
    failing: int = 0
    """Those in which a rule or a step failed, whether or not it had in the run."""
    judged: int = 0
    """What `failing` is out of. A sample that stopped early, with no failure, isn't among them."""


@frozen(kw_only=True)
class Usage:
    calls: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)
    estimated: bool = False

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            calls=self.calls + other.calls,
            tokens=self.tokens + other.tokens,
            usd=self.usd + other.usd,
            estimated=self.estimated or other.estimated,
        )


@frozen(kw_only=True)
class ExperimentReport:
    id: str
    flow: str
    counts: Mapping[str, int]
    """Of runs, for every outcome."""
    runs: tuple[ExperimentRun, ...]
    """The newest first."""
    groups: tuple[ExperimentGroup, ...]
    """Writes, then rules and steps, then gaps. Within each, by outcome and the largest first."""
    rates: Rates
    baseline_rates: Rates | None
    """The baseline is tried only on the runs that differ."""
    then: Usage
    now: Usage
    """What the fresh tools cost in the runs that were tried, and in their first samples."""
    stopped_early: int
    """How many of those samples didn't reach their end, and so make `now` too low."""
    spent: Usage
    """What the experiment paid, for all its samples."""
    same_requests: int
    """How many runs tested nothing new."""
    out_of_budget: bool
    """It can go on under its `id`, with a higher budget."""
    running: bool = False
    """It was still going when this was read. The runs that it hasn't tried are inconclusive."""

    def exit_status(self, tolerate: float = 0.0) -> int:
        """`tolerate` is the share of runs that may be unstable or inconclusive."""
        checked_share(tolerate)
        counts, outcome = self.counts, ExperimentOutcome
        if counts[outcome.WORSE] or counts[outcome.CHANGED]:
            return 1
        unsure = counts[outcome.UNSTABLE] + counts[outcome.INCONCLUSIVE]
        return 3 if not self.runs or unsure / len(self.runs) > tolerate else 0


@frozen(kw_only=True)
class ExperimentEntry:
    """An experiment in a listing. Its outcomes are in its report."""

    id: str
    flow: str
    started_at: datetime
    runs: int | None
    """How many it tries, or `None` once it has been erased."""
    has_baseline: bool


def checked_share(tolerate: float) -> float:
    if type(tolerate) not in (int, float) or not 0 <= tolerate <= 1:
        message = f"tolerate={tolerate!r:.80} is not valid. Give a share from 0 to 1, such as 0.05."
        raise Refusal("option.invalid", message)
    return tolerate
