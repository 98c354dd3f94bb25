"""Looking at runs: `list`, `show` and `ui`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click
from rich.text import Text

import affidavit as af
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.options import TABLE_ROWS
from affidavit.cli.progress import interruptible, stop_on_signal
from affidavit.cli.terminal import line, moment, status_word, table
from affidavit.cli.views.detail import UNSAFE_STYLE, unsafe_view
from affidavit.cli.views.runs import run_view
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.phrases import dollars, duration
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode
from affidavit.packets.container import checked_path, replacing

_HEADINGS = ("RUN", "STATUS", "FLOW", "MODE", "STARTED", "TIME", "CALLS", "USD")


def listing_view(runs: Sequence[Run], *, more: bool, filtered: bool) -> Iterator[Text]:
    if not runs:
        yield Text("No runs match." if filtered else "No runs yet. Try `affidavit run FLOW`.")
        return
    headings = [Text(heading, "bold") for heading in _HEADINGS]
    yield from table([headings, *map(_cells, runs)], figures=range(5, 8))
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


async def list_runs(invocation: Invocation, limit: int | None, **filters: Any) -> Outcome:
    if limit is None and not invocation.terminal.wants_json:
        limit = TABLE_ROWS
    found: list[Run] = []
    if not invocation.is_unused_folder():
        async with invocation.runtime() as runtime:
            found = await runtime.runs(limit=limit and limit + 1, **filters)
    runs, filtered = found[:limit], any(filters.values())
    return Outcome(runs, listing_view(runs, more=len(found) > len(runs), filtered=filtered))


async def show(
    invocation: Invocation, run: str, everything: bool, html: str | None, wait: bool
) -> Outcome:
    async with invocation.run_named(run) as (runtime, run_id):
        if wait:
            with interruptible(invocation, "waiting", advice="The run goes on."):
                await runtime.wait(run_id.partition(CHILD_MARK)[0])
        trace = await runtime.trace(run_id)
        if trace.run.mode is Mode.EXPERIMENT and trace.run.parent is None:
            from affidavit.cli.commands.experiments import show_report  # It loads Jinja.

            return await show_report(invocation, runtime, run_id, everything, html)
        artifacts = await runtime.artifacts(run_id)
        if html is not None:
            await _write_page(runtime, run_id, checked_path(html, "the page"), everything)
            invocation.terminal.note(f"Wrote the page to {html}.")
    details = attrs.asdict(trace, recurse=False)
    data = attrs.asdict(details.pop("run"), recurse=False) | details | {"artifacts": artifacts}
    view = run_view(trace, invocation.command_line, everything=everything, artifacts=artifacts)
    return Outcome(data, view)


async def _write_page(runtime: af.Runtime, run_id: str, path: Path, everything: bool) -> None:
    from affidavit.ui.pages.run import run_file  # Other commands start faster without Jinja.

    page = await run_file(runtime, run_id, everything=everything)
    with replacing(path) as file:
        file.write(page.encode())


async def ui(invocation: Invocation, port: int, by: str) -> Outcome:
    from affidavit.ui.server import Viewer  # It needs the `ui` extra.

    terminal = invocation.terminal
    with stop_on_signal(invocation) as scope:
        async with invocation.runtime() as runtime:
            viewer = Viewer(runtime, by=by, tenant=invocation.tenant, port=port)
            if terminal.wants_json:
                terminal.show_json({"url": viewer.url})
            else:
                terminal.show([Text(viewer.url, "cyan")])
            terminal.note("Whoever has this address can read runs and answer them. Ctrl-C stops.")
            with scope:
                await viewer.serve()
    raise click.exceptions.Exit(0)
