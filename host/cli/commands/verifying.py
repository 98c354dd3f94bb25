"""`audit`."""

import click

from affidavit.cli.exits import Exit
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.views.reports import audit_view


@command("audit")
@click.option("--anchor", metavar="HEAD", help="The head that an earlier audit printed.")
async def audit(invocation: Invocation, anchor: str | None) -> Outcome:
    """Check the store's record for damage and edits."""
    async with invocation.runtime() as runtime:
        report = await runtime.audit(anchor)
    return Outcome(report, audit_view(report), Exit.SUCCESS if report.ok else Exit.BAD)


COMMANDS = (audit,)
