"""What was spent, on what and by which runs, and how much of each quota is used."""

from datetime import UTC, datetime, timedelta
from functools import partial

from attrs import evolve

import affidavit as af
from affidavit.ui.filters import MODES, Filters, filters_of
from affidavit.ui.visit import Visit

ROWS_ON_A_PAGE = 50
_ALLOWANCES = 5
DEAREST = 50
_MOST_TABS = 8
_DAYS = {"Today": 1, "7 days": 7, "30 days": 30}


async def spending(visit: Visit) -> str:
    """With a `key`, or with `none` for the calls that have no such key, that figure's runs."""
    runtime, by, offset = visit.runtime, visit.text("by") or "flow", visit.number("offset")
    names = await runtime.names()
    filters, key = await filters_of(visit, names), visit.query.get("key")
    within = (by, key) if key is not None or visit.text("none") else None
    found = await runtime.spending(
        by="run" if within else by,
        within=within,
        limit=ROWS_ON_A_PAGE,
        offset=offset,
        **filters.options,
    )
    quotas = [] if within or offset else await runtime.quotas(limit=_ALLOWANCES)
    tabs = ["flow", "tool", "model", *(f"label:{key}" for key in names.label_keys[:_MOST_TABS])]
    return await visit.render(
        "spend",
        spending=found,
        by=by,
        within=within,
        place={"by": by, **(_group(key) if within else {})},
        group=_group,
        offset=offset,
        rows=ROWS_ON_A_PAGE,
        filters=filters,
        names=names,
        modes=MODES,
        tabs=dict.fromkeys([*tabs, by, "run"]),
        periods=_periods(filters),
        quotas=[(report, await _uses(runtime, report)) for report in quotas],
        runs_of=_runs_of,
    )


def _group(key: str | None) -> dict[str, str]:
    return {"none": "1"} if key is None else {"key": key}


def _periods(filters: Filters) -> dict[str, Filters]:
    tomorrow = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(1)
    starts = {name: tomorrow - timedelta(days) for name, days in _DAYS.items()} | {"All time": None}
    return {name: evolve(filters, since=since, until=None) for name, since in starts.items()}


async def _uses(runtime: af.Runtime, report: af.QuotaReport) -> list[tuple[af.QuotaUse, bool]]:
    """Each allowance, and whether its use has estimates. A quota's own totals don't say."""
    if not report.use:
        return []
    quota = report.quota
    spent = partial(runtime.spending, labels=quota.where, since=report.since)
    if quota.per is None:
        return [(report.use[0], (await spent()).total.estimated)]
    # Each query reads the whole period, and the most used allowances are mostly the dearest.
    by = f"label:{quota.per}"
    dearest = await spent(by=by, limit=DEAREST)
    estimated = {group.key: group.estimated for group in dearest.groups}
    for use in report.use if dearest.group_count > DEAREST else ():
        if use.value not in estimated:
            estimated[use.value] = (await spent(within=(by, use.value))).total.estimated
    return [(use, estimated.get(use.value, False)) for use in report.use]


def _runs_of(report: af.QuotaReport, use: af.QuotaUse | None) -> str:
    """The address of the runs that drew on one allowance, or with no `use`, of all allowances."""
    per, filters = report.quota.per, Filters(labels=report.quota.where, since=report.since)
    if per is None:
        return filters.link("spending", by="run")
    return filters.link("spending", by=f"label:{per}", **(_group(use.value) if use else {}))
