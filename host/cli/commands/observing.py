"""`observe`."""

from collections import Counter
from collections.abc import Iterator, Sequence

import click
from rich.text import Text

import affidavit as af
from affidavit.cli.exits import Exit
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.views.words import line, paragraph, spaced, status_word
from affidavit.contracts.values.wording import counted
from affidavit.contracts.vocabulary import Status
from affidavit.observing.files import read_observations
from affidavit.observing.reported import Observation


@command("observe")
@click.argument("file", metavar="FILE")
@click.option(
    "--flow", "target", metavar="FLOW", help="Apply its checks and guards. Its steps never run."
)
async def observe(invocation: Invocation, file: str, target: str | None) -> Outcome:
    """Record and check work that ran elsewhere.

    FILE holds OpenTelemetry traces (OTLP JSON or JSON Lines, Tempo, Jaeger) or chat transcripts
    (OpenAI or Anthropic messages). Each trace or conversation becomes a run, once.
    """
    observations = read_observations(file)
    flow = None if target is None else af.load_flow(target)
    if flow is not None and not af.store_exists(invocation.store):
        await af.plan(flow, tenant=invocation.tenant)  # A refusal leaves no store behind.
    async with invocation.runtime(create=True) as runtime:
        runs = await runtime.observe_all(observations, flow)
    bad = any(run.status is not Status.NON_CERTIFIABLE for run in runs)
    return Outcome(runs, _view(invocation, observations, runs), Exit.BAD if bad else Exit.SUCCESS)


def _view(
    invocation: Invocation, observations: Sequence[Observation], runs: Sequence[af.Run]
) -> Iterator[Text]:
    for observation, run in zip(observations, runs, strict=True):
        figures = [counted(run.spent.calls, "call"), counted(len(run.warnings), "warning")]
        if run.spent.tokens:
            figures.insert(1, counted(run.spent.tokens, "token"))
        where = line(observation.place, "dim")
        yield spaced(line(run.id), status_word(run.status), Text(", ".join(figures)), where)
        for finding in run.findings:
            if not finding.passed:
                reason = finding.reason or finding.result
                yield paragraph(f"{finding.rule}: {reason}", indent="  ")
        for warning in run.warnings if len(runs) == 1 else ():
            yield paragraph(warning, "yellow", indent="  ")
    distinct = {run.id: run.status for run in runs}
    tally = ", ".join(f"{n:,} {status}" for status, n in sorted(Counter(distinct.values()).items()))
    yield Text(f"{counted(len(distinct), 'run')}: {tally}. Observed work is never accepted.")
    shown = next((run for run in runs if run.status is Status.REJECTED), runs[0])
    yield paragraph(invocation.command_line("show", shown.id), indent="  ")


COMMANDS = (observe,)
