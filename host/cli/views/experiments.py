"""The report of `experiment`, for a terminal and as JUnit XML."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from affidavit.cli.terminal import CommandLine, line, paragraph, spaced, status_word, table
from affidavit.cli.views.detail import ROWS, Brevity
from affidavit.cli.views.junit import Case, suite_xml
from affidavit.contracts.experiments import words
from affidavit.contracts.experiments.report import ExperimentGroup, ExperimentReport, ExperimentRun
from affidavit.contracts.phrases import counted, listed

_EXAMPLES = 3
_PLACES = 5
_VALUE_LENGTH = 200
_JUNIT_VALUE_LENGTH = 1_000
_STYLES = {0: "bold green", 1: "bold red", 3: "bold magenta"}


def experiment_view(
    report: ExperimentReport, tolerate: float, command_line: CommandLine, *, everything: bool
) -> Iterator[Text]:
    title = Text(words.headline(report), _STYLES[report.exit_status(tolerate)])
    yield spaced(title, line(f"experiment {report.id} on {report.flow}", "dim"))
    if not report.runs:
        return
    yield Text(f"  {words.verdict(report, tolerate)} No write was sent.")
    yield from (Text(f"  {caution}", "yellow") for caution in words.cautions(report))
    runs, detail = {run.run_id: run for run in report.runs}, Brevity(everything)
    for heading, groups in words.sections(report).items():
        yield Text(f"\n{heading}", "bold")
        shown = groups[: None if everything else ROWS]
        for group in shown:
            yield from _group(group, runs, detail)
        if rest := len(groups) - len(shown):
            detail.left_out = True
            yield Text(f"\n  … {counted(rest, 'more group')}", "dim")
    if others := words.ungrouped(report):
        yield Text("\nOther runs", "bold")
        for run in others[: None if everything else ROWS]:
            yield spaced(line(f"  {run.run_id}"), status_word(run.outcome), Text(words.tries(run)))
        if not everything and len(others) > ROWS:
            detail.left_out = True
            yield Text(f"  … {counted(len(others) - ROWS, 'more run')}", "dim")
    if rates := list(words.rate_lines(report)):
        yield Text("\nRates", "bold")
        yield from (Text(f"  {rate}") for rate in rates)
    yield Text()
    costs = [[Text(heading, "bold") for heading in ("Cost", "calls", "tokens", "usd")]]
    costs += ([Text(f"  {label}"), *map(Text, figures)] for label, *figures in words.costs(report))
    yield from table(costs, figures=range(1, 4))
    yield from (Text(f"  {note}", "dim") for note in words.cost_notes(report))
    if differing := next((r for r in words.gravest_first(report) if r.changes and r.samples), None):
        yield Text("\nTo see all that a sample did:", "dim")
        yield line(f"  {command_line('show', differing.samples[0].id)}", "cyan")
    if detail.left_out:
        yield Text("To see every run:", "dim")
        yield line(f"  {command_line('show', report.id, '--all')}", "cyan")


def _group(
    group: ExperimentGroup, runs: Mapping[str, ExperimentRun], detail: Brevity
) -> Iterator[Text]:
    size = Text(counted(len(group.run_ids), "run"), "bold")
    yield Text()
    yield Text("  ") + spaced(status_word(group.outcome), size, line(group.place))
    most = None if detail.everything else _EXAMPLES
    for example in words.examples(group, runs, most):
        run, change = example.run, example.change
        tries = Text(f"samples: {words.tries(run)}", "dim") if len(run.samples) > 1 else None
        yield spaced(line(f"    {run.run_id}"), tries)
        rows = words.rows(change, None if detail.everything else _VALUE_LENGTH)
        if not rows:
            yield paragraph(detail.cut(words.said(change, None), 2 * _VALUE_LENGTH), indent=" " * 6)
            continue
        shown = rows[: None if detail.everything else _PLACES]
        for row in shown:
            place = None if row.place == "$" else line(row.place)
            sides = spaced(line(row.then), line(row.now, "red"), between=" → ")
            yield Text("      ") + spaced(place, sides)
        if rest := len(rows) - len(shown):
            detail.left_out = True
            yield Text(f"      … {counted(rest, 'more place')}", "dim")
    if most is not None and (others := group.run_ids[most:]):
        detail.left_out = True
        yield line(f"    also {listed(others, most=7)}", "dim")


def junit_xml(report: ExperimentReport, tolerate: float) -> str:
    """A run in doubt is an error, or is skipped while their share is tolerated."""
    in_doubt = sum(report.counts[outcome] for outcome in words.UNSURE)
    doubt = "error" if in_doubt and in_doubt / len(report.runs) > tolerate else "skipped"
    results = {"worse": "failure", "changed": "failure", "unstable": doubt, "inconclusive": doubt}
    cases = [_case(run, results.get(run.outcome)) for run in words.gravest_first(report)]
    return suite_xml("affidavit.experiment", cases)


def _case(run: ExperimentRun, result: str | None) -> Case:
    lines = list(words.run_lines(run, _JUNIT_VALUE_LENGTH))
    return Case(
        name=run.run_id,
        result=result,
        kind=run.outcome.value,
        message=lines[0] if lines else run.outcome.value,
        details=lines,
        notes=[*(() if result else lines), *(["It tested nothing new."] * run.same_requests)],
    )
