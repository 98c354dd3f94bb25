"""`experiment`."""

import inspect
import secrets
import shlex
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.text import Text

import affidavit as af
from affidavit.cli.exits import Exit
from affidavit.cli.invocation import Invocation, Outcome, on_loop
from affidavit.cli.progress import interruptible
from affidavit.cli.report_files import ReportFile
from affidavit.cli.terminal import Terminal, spaced
from affidavit.cli.views.experiments import experiment_view, junit_xml
from affidavit.contracts.experiments.report import ExperimentReport, ExperimentRun
from affidavit.contracts.experiments.words import tally
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.flows.backends import default_backend
from affidavit.flows.modules import absolute, import_file, import_named
from affidavit.ui.pages.experiment import experiment_file

_LIMITS = ("usd", "tokens", "calls", "seconds")
_PROGRESS_LINES = 50
_KEPT = "Its earlier samples are kept. To test a prompt that you have edited since, use a new id."


def experiment(
    invocation: Invocation,
    *,
    target: str,
    baseline: str | None,
    inputs: str | None,
    fresh: tuple[str, ...],
    status: tuple[str, ...],
    jobs: int,
    tolerate: float,
    given_id: str | None,
    junit: str | None,
    html: str | None,
    everything: bool,
    **options: Any,
) -> Outcome:
    limits = {name: options.pop(name) for name in _LIMITS}
    if all(limit is None for limit in limits.values()):
        raise click.UsageError(
            "An experiment makes real model calls, so give it a budget, such as --usd 5"
        )
    budget = af.Budget(**limits)
    if junit is not None and html is not None and absolute(junit) == absolute(html):
        raise click.UsageError("--junit and --html name the same file")
    results = None if junit is None else ReportFile.emptied("--junit", junit)
    page = None if html is None else ReportFile.emptied("--html", html)

    flow = invocation.load(target)
    inputs_of = None if inputs is None else partial(_inputs_from, _function_named(inputs))
    # Last, so that the flow under test can't be handed any of its modules.
    load_old = partial(af.load_flow, limits=invocation.limits, isolated=True)
    old = None if baseline is None else load_old(baseline)
    experiment_id = secrets.token_hex(8) if given_id is None else given_id
    same_command = f"run the same command with --id {shlex.quote(experiment_id)}"
    advice = f"To go on without paying again, {same_command}."

    async def work() -> ExperimentReport:
        async with invocation.runtime() as runtime:
            invocation.terminal.note(f"Experiment {experiment_id}. If it stops, {same_command}.")
            with suppress(Refusal):
                if (await runtime.get(experiment_id)).mode is af.Mode.EXPERIMENT:
                    invocation.terminal.note(_KEPT)
            with interruptible(invocation, "experimenting", advice=advice):
                return await runtime.experiment(
                    flow,
                    budget=budget,
                    fresh=("model", *fresh),
                    baseline=old,
                    inputs=inputs_of,
                    status=status or None,
                    concurrency=jobs,
                    progress=partial(_show_progress, invocation.terminal, Counter()),
                    experiment_id=experiment_id,
                    **options,
                )

    report = on_loop(work, invocation.backend or default_backend(flow, *filter(None, [old])))
    if report.out_of_budget:
        invocation.terminal.note(
            f"The budget ran out. To go on without paying again, {same_command} and a higher total."
        )
    if results is not None:
        results.write(junit_xml(report, tolerate))
    if page is not None:
        page.write(on_loop(partial(experiment_file, report, tolerate)))
    view = experiment_view(report, tolerate, invocation.command_line, everything=everything)
    return Outcome(report, view, Exit(report.exit_status(tolerate)))


async def show_report(
    invocation: Invocation, runtime: af.Runtime, name: str, everything: bool, html: str | None
) -> Outcome:
    """`show`, for the id of an experiment."""
    report = await runtime.experiment_report(name)
    if html is not None:
        ReportFile("--html", html).write(await experiment_file(report, 0))
        invocation.terminal.note(f"Wrote the page to {html}.")
    return Outcome(
        report, experiment_view(report, 0, invocation.command_line, everything=everything)
    )


def _show_progress(
    terminal: Terminal, counts: Counter[str], run: ExperimentRun, done: int, total: int
) -> None:
    counts[run.outcome] += 1
    if done * _PROGRESS_LINES // total > (done - 1) * _PROGRESS_LINES // total:
        count = Text(f"[{done:>{len(str(total))}}/{total}]", "dim")
        terminal.show_on_stderr([spaced(count, Text(tally(counts)))])


async def _inputs_from(function: Callable[..., Any], trace: af.Trace) -> Mapping[str, object]:
    """A refusal leaves that run inconclusive. An error would exit with 1, as a change does."""
    try:
        if inspect.isawaitable(given := function(trace)):
            given = await given
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"--inputs raised {error!r:.200} at {place.filename}:{place.lineno}."
        raise Refusal("option.invalid", message) from None
    if not isinstance(given, Mapping):
        message = (
            f"--inputs must return a dict from name to value, and gave {type(given).__name__}."
        )
        raise Refusal("option.invalid", message)
    return given


def _function_named(target: str) -> Callable[..., Any]:
    place, _, name = target.rpartition(":")
    if not (place and name.isidentifier()):
        raise Refusal(
            "option.invalid",
            f"--inputs {target!r:.80} names no function. Give FILE.py:FUNCTION or "
            "MODULE:FUNCTION, which takes a run's Trace and returns the flow's inputs.",
        )
    is_file = place.endswith(".py")
    names = vars(import_file(absolute(place)) if is_file else import_named(place, Path.cwd()))
    if not callable(function := names.get(name)):
        functions = [known for known, value in names.items() if callable(value)]
        message = f"--inputs: {place} has no function {name!r}.{suggestion(name, functions)}"
        raise Refusal("option.invalid", message)
    return function  # type: ignore[no-any-return]
