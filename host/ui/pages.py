"""The viewer's pages, each filled from the runtime, and the forms that answer requests."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from weakref import WeakValueDictionary

import trio

import affidavit as af
from affidavit.contracts.answers.expectations import Notation, Written
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.record.requests import RepeatedAnswer
from affidavit.contracts.values.strict_json import parse_json
from affidavit.ui.charts import HEIGHT, OUTCOMES, draw_charts
from affidavit.ui.run_page import run_values
from affidavit.ui.templating import render, who_and_how
from affidavit.ui.timeline import aligned_steps

Query = Mapping[str, str]
Form = Mapping[str, str]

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
        drawn = draw_charts(activity)
        return await render(
            "activity", activity=activity, charts=drawn, height=HEIGHT, order=OUTCOMES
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
            runs=[
                run for run in (*busy, *runs) if any(r.kind.needs_a_person for r in run.waiting_on)
            ],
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
            stretches=aligned_steps(left, right, every),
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


class Answers:
    """Records what a form says. Each names the request that its page showed, and no other."""

    def __init__(self, runtime: af.Runtime) -> None:
        self._runtime = runtime
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    async def give(self, form: Form) -> None:
        """A form that is sent again waits for the first, and then succeeds without effect."""
        async with self._locks.setdefault(form.get("request", ""), trio.Lock()):
            with suppress(RepeatedAnswer):
                await self._give(form)

    async def _give(self, form: Form) -> None:
        runtime, run_id, action = self._runtime, form.get("run", ""), form.get("action", "")
        who: dict[str, Any] = {"by": form.get("by", "").strip(), "request": form.get("request", "")}
        match action:
            case "approve":
                await runtime.approve(run_id, **who)
            case "deny":
                await runtime.deny(run_id, reason=form.get("reason") or None, **who)
            case "answer":
                await runtime.answer(run_id, _written(form), **who)
            case "happened":
                await runtime.resolve(run_id, happened=True, result=_written(form), **who)
            case "resend":
                await runtime.resolve(run_id, happened=False, **who)
            case "fail":
                error = form.get("reason") or f"{who['by']} found that the write did not happen"
                await runtime.resolve(run_id, happened=False, error=error, **who)
            case "raise":
                await runtime.raise_budget(run_id, _budget(form), **who)
            case _:
                raise af.Refusal("answer.invalid", f"{action!r:.40} is no answer to this request.")


def _written(form: Form) -> Written:
    if "option" in form:
        try:
            return Written(str(parse_json(form["option"])))
        except ValueError:
            raise af.Refusal("answer.invalid", "That is not one of the options.") from None
    text = form.get("text", "").replace("\r\n", "\n")  # A browser sends each line break so.
    return Written(text, Notation.JSON if "json" in form else Notation.TEXT)


def _budget(form: Form) -> af.Budget:
    dimension, text = form.get("dimension", ""), form.get("text", "").strip()
    if dimension in DIMENSIONS:
        with suppress(ValueError):
            read: Any = {"usd": str, "seconds": float}.get(dimension, int)
            return af.Budget(**{dimension: read(text.removeprefix("$"))})
    raise af.Refusal("answer.invalid", f"{text!r:.40} is not a limit. Give a number.")
