"""An experiment as a test."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import affidavit as af
from affidavit.contracts.experiments import words
from affidavit.contracts.experiments.report import ExperimentReport, checked_share
from affidavit.contracts.phrases import counted, harmless

if TYPE_CHECKING:
    from affidavit.runtime.startup import StorePath

_RUNS_SHOWN = 10
_VALUE_LENGTH = 200


async def check_experiment(
    store: StorePath,
    flow: af.Flow,
    *,
    budget: af.Budget,
    tolerate: float = 0.0,
    **options: Any,
) -> ExperimentReport:
    """Raise `AssertionError` where `affidavit experiment` would exit with 1 or 3.

    The runs come from `store`, and the samples are recorded there, as are those that
    have ended if it is cancelled. `options` are those of `Runtime.experiment`.
    """
    __tracebackhide__ = True
    checked_share(tolerate)
    async with af.open_runtime(store, create=False) as runtime:
        report = await runtime.experiment(flow, budget=budget, **options)
    if report.exit_status(tolerate):
        raise AssertionError("\n".join(_failure(report, tolerate)))
    return report


def _failure(report: ExperimentReport, tolerate: float) -> Iterator[str]:
    yield f"Experiment {report.id}: {words.headline(report)}. {words.verdict(report, tolerate)}"
    yield from words.cautions(report)
    runs = [run for run in words.gravest_first(report) if run.outcome not in ("same", "better")]
    for run in runs[:_RUNS_SHOWN]:
        yield f"{run.run_id} is {run.outcome}:"
        yield from (f"  {harmless(row)}" for row in words.run_lines(run, _VALUE_LENGTH))
    if len(runs) > _RUNS_SHOWN:
        yield f"… and {counted(len(runs) - _RUNS_SHOWN, 'more run')}"
