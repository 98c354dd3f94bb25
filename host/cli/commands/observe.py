"""`observe`: recording traces and transcripts of work that ran elsewhere."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

import affidavit as af
from affidavit.cli.exits import Exit, exit_for
from affidavit.cli.invocation import Invocation, Outcome, on_loop
from affidavit.cli.terminal import CommandLine, line, paragraph, spaced, status_word
from affidavit.contracts.phrases import counted
from affidavit.contracts.vocabulary import Result, Status
from affidavit.importers.files import read_observations
from affidavit.importers.observations import Observation


def observed_view(
    observations: Sequence[Observation], runs: Sequence[af.Run], command_line: CommandLine
) -> Iterator[Text]:
    for observation, run in zip(observations, runs, strict=True):
        figures = [counted(run.spent.calls, "call"), counted(len(run.warnings), "warning")]
        if run.spent.tokens:
            figures.insert(1, counted(run.spent.tokens, "token"))
        where = line(observation.place, "dim")
        yield spaced(line(run.id), status_word(run.status), Text(", ".join(figures)), where)
        for said in _objections(run):
            yield paragraph(said, indent="  ")
        for warning in run.warnings if len(runs) == 1 else ():
            yield paragraph(warning, "yellow", indent="  ")
    distinct = {run.id: run.status for run in runs}
    tally = ", ".join(f"{n:,} {status}" for status, n in sorted(Counter(distinct.values()).items()))
    yield Text(f"{counted(len(distinct), 'run')}: {tally}. Observed work is never accepted.")
    undecided = [run for run in runs if _exit(run) is Exit.NON_CERTIFIABLE]
    if undecided:
        yield Text(f"{counted(len({run.id for run in undecided}), 'run')} got no verdict.")
    shown = next((run for run in runs if run.status is Status.REJECTED), (undecided or runs)[0])
    yield paragraph(command_line("show", shown.id), indent="  ")


def _objections(run: af.Run) -> Iterator[str]:
    for finding in run.findings:
        if finding.result is Result.ERROR:
            yield f"{finding.rule} gave no verdict: {finding.reason or finding.result}"
        elif not finding.passed:
            yield f"{finding.rule}: {finding.reason or finding.result}"
    if run.failure and all(finding.passed for finding in run.findings):
        yield run.reason


def _exit(run: af.Run) -> Exit:
    return exit_for(run.status, run.mode, run.failure)


def observe(
    invocation: Invocation, file: str, target: str | None, labels: dict[str, str] | None
) -> Outcome:
    observations = read_observations(file, limits=invocation.limits)
    flow = None if target is None else invocation.load(target)

    async def work() -> list[af.Run]:
        if flow is not None:
            await invocation.admit(flow)
        async with invocation.runtime(create=True) as runtime:
            return await runtime.observe_all(observations, flow, labels=labels)

    runs = on_loop(work, invocation.backend_for(flow) if flow else invocation.backend or "trio")
    # One that is rejected counts for more than one that has no verdict or is left open.
    statuses = set(map(_exit, runs)) - {Exit.SUCCESS}
    view = observed_view(observations, runs, invocation.command_line)
    return Outcome(runs, view, min(statuses, default=Exit.SUCCESS))
