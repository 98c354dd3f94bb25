"""The list of runs, and the charts above it."""

from typing import Any

import affidavit as af
from affidavit.ui.charts import HEIGHT, OUTCOMES, draw_charts
from affidavit.ui.visit import Visit

RUNS_ON_A_PAGE = 25
_FILTERS = ("flow", "status", "mode", "since", "until")
_MODES = tuple(mode for mode in af.Mode if mode is not af.Mode.PLAN)


async def runs(visit: Visit) -> str:
    before = visit.text("before") or None
    found = await visit.runtime.runs(**_filters(visit), before=before, limit=RUNS_ON_A_PAGE + 1)
    shown = found[:RUNS_ON_A_PAGE]
    return await visit.render(
        "runs",
        runs=shown,
        older=shown[-1].id if len(found) > len(shown) else None,
        paged=bool(before),
        filters={name: visit.text(name) for name in _FILTERS},
        statuses=list(af.Status),
        modes=_MODES,
    )


async def activity(visit: Visit) -> str:
    found = await visit.runtime.activity(**_filters(visit))
    return await visit.render(
        "activity", activity=found, charts=draw_charts(found), height=HEIGHT, order=OUTCOMES
    )


def _filters(visit: Visit) -> dict[str, Any]:
    names = {name: visit.text(name) or None for name in ("flow", "status", "mode")}
    return names | {name: visit.time(name) for name in ("since", "until")}
