"""`export` and `verify`."""

import click

from affidavit.cli.exits import exit_if
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.options import run_argument
from affidavit.cli.views.packets import export_view, verify_view
from affidavit.packets.file.container import MAX_BYTES
from affidavit.packets.verifying import verify_packet


@command("export")
@run_argument
@click.option("--out", metavar="FILE", required=True, help="A file that doesn't exist yet.")
@click.option("--key", metavar="PEM", help="Sign it with this private key.")
async def export(invocation: Invocation, run: str, out: str, key: str | None) -> Outcome:
    """Write a run's audit packet.

    That is one file, which can be checked without the store.
    """
    async with invocation.run_named(run) as (runtime, run_id):
        report = await runtime.export(run_id, out, key=key)
    return Outcome(report, export_view(report))


@command("verify")
@click.argument("file")
@click.option("--key", metavar="PUB", help="The public key that must have signed it.")
@click.option("--walk", is_flag=True, help="Show the way from the verdict back to its sources.")
@click.option(
    "--max-bytes",
    type=int,
    metavar="N",
    default=MAX_BYTES,
    help=f"Refuse a packet that unpacks to more. Default: {MAX_BYTES:,}.",
)
async def verify(
    invocation: Invocation, file: str, key: str | None, walk: bool, max_bytes: int
) -> Outcome:
    """Check an audit packet. It needs no store, and runs none of the flow's code."""
    report = verify_packet(file, key=key, max_bytes=max_bytes)
    return Outcome(report, verify_view(report, walk=walk), exit_if(ok=report.ok))


COMMANDS = (export, verify)
