"""The report of `audit`."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.views.words import line, paragraph, spaced
from affidavit.contracts.reading.wording import counted
from affidavit.contracts.results import AuditReport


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
        yield Text("  Without an anchor, a rewrite of the whole record would go unseen.")
        yield Text("  Keep this head somewhere else, and give it to a later audit as --anchor:")
    yield line(f"  {report.head}", "cyan")
