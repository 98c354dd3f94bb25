"""What a replay, many replays or a comparison of two runs hands back."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import ceil
from typing import Any

from attrs import evolve, field, frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.names import step_name
from affidavit.contracts.plans.envelope import EXACT, Envelope
from affidavit.contracts.vocabulary import Effect, Verdict

TRY_AN_EXPERIMENT = (
    "A replay can't judge a new prompt or model. To see whether it would write anything else, use "
    "`affidavit experiment FLOW --usd 5` or `runtime.experiment`."
)
_BEST_FIRST = (
    Verdict.ACCEPTABLE,
    Verdict.ACCEPTABLE_WITH_WARNINGS,
    Verdict.NON_CERTIFIABLE,
    Verdict.UNACCEPTABLE,
)


@frozen(kw_only=True)
class ComparedCall:
    """A call as one side of a comparison asked for it. It may not have been sent."""

    id: str
    step: str
    tool: str
    effect: str
    arguments: Mapping[str, Any]
    """All of them, with what a `partial` has bound."""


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
    effect: str | None = field(default=None, metadata=ADDED)
    """Of the call that it concerns, such as `model`."""
    unreached: bool = field(default=False, metadata=ADDED)
    """It is a recorded write that an earlier difference kept the replay from getting to."""
    recorded_call: ComparedCall | None = field(default=None, metadata=ADDED)
    replayed_call: ComparedCall | None = field(default=None, metadata=ADDED)
    """For a write that is new, missing or changed, the whole call on each side that has one."""

    @property
    def changes_a_write(self) -> bool:
        return self.kind == "write" and not self.unreached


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

    @property
    def gravest(self) -> Difference | None:
        """The first changed write, or else the first divergence."""
        writes = (found for found in self.differences if found.changes_a_write)
        return next(writes, self.first_divergence)


@frozen(kw_only=True)
class ReplayGroup:
    """Runs whose replays change the same write, or change none and first diverge at one place."""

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
    """Changed writes and then the rest, each with the largest first."""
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
    stopped_at: Mapping[str, tuple[ComparedCall, ...]] = field(factory=dict, metadata=ADDED)
    """By a run's id, the calls at which its steps left their record. No trace has them."""


def read_difference(fields: Mapping[str, Any]) -> Difference:
    sides = ("recorded_call", "replayed_call")
    calls: dict[str, Any] = {s: ComparedCall(**fields[s]) for s in sides if fields.get(s)}
    return Difference(**{**fields, **calls})


def is_lost(samples: Sequence[ReplayReport], envelope: Envelope, planned: int) -> bool:
    """Whether the verdict is unacceptable whatever the remaining samples give."""
    failed = sum(sample.verdict is Verdict.UNACCEPTABLE for sample in samples)
    return planned - failed < _needed(envelope, planned) or any(map(_alters_a_write, samples))


def over_samples(samples: Sequence[ReplayReport], envelope: Envelope, planned: int) -> ReplayReport:
    """One report for the repeated replays of a run: the worst, unless the pass rate allows it."""
    worst = max(samples, key=lambda s: (_alters_a_write(s), _BEST_FIRST.index(s.verdict)))
    taken = tuple(Sample(id=sample.id, verdict=sample.verdict) for sample in samples if sample.id)
    report = evolve(worst, envelope=envelope, samples=taken)
    if worst.verdict is not Verdict.UNACCEPTABLE or is_lost(samples, envelope, planned):
        return report
    if uncertified := [sample for sample in samples if sample.verdict is Verdict.NON_CERTIFIABLE]:
        return evolve(uncertified[0], envelope=envelope, samples=taken)
    failed = sum(sample.verdict is Verdict.UNACCEPTABLE for sample in samples)
    warning = (
        f"{failed} of {planned} samples left the envelope, which its pass rate of "
        f"{envelope.pass_rate:g} allows."
    )
    return evolve(
        report,
        verdict=Verdict.ACCEPTABLE_WITH_WARNINGS,
        differences=tuple(evolve(found, tolerated=True) for found in worst.differences),
        warnings=(*worst.warnings, warning),
    )


def with_advice(report: ReplayReport) -> ReplayReport:
    """Points to experiments if the report is unacceptable, and first differs in a model's call."""
    first = report.first_divergence
    if report.verdict is Verdict.UNACCEPTABLE and first and first.effect == Effect.MODEL:
        return evolve(report, warnings=(*report.warnings, TRY_AN_EXPERIMENT))
    return report


def _needed(envelope: Envelope, planned: int) -> int:
    # In floats, 0.07 * 100 is a little more than 7.
    return ceil(Fraction(repr(envelope.pass_rate)) * planned)


def _alters_a_write(sample: ReplayReport) -> bool:
    return any(difference.kind == "write" for difference in sample.differences)


def summarise(reports: Sequence[ReplayReport]) -> ReplaySummary:
    members: dict[tuple[str, Verdict, bool], list[tuple[str, Difference]]] = {}
    for report in reports:
        if found := report.gravest:
            key = place_of(found), report.verdict, found.changes_a_write
            members.setdefault(key, []).append((report.run_id, found))
    groups = [
        ReplayGroup(
            place=place, verdict=verdict, example=runs[0][1], run_ids=tuple(run for run, _ in runs)
        )
        for (place, verdict, _), runs in members.items()
    ]
    groups.sort(key=lambda g: (not g.example.changes_a_write, -len(g.run_ids), g.place))
    counts = Counter(report.verdict for report in reports)
    return ReplaySummary(
        verdict=max(counts, key=_BEST_FIRST.index, default=Verdict.NON_CERTIFIABLE),
        counts={verdict.value: counts[verdict] for verdict in Verdict},
        groups=tuple(groups),
        reports=tuple(reports),
    )


def place_of(difference: Difference) -> str:
    """Where a difference lies, without what varies from run to run: indexes and digests."""
    step = difference.step and step_name(difference.step)
    path = difference.path and re.sub(r"\[[0-9]+\]", "[*]", difference.path)
    parts = {"step ": step, "tool ": difference.tool, "": difference.name, "at ": path}
    return " · ".join([difference.kind, *(label + text for label, text in parts.items() if text)])
