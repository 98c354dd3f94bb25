"""The viewer's pages: each takes a query, asks the runtime, and fills a template."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import affidavit as af
from affidavit.ui.parts import charts
from affidavit.ui.parts.timeline import lined_up
from affidavit.ui.run_page import run_values
from affidavit.ui.templating import render, who_and_how

Query = Mapping[str, str]

RUNS_ON_A_PAGE = 25
_FILTERS = ("flow", "status", "mode", "since", "until")
_MODES = tuple(mode for mode in af.Mode if mode is not af.Mode.PLAN)


class Pages:
    def __init__(self, runtime: af.Runtime, by: str) -> None:
        """`by` is the name that the forms offer for who answers."""
        self._runtime = runtime
        self._by = by

    async def runs(self, query: Query) -> str:
        runs, older = await self._page_of_runs(query, **_filters(query))
        return await render(
            "runs",
            runs=runs,
            older=older,
            paged=bool(query.get("before")),
            filters={name: query.get(name, "") for name in _FILTERS},
            statuses=list(af.Status),
            modes=_MODES,
        )

    async def activity(self, query: Query) -> str:
        activity = await self._runtime.activity(**_filters(query))
        drawn = charts.charts(activity)
        return await render(
            "activity", activity=activity, charts=drawn, height=charts.HEIGHT, order=charts.OUTCOMES
        )

    async def run(self, query: Query) -> str:
        run_id = await self._runtime.find(query.get("id", "").strip())
        page = query.get("page", "1")
        number = max(1, int(page)) if page.isascii() and page.isdigit() and len(page) < 9 else 1
        values = await run_values(self._runtime, run_id, number, query.get("steps", ""))
        return await render("run", by=self._by, **values)

    async def artifact(self, query: Query) -> str:
        return await render("artifact", why=await self._runtime.why(query.get("id", "")))

    async def inbox(self, query: Query) -> str:
        runs, older = await self._page_of_runs(query, status=af.Status.WAITING)
        # A run goes on with its other steps while one of them waits.
        busy = (
            []
            if query.get("before")
            else await self._runtime.runs(
                status=(af.Status.RUNNING, af.Status.INTERRUPTED), limit=10 * RUNS_ON_A_PAGE
            )
        )
        return await render(
            "inbox",
            runs=[run for run in (*busy, *runs) if run.waiting_on],
            answered=[run for run in runs if not run.waiting_on],
            older=older,
            by=self._by,
        )

    async def answered(self, query: Query) -> str:
        return await render("answered", receipt=await self.receipt(query), run_id=query["run"])

    async def receipt(self, query: Query) -> str:
        """What the record says of the answer to one request."""
        trace = await self._runtime.trace(query.get("run", ""))
        for answer in trace.answers:
            if answer.request == query.get("request"):
                return f"The answer is on record: {who_and_how(answer)}."
        raise af.Refusal("request.unknown", f"Run {trace.run.id} has no such answer.")

    async def diff(self, query: Query) -> str:
        runtime = self._runtime
        a, b = [await runtime.find(query.get(side, "").strip()) for side in "ab"]
        left, right = await runtime.trace(a), await runtime.trace(b)
        replayed = right.run.mode is af.Mode.REPLAY and right.run.parent == a
        report = next(iter(await runtime.replays(b)), None) if replayed else None
        if report is not None:
            first, drift = report.first_divergence, report.drift
            groups = {"Other differences": [d for d in report.differences if d is not first]}
        else:
            found = await runtime.diff(a, b)
            first, drift = found.first, found.drift
            groups = {"What follows from it": [*found.following], "Unrelated": [*found.independent]}
        every = [*filter(None, [first]), *(each for group in groups.values() for each in group)]
        return await render(
            "diff",
            left=left.run,
            right=right.run,
            report=report,
            first=first,
            groups=groups,
            drift=drift,
            stretches=lined_up(left, right, every),
        )

    async def _page_of_runs(self, query: Query, **filters: Any) -> tuple[list[af.Run], str | None]:
        """With the id that the next page starts before, if there is one."""
        found = await self._runtime.runs(
            **filters, before=query.get("before") or None, limit=RUNS_ON_A_PAGE + 1
        )
        runs = found[:RUNS_ON_A_PAGE]
        return runs, runs[-1].id if len(found) > len(runs) else None


def _filters(query: Query) -> dict[str, Any]:
    given: dict[str, Any] = {name: query[name] for name in _FILTERS if query.get(name)}
    for name in given.keys() & {"since", "until"}:
        try:
            at = datetime.fromisoformat(given[name])
        except ValueError:
            message = f"{given[name]!r:.80} is not a time. Write it as 2025-01-31T09:00."
            raise af.Refusal("option.invalid", message) from None
        given[name] = at if at.tzinfo else at.replace(tzinfo=UTC)
    return given
