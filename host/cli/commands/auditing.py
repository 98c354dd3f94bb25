"""`audit`."""

import os

import click

import affidavit as af
from affidavit.cli.exits import Exit, exit_if
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.views.audits import audit_view
from affidavit.packets.anchors import anchor_from, read_anchor, write_anchor
from affidavit.packets.file.files import checked_path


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
