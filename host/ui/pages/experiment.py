"""The list of experiments, and one's report: served, or as a file with no script and no request."""

from typing import Any

from affidavit.contracts.experiments import words
from affidavit.contracts.experiments.report import ExperimentReport
from affidavit.ui import marking
from affidavit.ui.templating import render
from affidavit.ui.visit import Visit

EXPERIMENTS_ON_A_PAGE = 25


async def experiments(visit: Visit) -> str:
    before = visit.text("before") or None
    found = await visit.runtime.experiments(before=before, limit=EXPERIMENTS_ON_A_PAGE + 1)
    shown = found[:EXPERIMENTS_ON_A_PAGE]
    older = shown[-1].id if len(found) > len(shown) else None
    return await visit.render("experiments", experiments=shown, older=older, paged=bool(before))


async def experiment(visit: Visit) -> str:
    report = await visit.runtime.experiment_report(visit.text("id"))
    return await visit.render("experiment", **_values(report, 0))


async def experiment_file(report: ExperimentReport, tolerate: float) -> str:
    return await render("experiment", served=False, **_values(report, tolerate))


def _values(report: ExperimentReport, tolerate: float) -> dict[str, Any]:
    runs = {run.run_id: run for run in report.runs}
    return {
        "report": report,
        "tolerate": tolerate,
        "runs": runs,
        "words": words,
        "marking": marking,
    }
