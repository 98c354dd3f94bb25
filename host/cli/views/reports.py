"""The reports of `replay` and `audit`."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.views.detail import ROWS, Detail
from affidavit.cli.views.words import counted, exact, line, paragraph, spaced, status_word
from affidavit.contracts.judging.reports import Difference, ReplayReport
from affidavit.contracts.results import AuditReport
from affidavit.contracts.vocabulary import Verdict

_MEANINGS = {
    Verdict.ACCEPTABLE: "The flow made the recorded calls and reached the recorded result.",
    Verdict.ACCEPTABLE_WITH_WARNINGS: "The flow's behaviour is acceptable, but see below.",
    Verdict.UNACCEPTABLE: "The flow does not do what the record shows.",
    Verdict.NON_CERTIFIABLE: "The record is not enough to judge the flow by.",
}


def replay_view(report: ReplayReport, *, everything: bool) -> Iterator[Text]:
    detail = Detail(everything)
    yield spaced(status_word(report.verdict, "bold"), line(f"replay of {report.run_id}", "dim"))
    yield Text(f"  {_MEANINGS[report.verdict]} No tool was called.")
    shown = report.differences[: None if everything else ROWS]
    for difference in shown:
        yield Text()
        yield from _difference(difference, detail)
    if rest := len(report.differences) - len(shown):
        yield Text(f"\n… {counted(rest, 'more difference')}. For all of them, add --all.", "dim")
    if report.drift:
        yield Text("\nChanged since the run:", "bold yellow")
        for change in report.drift:
            yield paragraph(change, indent="  ")


def _difference(difference: Difference, detail: Detail) -> Iterator[Text]:
    places = {"step": difference.step, "tool": difference.tool, "at": difference.path}
    where = " · ".join(f"{label} {name}" for label, name in places.items() if name)
    yield spaced(line(difference.kind, "bold red"), line(where, "dim"))
    yield paragraph(difference.message, indent="  ")
    if difference.recorded is not None or difference.replayed is not None:
        yield line(f"  recorded: {detail.cut(exact(difference.recorded), 300)}")
        yield line(f"  replayed: {detail.cut(exact(difference.replayed), 300)}")


def audit_view(report: AuditReport) -> Iterator[Text]:
    counts = {"run": report.runs, "event": report.events, "payload": report.payloads}
    size = Text(" · ".join(counted(number, noun) for noun, number in counts.items()), "dim")
    if not report.ok:
        yield spaced(Text(f"✗ {counted(len(report.problems), 'problem')}", "bold red"), size)
        for problem in report.problems:
            yield paragraph(problem, indent="  ")
        return
    yield spaced(Text("✓ intact", "bold green"), size)
    if report.anchored:
        yield Text("  The record also matches the anchor. Its head is now:")
    else:
        yield Text("  Without an anchor, a rewrite of the whole store would go unseen.")
        yield Text("  Keep this head somewhere else, and give it to a later audit as --anchor:")
    yield line(f"  {report.head}", "cyan")
