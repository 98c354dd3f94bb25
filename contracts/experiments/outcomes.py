"""From samples to a run's outcome, and from runs to a report."""

import re
from collections import Counter
from collections.abc import Sequence

from attrs import define, evolve, field, frozen

from affidavit.contracts.experiments.report import (
    ExperimentChange,
    ExperimentGroup,
    ExperimentOutcome,
    ExperimentReport,
    ExperimentRun,
    ExperimentSample,
    Rates,
    Usage,
)

_INDEX = re.compile(r"\[[0-9]+\]")
_KINDS = {"write": 0, "rule": 1, "step": 1, "gap": 2}
_ORDER = {outcome: place for place, outcome in enumerate(ExperimentOutcome)}
_NO_EVIDENCE = (ExperimentOutcome.SAME, ExperimentOutcome.INCONCLUSIVE)

PURSE_EMPTY = "experiment.budget"
"""The code of the stop that leaves a sample open when the budget has run out."""
OUT_OF_BUDGET = ExperimentChange(
    kind="gap", how="budget", message="The experiment stopped, or its budget ran out, before this"
)


@frozen(kw_only=True)
class Sample:
    id: str
    changes: tuple[ExperimentChange, ...]
    is_final: bool
    """Otherwise its experiment goes on with it, or after an outage makes it anew."""
    is_cut_short: bool
    has_failure: bool
    same_requests: bool
    usage: Usage

    @property
    def outcome(self) -> ExperimentOutcome:
        kinds = {(change.kind, change.how) for change in self.changes}
        if any(how == "fails" for _, how in kinds):
            return ExperimentOutcome.WORSE
        if any(kind == "write" for kind, _ in kinds):
            return ExperimentOutcome.CHANGED
        if any(kind == "gap" for kind, _ in kinds):
            return ExperimentOutcome.INCONCLUSIVE
        return ExperimentOutcome.BETTER if kinds else ExperimentOutcome.SAME

    @property
    def differs(self) -> bool:
        return self.outcome not in _NO_EVIDENCE

    @property
    def is_evidence(self) -> bool:
        return self.is_final and self.outcome is not ExperimentOutcome.INCONCLUSIVE


@define
class Tries:
    """One run's samples so far."""

    run_id: str
    own: list[Sample] = field(factory=list)
    baseline: list[Sample] = field(factory=list)
    then: Usage = field(factory=Usage)
    obstacle: ExperimentChange | None = None
    """What kept the next sample from starting."""

    def next_of(self, most: int, *, has_baseline: bool) -> list[Sample] | None:
        """The list that wants one more. A run that differs is tried until its samples disagree."""
        if not self.own:
            return self.own
        if not (self.own[0].differs and all(s.is_final for s in (*self.own, *self.baseline))):
            return None
        if len(self.own) < most and not self._disagree():
            return self.own
        return self.baseline if has_baseline and len(self.baseline) < len(self.own) else None

    def _disagree(self) -> bool:
        """In what differs and where. Two wrong amounts, or two wordings, agree."""
        samples = (sample for sample in self.own if sample.is_evidence)
        return (
            len({frozenset(place_of(c) for c in s.changes if c.kind != "gap") for s in samples}) > 1
        )

    def as_run(self) -> ExperimentRun:
        if not self.own:
            gaps = (self.obstacle or OUT_OF_BUDGET,)
            return ExperimentRun(
                run_id=self.run_id, outcome=ExperimentOutcome.INCONCLUSIVE, changes=gaps
            )
        first = self.own[0]
        is_unstable = self._disagree() or any(sample.differs for sample in self.baseline)
        return ExperimentRun(
            run_id=self.run_id,
            outcome=ExperimentOutcome.UNSTABLE if is_unstable else first.outcome,
            changes=first.changes,
            samples=tuple(
                ExperimentSample(id=sample.id, outcome=sample.outcome, baseline=of is self.baseline)
                for of in (self.own, self.baseline)
                for sample in of
            ),
            same_requests=first.same_requests and first.is_final,
        )

    @property
    def is_out_of_budget(self) -> bool:
        last = (change for s in (*self.own, *self.baseline) for change in s.changes[-1:])
        return OUT_OF_BUDGET in (self.obstacle, *last)


