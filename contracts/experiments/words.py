"""An experiment's report in words, for the terminal, the page, JUnit and a test's failure."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import frozen

from affidavit.contracts.experiments.outcomes import place_of
from affidavit.contracts.experiments.report import (
    ExperimentChange,
    ExperimentGroup,
    ExperimentOutcome,
    ExperimentReport,
    ExperimentRun,
    Rates,
    Usage,
)
from affidavit.contracts.phrases import counted, cut_at_difference, dollars, exact, shortened
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.locations import joined, segment

UNSURE = (ExperimentOutcome.UNSTABLE, ExperimentOutcome.INCONCLUSIVE)
NOTHING = "(nothing)"
_GRAVEST_FIRST = ("worse", "changed", "unstable", "inconclusive", "better", "same")
_TITLES = {
    "write": "Writes that changed",
    "rule": "Rules and steps",
    "step": "Rules and steps",
    "gap": "What could not be judged",
}
_VERDICTS = {
    0: "No write changed, and no rule got worse.",
    1: "The flow would have acted otherwise than it did.",
    3: "The experiment can't tell whether the flow would have acted as it did.",
}


@frozen
class Row:
    """Old beside new, at one place in a write or for all of it."""

    place: str
    then: str
    now: str


@frozen
class Example:
    run: ExperimentRun
    change: ExperimentChange


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in _GRAVEST_FIRST if counts.get(name))


def headline(report: ExperimentReport) -> str:
    if not report.runs:
        return "No sealed run matches, so nothing was tried"
    return f"{counted(len(report.runs), 'run')}: {tally(report.counts)}"


def verdict(report: ExperimentReport, tolerate: float) -> str:
    status = report.exit_status(tolerate)
    if status == 0 and (unsure := sum(report.counts[outcome] for outcome in UNSURE)):
        return f"{_VERDICTS[0][:-1]}, but for {counted(unsure, 'run')} in doubt, as is tolerated."
    return _VERDICTS[status]


def cautions(report: ExperimentReport) -> Iterator[str]:
    """What a reader must know before trusting the counts."""
    if report.running:
        yield "It is still going. The runs that it has yet to try count as inconclusive."
    elif report.out_of_budget:
        yield "It was stopped, or its budget ran out. It can go on under its id."
    if report.same_requests:
        yield (
            f"{report.same_requests:,} of {counted(len(report.runs), 'run')} tested nothing new: "
            "the model was asked just what it had been asked before."
        )


def sections(report: ExperimentReport) -> dict[str, list[ExperimentGroup]]:
    """The groups under their titles, with writes first."""
    titled: dict[str, list[ExperimentGroup]] = {title: [] for title in _TITLES.values()}
    for group in report.groups:
        titled[_TITLES[group.example.kind]].append(group)
    return {title: groups for title, groups in titled.items() if groups}


def gravest_first(report: ExperimentReport) -> list[ExperimentRun]:
    return sorted(report.runs, key=lambda run: _GRAVEST_FIRST.index(run.outcome))


def ungrouped(report: ExperimentReport) -> list[ExperimentRun]:
    """Runs that aren't `same`, though no group says why."""
    grouped = {run_id for group in report.groups for run_id in group.run_ids}
    return [r for r in gravest_first(report) if r.outcome != "same" and r.run_id not in grouped]


def examples(
    group: ExperimentGroup, runs: Mapping[str, ExperimentRun], most: int | None
) -> Iterator[Example]:
    """The group's first runs, each with its own change."""
    for run in map(runs.__getitem__, group.run_ids[:most]):
        alike = (change for change in run.changes if place_of(change) == place_of(group.example))
        yield Example(run, next(alike))


def said(change: ExperimentChange, length: int | None) -> str:
    """Its message, with the call that the record couldn't answer or the failure that has gone."""
    text = change.message
    if change.kind == "gap" and change.now is not None:
        text += f": {exact(change.now)}"
    elif change.how == "passes" and change.then is not None:
        text += f". It had failed: {change.then}"
    return text if length is None else shortened(text, length)


def rows(change: ExperimentChange, length: int | None) -> list[Row]:
    """A write's changed arguments, each cut to `length`. Other changes have only their message."""
    is_whole = change.how in ("new", "missing") and (change.then, change.now) != (None, None)
    if not (change.paths or is_whole):
        return []
    then, now = ({} if v is None else dict(_parts(readable(v))) for v in (change.then, change.now))
    places = change.paths
    if not (places and all(place in then or place in now for place in places)):
        places = ("$",)
    found = []
    for place in places:
        old, new = (exact(side[place]) if place in side else NOTHING for side in (then, now))
        found.append(Row(place, *cut_at_difference(old, new, length)))
    return found


def _parts(tree: Any, trail: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    yield joined("$", trail), tree
    if isinstance(tree, dict | list):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _parts(part, (*trail, segment(key)))


def tries(run: ExperimentRun) -> str:
    """How its samples came out, as in `1 changed, 2 same; baseline: 3 same`."""
    new, old = (
        tally(Counter(sample.outcome for sample in run.samples if sample.baseline is side))
        for side in (False, True)
    )
    return f"{new}; baseline: {old}" if old else new


def run_lines(run: ExperimentRun, length: int) -> Iterator[str]:
    for change in run.changes:
        yield said(change, 2 * length)
        yield from (f"  {row.place}: {row.then} → {row.now}" for row in rows(change, length))
    if len(run.samples) > 1:
        yield f"Samples: {tries(run)}"


def costs(report: ExperimentReport) -> list[Sequence[str]]:
    """A label, calls, tokens and dollars for each of the three amounts."""
    amounts = {
        "Then, in the runs": report.then,
        "Now, in one sample of each": report.now,
        "Spent on this experiment": report.spent,
    }
    return [
        (label, f"{usage.calls:,}", f"{usage.tokens:,}", _money(usage))
        for label, usage in amounts.items()
    ]


def _money(usage: Usage) -> str:
    return ("~" if usage.estimated else "") + dollars(usage.usd)


def cost_notes(report: ExperimentReport) -> Iterator[str]:
    then, now = report.then, report.now
    if report.stopped_early:
        stopped = counted(report.stopped_early, "sample")
        yield f"{stopped} stopped before the end, so the cost now is too low to compare."
    elif then.usd and now.usd:
        yield f"The cost changes by {now.usd / then.usd - 1:+.1%}."
    if then.estimated or now.estimated or report.spent.estimated:
        yield "An amount with ~ is an estimate."


def rate_lines(report: ExperimentReport) -> Iterator[str]:
    baseline = "The baseline, on the runs that differed"
    for label, rates in (("The flow", report.rates), (baseline, report.baseline_rates)):
        if rates is not None and rates.samples:
            yield f"{label}: {_rates(rates)}"


def _rates(rates: Rates) -> str:
    def share(part: int, whole: int) -> str:
        return f"{part:,} ({part / whole:.1%})"

    text = (
        f"of {counted(rates.samples, 'sample')}, {share(rates.differing, rates.samples)} differed"
    )
    if not rates.judged:
        return f"{text}."
    which = "" if rates.judged == rates.samples else f" of the {rates.judged:,} that ended"
    return f"{text} and {share(rates.failing, rates.judged)}{which} had a failure."
