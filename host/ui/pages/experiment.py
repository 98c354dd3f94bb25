"""An experiment's report as one file, with no script and no request."""

from affidavit.contracts.experiments import words
from affidavit.contracts.experiments.report import ExperimentReport
from affidavit.ui.templating import render


async def experiment_file(report: ExperimentReport, tolerate: float) -> str:
    return await render(
        "experiment",
        served=False,
        report=report,
        tolerate=tolerate,
        runs={run.run_id: run for run in report.runs},
        words=words,
    )