class Totals:
    """Adds up runs as they end, and keeps of each only what the report shows."""

    def __init__(self) -> None:
        self.runs: dict[str, ExperimentRun] = {}
        self._rates, self._baseline_rates = Rates(), Rates()
        self._then, self._now = Usage(), Usage()
        self._stopped_early = 0
        self._is_out_of_budget = False
        self.is_finished = True

    def add(self, tries: Tries) -> ExperimentRun:
        run = self.runs[tries.run_id] = tries.as_run()
        self._rates = _with(self._rates, tries.own)
        self._baseline_rates = _with(self._baseline_rates, tries.baseline)
        self._is_out_of_budget |= tries.is_out_of_budget
        self.is_finished &= all(sample.is_final for sample in (*tries.own, *tries.baseline))
        self.is_finished &= not tries.is_out_of_budget
        if tries.own:
            self._then += tries.then
            self._now += tries.own[0].usage
            self._stopped_early += tries.own[0].is_cut_short
        return run

    def report(
        self, id: str, flow: str, run_ids: Sequence[str], spent: Usage, *, has_baseline: bool
    ) -> ExperimentReport:
        runs = tuple(self.runs[run_id] for run_id in run_ids)
        counts = Counter(run.outcome for run in runs)
        return ExperimentReport(
            id=id,
            flow=flow,
            counts={outcome.value: counts[outcome] for outcome in ExperimentOutcome},
            runs=runs,
            groups=_groups(runs),
            rates=self._rates,
            baseline_rates=self._baseline_rates if has_baseline else None,
            then=self._then,
            now=self._now,
            stopped_early=self._stopped_early,
            spent=spent,
            same_requests=sum(run.same_requests for run in runs),
            out_of_budget=self._is_out_of_budget,
        )


def _with(rates: Rates, samples: Sequence[Sample]) -> Rates:
    counted = [sample for sample in samples if sample.outcome is not ExperimentOutcome.INCONCLUSIVE]
    return evolve(
        rates,
        samples=rates.samples + len(counted),
        differing=rates.differing + sum(sample.differs for sample in counted),
        failing=rates.failing + sum(sample.has_failure for sample in counted),
        judged=rates.judged + sum(s.has_failure or not s.is_cut_short for s in counted),
    )


def place_of(change: ExperimentChange) -> str:
    if change.kind == "gap":
        return f"no answer for {change.name}" if change.name else f"the {change.how}"
    if change.kind != "write":
        return f"{change.kind} {change.name} {change.how}"
    paths = sorted({_INDEX.sub("[*]", path) for path in change.paths})
    return f"{change.name} at {', '.join(paths)}" if paths else f"{change.name} {change.how}"


def _groups(runs: Sequence[ExperimentRun]) -> tuple[ExperimentGroup, ...]:
    found: dict[tuple[str, ExperimentOutcome], tuple[ExperimentChange, dict[str, None]]] = {}
    for run in runs:
        for change in run.changes:
            _, ids = found.setdefault((place_of(change), run.outcome), (change, {}))
            ids[run.run_id] = None
    groups = (
        ExperimentGroup(place=place, outcome=outcome, example=example, run_ids=tuple(ids))
        for (place, outcome), (example, ids) in found.items()
    )
    return tuple(sorted(groups, key=_rank))


def _rank(group: ExperimentGroup) -> tuple[int, bool, int, int]:
    """What is unstable comes after what is certain."""
    is_unstable = group.outcome is ExperimentOutcome.UNSTABLE
    return _KINDS[group.example.kind], is_unstable, _ORDER[group.outcome], -len(group.run_ids)
