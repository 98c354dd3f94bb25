"""The list of runs, and the charts above it."""

from typing import Any

import affidavit as af
from affidavit.ui.charts import HEIGHT, OUTCOMES, draw_charts
from affidavit.ui.filters import MODES, filters_of
from affidavit.ui.visit import Visit

RUNS_ON_A_PAGE = 25


async def runs(visit: Visit) -> str:
    names, before = await visit.runtime.names(), visit.text("before") or None
    filters, own = await filters_of(visit, names), _own_filters(visit)
    found = await visit.runtime.runs(
        **filters.options, **own, before=before, limit=RUNS_ON_A_PAGE + 1
    )
    shown = found[:RUNS_ON_A_PAGE]
    return await visit.render(
        "runs",
        runs=shown,
        older=shown[-1].id if len(found) > len(shown) else None,
        paged=bool(before),
        filters=filters,
        own=own,
        names=names,
        statuses=list(af.Status),
        modes=MODES,
    )


async def activity(visit: Visit) -> str:
    filters = await filters_of(visit, await visit.runtime.names())
    found = await visit.runtime.activity(**filters.options, **_own_filters(visit))
    return await visit.render(
        "activity",
        activity=found,
        charts=draw_charts(found),
        height=HEIGHT,
        order=OUTCOMES,
        filters=filters,
    )


def _own_filters(visit: Visit) -> dict[str, Any]:
    return {name: visit.text(name) or None for name in ("status", "session")}
