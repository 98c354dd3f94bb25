"""A table of runs."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from affidavit.cli.views.runs.modes import UNSAFE_STYLE, unsafe_view
from affidavit.cli.views.words import line, moment, spaced, status_word
from affidavit.contracts.reading.wording import dollars, duration
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode

_HEADINGS = ("RUN", "STATUS", "FLOW", "MODE", "STARTED", "TIME", "CALLS", "USD")
_FIGURES = ("TIME", "CALLS", "USD")


def listing_view(runs: Sequence[Run], *, more: bool, filtered: bool) -> Iterator[Text]:
    if not runs:
        yield Text("No runs match." if filtered else "No runs yet. Try `affidavit run FLOW`.")
        return
    # Not a rich table, which would cut or fold ids to fit and so spoil them for copying.
    rows = [[Text(heading, "bold") for heading in _HEADINGS], *map(_cells, runs)]
    for heading, column in zip(_HEADINGS, zip(*rows, strict=True), strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("right" if heading in _FIGURES else "left", width)
    for row in rows:
        yield spaced(*row)
    for run in runs:
        yield from unsafe_view(run, named=True)
    if more:
        yield Text(f"These are the newest {len(runs):,}. For more, use --limit N.", "dim")


def _cells(run: Run) -> list[Text]:
    spent = run.spent
    return [
        line(run.id),
        status_word(run.status),
        line(run.flow),
        Text(run.mode, UNSAFE_STYLE if run.mode is Mode.UNSAFE else ""),
        Text(moment(run.started_at)),
        Text(duration(spent.seconds)),
        Text(f"{spent.calls:,}"),
        Text(("~" if spent.estimated else "") + dollars(spent.usd) if spent.usd else "-"),
    ]
