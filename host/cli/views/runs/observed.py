"""The runs that `observe` made of a file."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

import affidavit as af
from affidavit.cli.views.words import CommandLine, line, paragraph, spaced, status_word
from affidavit.contracts.reading.wording import counted
from affidavit.contracts.vocabulary import Status
from affidavit.observing.reported import Observation


def observed_view(
    observations: Sequence[Observation], runs: Sequence[af.Run], command_line: CommandLine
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
    yield paragraph(command_line("show", shown.id), indent="  ")
