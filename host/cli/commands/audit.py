"""`audit`."""

import os
from collections.abc import Iterator

import click
from rich.text import Text

import affidavit as af
from affidavit.cli.exits import Exit, exit_if
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.terminal import line, paragraph, spaced
from affidavit.contracts.phrases import counted
from affidavit.contracts.results import AuditReport
from affidavit.packets.anchors import anchor_from, read_anchor, write_anchor
from affidavit.packets.container import checked_path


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


@command("audit")
@click.option(
    "--anchor", metavar="FILE_OR_HEAD", help="An earlier audit's head, or a file that holds it."
)
@click.option(
    "--write-anchor",
    "keep_in",
    metavar="FILE",
    help="If all is intact, keep the head in this file. An anchor already there is checked first.",
)
@click.option("--archive", metavar="PLACE", help="Check this archive, and not the store.")
async def audit(
    invocation: Invocation, anchor: str | None, keep_in: str | None, archive: str | None
) -> Outcome:
    """Check the store or an archive for damage and edits."""
    if archive is not None:
        if keep_in is not None:
            raise click.UsageError("--write-anchor is for a store. Keep the head that is printed")
        if anchor is not None and os.path.isfile(anchor):
            anchor = read_anchor(checked_path(anchor, "the anchor"))
        report = af.audit_archive(archive, tenant=invocation.tenant, anchor=anchor)
        return Outcome(report, audit_view(report), exit_if(ok=report.ok))
    file = None if keep_in is None else checked_path(keep_in, "the anchor")
    heads = [] if anchor is None else [anchor_from(anchor)]
    # Replacing an anchor unchecked would bless a rewrite.
    heads += [read_anchor(file)] if file and os.path.lexists(file) else []
    async with invocation.runtime() as runtime:
        for head in dict.fromkeys(heads) or [None]:
            if not (report := await runtime.audit(head)).ok:
                return Outcome(report, audit_view(report), Exit.BAD)
    if file:
        write_anchor(file, report.head)
        invocation.terminal.note(f"Wrote the anchor to {file}.")
    return Outcome(report, audit_view(report))


COMMANDS = (audit,)
