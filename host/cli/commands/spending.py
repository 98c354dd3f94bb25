"""Looking at what was spent: `spend`."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.options import TABLE_ROWS
from affidavit.cli.terminal import line, table
from affidavit.contracts.phrases import counted, dollars
from affidavit.contracts.summaries.spending import Spending, SpendingGroup


async def spend(invocation: Invocation, by: str, everything: bool, **filters: Any) -> Outcome:
    async with invocation.runtime() as runtime:
        spending = await runtime.spending(by=by, **filters)
    return Outcome(spending, _view(spending, everything=everything))


def _view(spending: Spending, *, everything: bool) -> Iterator[Text]:
    total, shown = spending.total, spending.groups[: None if everything else TABLE_ROWS]
    if shown:
        heading = spending.by.removeprefix("label:") if ":" in spending.by else spending.by.upper()
        rows = [[line(text, "bold") for text in (heading, "CALLS", "TOKENS", "USD")]]
        for group in shown:
            name = Text("(none)", "dim") if group.key is None else line(group.key)
            rows.append([name, *_figures(group)])
        rows.append([Text("TOTAL", "bold"), *_figures(total)])
        yield from table(rows, figures=range(1, 4))
    else:
        yield Text("No calls match.")
    if len(shown) < len(spending.groups):
        more = len(spending.groups) - len(shown)
        yield Text(f"The total includes {more:,} more. To see them, use --all.", "dim")
    if total.estimated:
        yield Text(
            f"~ includes estimates: {dollars(total.estimated_usd)} for "
            f"{counted(total.estimated_calls, 'call')} in flight, of unknown outcome or with no "
            "exact price."
        )
    if spending.dropped_runs:
        dropped = counted(spending.dropped_runs, "run")
        yield Text(f"This leaves out {dropped} dropped for an archive.", "yellow")


def _figures(group: SpendingGroup) -> list[Text]:
    usd = ("~" if group.estimated else "") + dollars(group.usd)
    return [Text(f"{group.calls:,}"), Text(f"{group.tokens:,}"), Text(usd)]
