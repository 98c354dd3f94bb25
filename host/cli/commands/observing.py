"""`observe`."""

import click

import affidavit as af
from affidavit.cli.exits import Exit, exit_for
from affidavit.cli.invocation import Invocation, Outcome, command, on_loop
from affidavit.cli.options import backend_option
from affidavit.cli.views.runs.observed import observed_view
from affidavit.observing.files import read_observations


@command("observe")
@click.argument("file", metavar="FILE")
@click.option(
    "--flow", "target", metavar="FLOW", help="Apply its checks and guards. Its steps never run."
)
@backend_option
def observe(invocation: Invocation, file: str, target: str | None) -> Outcome:
    """Record and check work that ran elsewhere.

    FILE holds OpenTelemetry traces (OTLP JSON or JSON Lines, Tempo, Jaeger) or chat transcripts
    (OpenAI or Anthropic messages). Each trace or conversation becomes a run, once.
    """
    observations = read_observations(file, limits=invocation.limits)
    flow = None if target is None else invocation.load(target)

    async def work() -> list[af.Run]:
        if flow is not None:
            await invocation.admit(flow)
        async with invocation.runtime(create=True) as runtime:
            return await runtime.observe_all(observations, flow)

    runs = on_loop(work, invocation.backend_for(flow) if flow else invocation.backend or "trio")
    # One that is rejected counts for more than one that is left open.
    statuses = {exit_for(run.status, run.mode) for run in runs} - {Exit.SUCCESS}
    view = observed_view(observations, runs, invocation.command_line)
    return Outcome(runs, view, min(statuses, default=Exit.SUCCESS))


COMMANDS = (observe,)
