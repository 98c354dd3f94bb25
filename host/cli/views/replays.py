"""The reports of `replay` and `diff`, for a terminal and as JUnit XML."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from affidavit.cli.terminal import line, paragraph, spaced, status_word
from affidavit.cli.views.detail import ROWS, Brevity
from affidavit.cli.views.junit import Case, suite_xml
from affidavit.contracts.phrases import counted, cut_at_difference, exact, listed
from affidavit.contracts.verdicts.reports import (
    TRY_AN_EXPERIMENT,
    Difference,
    ReplayReport,
    ReplaySummary,
    RunDiff,
    place_of,
)
from affidavit.contracts.vocabulary import Verdict

_MEANINGS = {
    Verdict.ACCEPTABLE: "The flow made the recorded calls and reached the recorded result.",
    Verdict.ACCEPTABLE_WITH_WARNINGS: "The flow's behaviour is acceptable, but see below.",
    Verdict.UNACCEPTABLE: "The flow does not do what the record shows.",
    Verdict.NON_CERTIFIABLE: "The record is not enough to judge the flow by.",
}
_REPLAY_SIDES = ("recorded", "replayed")
_DIFF_SIDES = ("A", "B")
_ELEMENTS = {Verdict.UNACCEPTABLE: "failure", Verdict.NON_CERTIFIABLE: "error"}


def replay_view(report: ReplayReport, *, everything: bool) -> Iterator[Text]:
    yield spaced(status_word(report.verdict, "bold"), line(f"replay of {report.run_id}", "dim"))
    called = f"Made anew: {', '.join(report.fresh)}." if report.fresh else "No tool was called."
    yield line(f"  {_MEANINGS[report.verdict]} {called}")
    if report.envelope.kind != "exact":
        yield Text(f"  Its envelope is {report.envelope.kind.replace('_', ' ')}.", "dim")
    if len(report.samples) > 1:
        failed = sum(sample.verdict is Verdict.UNACCEPTABLE for sample in report.samples)
        yield Text(f"  {failed} of {len(report.samples)} samples left the envelope.", "dim")
    worst_first = sorted(report.differences, key=lambda d: (d.tolerated, not d.changes_a_write))
    yield from _differences(worst_first, _REPLAY_SIDES, everything)
    yield from _section("Warnings:", report.warnings)
    yield from _section("Changed since the run:", report.drift)


def progress_line(report: ReplayReport, done: int, total: int) -> Text:
    count = Text(f"[{done:>{len(str(total))}}/{total}]", "dim")
    return spaced(count, line(report.run_id), status_word(report.verdict))


def summary_view(summary: ReplaySummary) -> Iterator[Text]:
    headline = status_word(summary.verdict, "bold")
    if not summary.reports:
        yield spaced(headline, Text("No sealed live run matches, so nothing was replayed."))
        return
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in summary.counts.items() if count)
    yield spaced(headline, Text(f"{counted(len(summary.reports), 'run')}: {counts}"))
    for group in summary.groups:
        size = Text(counted(len(group.run_ids), "run"), "bold")
        yield Text()
        yield spaced(status_word(group.verdict), size, line(group.place))
        yield paragraph(group.example.message, indent="  ")
        yield from _whole_calls(group.example, _REPLAY_SIDES, Brevity(everything=False))
        yield line(f"  {listed(group.run_ids, most=3)}", "dim")
    drift = Counter(change for report in summary.reports for change in report.drift)
    changes = [f"{change} ({counted(runs, 'run')})" for change, runs in drift.most_common(ROWS)]
    if len(drift) > ROWS:
        changes.append(f"… {counted(len(drift) - ROWS, 'more change')}, which --json lists.")
    yield from _section("Changed since the runs:", changes)
    if runs := sum(TRY_AN_EXPERIMENT in report.warnings for report in summary.reports):
        yield Text(
            f"\n{counted(runs, 'run')} first differed in a model's call. {TRY_AN_EXPERIMENT}"
        )


def diff_view(diff: RunDiff, *, everything: bool) -> Iterator[Text]:
    yield line(f"A  {diff.a}", "dim")
    yield line(f"B  {diff.b}", "dim")
    if diff.first is None:
        yield Text("\nThe two runs behaved alike.", "bold green")
    for heading, differences in (
        ("First divergence:", [diff.first] if diff.first else []),
        ("What follows from it:", diff.following),
        ("Independent of it:", diff.independent),
    ):
        if differences:
            yield Text(f"\n{heading}", "bold")
            yield from _differences(differences, _DIFF_SIDES, everything)
    yield from _section("Changed from A to B:", diff.drift)


def _section(heading: str, rows: Sequence[str]) -> Iterator[Text]:
    if rows:
        yield Text(f"\n{heading}", "bold yellow")
        yield from (paragraph(row, indent="  ") for row in rows)


def _differences(
    differences: Sequence[Difference], sides: tuple[str, str], everything: bool
) -> Iterator[Text]:
    detail = Brevity(everything)
    shown = differences[: None if everything else ROWS]
    for difference in shown:
        yield Text()
        yield from _difference(difference, sides, detail)
    if rest := len(differences) - len(shown):
        yield Text(f"\n… {counted(rest, 'more difference')}. For all of them, add --all.", "dim")


def _difference(difference: Difference, sides: tuple[str, str], detail: Brevity) -> Iterator[Text]:
    if difference.tolerated:
        yield spaced(line(place_of(difference), "yellow"), Text("tolerated", "dim"))
    else:
        yield line(place_of(difference), "bold red")
    yield paragraph(difference.message, indent="  ")
    if difference.path is not None:
        texts = exact(difference.recorded), exact(difference.replayed)
        cut = cut_at_difference(*texts, None if detail.everything else 300)
        yield from (line(f"  {side}: {text}") for side, text in zip(sides, cut, strict=True))
    yield from _whole_calls(difference, sides, detail)


def _whole_calls(difference: Difference, sides: tuple[str, str], detail: Brevity) -> Iterator[Text]:
    """Each argument is cut by itself, so that a long one hides no other."""
    for side, call in zip(sides, (difference.recorded_call, difference.replayed_call), strict=True):
        if call is not None:
            given = (f"{name}={detail.cut(exact(v), 300)}" for name, v in call.arguments.items())
            yield line(f"  {side} call: {call.tool}({', '.join(given)})")


def junit_xml(reports: Sequence[ReplayReport]) -> str:
    return suite_xml("affidavit.replay", [_case(report) for report in reports])


def _case(report: ReplayReport) -> Case:
    gravest = report.gravest
    tolerated = [f"tolerated: {found.message}" for found in report.differences if found.tolerated]
    return Case(
        name=report.run_id,
        result=_ELEMENTS.get(report.verdict),
        kind=report.verdict.value,
        message=place_of(gravest) if gravest else "The recorded run was non-certifiable",
        details=[found.message for found in report.differences if not found.tolerated],
        notes=[*tolerated, *report.warnings, *report.drift],
    )
