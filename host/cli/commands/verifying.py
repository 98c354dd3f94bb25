"""`replay` and `audit`."""

import click

from affidavit.cli.exits import FOR_VERDICT, Exit
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.options import all_option, flow_option, run_argument
from affidavit.cli.origins import flow_of
from affidavit.cli.views.reports import audit_view, replay_view
from affidavit.cli.watching import interruptible


@command("replay")
@run_argument
@flow_option
@all_option
async def replay(invocation: Invocation, run: str, target: str | None, everything: bool) -> Outcome:
    """Run a flow's code against a run's record, calling no tool."""
    async with invocation.run_named(run) as (runtime, run_id):
        flow = await flow_of(runtime, run_id, target)
        with interruptible(invocation, "replaying", advice="The run itself is unchanged."):
            report = await runtime.replay(run_id, flow)
    return Outcome(report, replay_view(report, everything=everything), FOR_VERDICT[report.verdict])


@command("audit")
@click.option("--anchor", metavar="HEAD", help="The head that an earlier audit printed.")
async def audit(invocation: Invocation, anchor: str | None) -> Outcome:
    """Check the store's record for damage and edits."""
    async with invocation.runtime() as runtime:
        report = await runtime.audit(anchor)
    return Outcome(report, audit_view(report), Exit.SUCCESS if report.ok else Exit.BAD)


COMMANDS = (replay, audit)
