"""The reports of `erase`, `archive`, `backup` and `sql`."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.views.words import line, spaced
from affidavit.contracts.reading.wording import counted, exact
from affidavit.contracts.values.codec import readable
from affidavit.storage.keeping.results import (
    ArchiveReport,
    BackupReport,
    ErasureReport,
    QueryResult,
)


def erasure_view(report: ErasureReport) -> Iterator[Text]:
    if report.runs or report.bytes:
        counts = {"run": len(report.runs), "payload": report.payloads, "byte": report.bytes}
        sizes = " · ".join(counted(number, noun) for noun, number in counts.items())
        yield spaced(Text("✓ erased", "bold green"), Text(sizes, "dim"))
    else:
        yield Text(f"There was nothing to erase{' here' if report.archives else ''}.")
    if report.shared:
        yield Text(f"  Kept {counted(report.shared, 'payload')} that other runs need.")
    if report.left_open:
        yield Text(f"  Left {counted(report.left_open, 'open run')} alone.")
    for place in report.archives:
        yield spaced(Text("✗ not erased in the archive", "bold red"), line(place))
    if report.archives:
        yield Text("  To erase the copies there, run this again with --archive PLACE.")


def archive_view(report: ArchiveReport, *, dropping: bool) -> Iterator[Text]:
    added = Text(f"{counted(report.runs, 'new run')} in", "dim")
    yield spaced(Text("✓ archived", "bold green"), added, line(report.location))
    if dropping:
        yield Text(f"  Dropped {counted(report.dropped, 'run')} from the store.")
    if report.spared:
        yield Text(f"  Kept {counted(report.spared, 'run')} that others here link to.")
    if report.head:
        yield Text("  Keep this head somewhere else, for `audit --archive PLACE --anchor HEAD`:")
        yield line(f"  {report.head}", "cyan")


def backup_view(report: BackupReport) -> Iterator[Text]:
    yield spaced(Text("✓ backed up", "bold green"), line(str(report.path)))
    yield Text("  In this copy, an open run doubts each new write until `confirm-restore`.")


def query_view(result: QueryResult) -> Iterator[Text]:
    rows = [[line(name, "bold") for name in result.columns]]
    rows += [list(map(_cell, row)) for row in result.rows]
    for column in list(zip(*rows, strict=True))[:-1]:
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left", width)
    for row in rows:
        yield Text("  ").join(row)
    yield Text(counted(len(result.rows), "row"), "dim")


def _cell(value: object) -> Text:
    if value is None:
        return Text("NULL", "dim")
    plain = readable(value)
    return line(plain if isinstance(plain, str) else exact(value))
