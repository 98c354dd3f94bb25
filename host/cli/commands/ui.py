"""`ui`."""

import click
from rich.text import Text

from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.options import by_option
from affidavit.cli.progress import stop_on_signal


@command("ui")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: any free one."
)
@by_option
async def ui(invocation: Invocation, port: int, by: str) -> Outcome:
    """Serve the run viewer on this machine, until Ctrl-C."""
    from affidavit.ui.server import Viewer

    terminal = invocation.terminal
    with stop_on_signal(invocation) as scope:
        async with invocation.runtime() as runtime:
            viewer = Viewer(runtime, by=by, port=port)
            if terminal.wants_json:
                terminal.show_json({"url": viewer.url})
            else:
                terminal.show([Text(viewer.url, "cyan")])
            terminal.note("Whoever has this address can read runs and answer them. Ctrl-C stops.")
            with scope:
                await viewer.serve()
    raise click.exceptions.Exit(0)


COMMANDS = (ui,)
