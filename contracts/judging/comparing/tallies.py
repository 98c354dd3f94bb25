"""One verdict from many: a replay's samples, and the replays of many runs."""

import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from math import ceil

from attrs import evolve

from affidavit.contracts.judging.reports import (
    Difference,
    ReplayGroup,
    ReplayReport,
    ReplaySummary,
    Sample,
)
from affidavit.contracts.plans.envelope import Envelope
from affidavit.contracts.vocabulary import Verdict

_BEST_FIRST = (
    Verdict.ACCEPTABLE,
    Verdict.ACCEPTABLE_WITH_WARNINGS,
    Verdict.NON_CERTIFIABLE,
    Verdict.UNACCEPTABLE,
)


def is_lost(samples: Sequence[ReplayReport], envelope: Envelope, planned: int) -> bool:
    """Whether the verdict is unacceptable whatever the remaining samples give."""
    failed = sum(sample.verdict is Verdict.UNACCEPTABLE for sample in samples)
    return planned - failed < _needed(envelope, planned) or any(map(_alters_a_write, samples))


def over_samples(samples: Sequence[ReplayReport], envelope: Envelope, planned: int) -> ReplayReport:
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


def _needed(envelope: Envelope, planned: int) -> int:
    # In floats, 0.07 * 100 is a little more than 7.
    return ceil(Fraction(repr(envelope.pass_rate)) * planned)


def _alters_a_write(sample: ReplayReport) -> bool:
    return any(difference.kind == "write" for difference in sample.differences)


def summarise(reports: Sequence[ReplayReport]) -> ReplaySummary:
    members: dict[tuple[str, Verdict], list[tuple[str, Difference]]] = {}
    for report in reports:
        if first := report.first_divergence:
            members.setdefault((place_of(first), report.verdict), []).append((report.run_id, first))
    groups = [
        ReplayGroup(
            place=place, verdict=verdict, example=runs[0][1], run_ids=tuple(run for run, _ in runs)
        )
        for (place, verdict), runs in members.items()
    ]
    counts = Counter(report.verdict for report in reports)
    return ReplaySummary(
        verdict=max(counts, key=_BEST_FIRST.index, default=Verdict.NON_CERTIFIABLE),
        counts={verdict.value: counts[verdict] for verdict in Verdict},
        groups=tuple(sorted(groups, key=lambda group: (-len(group.run_ids), group.place))),
        reports=tuple(reports),
    )


def place_of(difference: Difference) -> str:
    """Where a difference lies, without what varies from run to run: indexes and digests."""
    step = difference.step and re.sub(r"/(map|flow|call):[^/]*", "", difference.step)
    path = difference.path and re.sub(r"\[[0-9]+\]", "[*]", difference.path)
    parts = {"step ": step, "tool ": difference.tool, "": difference.name, "at ": path}
    return " · ".join([difference.kind, *(label + text for label, text in parts.items() if text)])
