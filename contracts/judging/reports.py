"""What a replay or a comparison of two runs hands back."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from affidavit.contracts.plans.envelope import EXACT, Envelope
from affidavit.contracts.vocabulary import Verdict


@frozen(kw_only=True)
class Difference:
    """One way in which a replay differs from its record, or a second run from a first."""

    kind: str
    """`input`, `call`, `result`, `write`, `output`, `artifact`, `step`, `finding` or `status`.

    `evidence` says instead why a record can't support a verdict.
    """
    message: str
    step: str | None = None
    tool: str | None = None
    name: str | None = None
    """The input, artifact or check that it concerns."""
    path: str | None = None
    """Where inside the value, such as `$.messages[2].content`."""
    recorded: Any = None
    replayed: Any = None
    tolerated: bool = False
    """The run's envelope allows it."""


@frozen(kw_only=True)
class Sample:
    """One of the replays behind a report."""

    id: str
    verdict: Verdict


@frozen(kw_only=True)
class ReplayReport:
    id: str | None
    """Of the replay's own record, or `None` when the original was unfit to replay.

    Of several samples, it is the one whose differences are listed.
    """
    run_id: str
    verdict: Verdict
    differences: tuple[Difference, ...]
    drift: tuple[str, ...] = ()
    """Each starts with `plan:`, `policy:`, `dataset:` or `environment:`. None is a behaviour."""
    warnings: tuple[str, ...] = ()
    envelope: Envelope = EXACT
    """The one that the recorded run declared."""
    fresh: tuple[str, ...] = ()
    """The tools that were executed, and not answered from the record."""
    samples: tuple[Sample, ...] = ()

    @property
    def first_divergence(self) -> Difference | None:
        return next((found for found in self.differences if not found.tolerated), None)


@frozen(kw_only=True)
class ReplayGroup:
    """Runs whose replays first diverge at the same place."""

    place: str
    verdict: Verdict
    example: Difference
    run_ids: tuple[str, ...]


@frozen(kw_only=True)
class ReplaySummary:
    verdict: Verdict
    """The worst of the reports'. With no run to replay it is `non_certifiable`."""
    counts: Mapping[str, int]
    """Of runs, by verdict."""
    groups: tuple[ReplayGroup, ...]
    """The largest first."""
    reports: tuple[ReplayReport, ...]
    """The newest run's first."""


@frozen(kw_only=True)
class RunDiff:
    """In each difference, `recorded` is what run `a` has and `replayed` what `b` has."""

    a: str
    b: str
    first: Difference | None
    """`None` if the two behaved alike."""
    following: tuple[Difference, ...]
    """Those that lie downstream of the first."""
    independent: tuple[Difference, ...]
    drift: tuple[str, ...]
