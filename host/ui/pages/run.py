"""One run's page, served or as a file: its steps, its gates and its findings."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from attrs import evolve, frozen

import affidavit as af
from affidavit.contracts.artifacts.origins import origins_of
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.names import CHILD_MARK, CHILD_SEGMENT, join, last_segment, lineage, parent
from affidavit.contracts.summaries.runs import child_id
from affidavit.ui import graph
from affidavit.ui.addresses import Wholes, step_link
from affidavit.ui.gates import consequence, gates_of
from affidavit.ui.outline import CallRow, Outline, Row, StepRow, preview
from affidavit.ui.quotes import Links
from affidavit.ui.templating import render
from affidavit.ui.timeline import Axis
from affidavit.ui.visit import Visit

STEPS_ON_A_PAGE = 50
_ALWAYS_SPENT = ("seconds", "steps", "calls")


@frozen
class View:
    """Which part of the timeline is asked for."""

    page: int | None = None
    """`None` in a file, which has every step and row."""
    prefix: str = ""
    """Only the steps whose names begin so."""
    step: str = ""
    call: str = ""
    """The id of a step or a call to open, on whichever page holds it."""
    all_rows: bool = False
    """Leave out none of that step's rows."""


async def run(visit: Visit) -> str:
    run_id, query = await visit.run_id(), visit.query
    view = View(
        visit.number("page", 1),
        query.get("steps", ""),
        query.get("step", ""),
        visit.text("call"),
        all_rows=visit.text("rows") == "all",
    )
    return await visit.render("run", **await _values(visit.runtime, run_id, view, Wholes(run_id)))


async def run_file(runtime: af.Runtime, run_id: str, *, everything: bool = False) -> str:
    """With every step, and no script, form or link that leads out of it.

    With `everything`, it has the artifacts' contents too, and no value is cut.
    """
    values = await _values(runtime, run_id, View(), Wholes(uncut=everything))
    return await render("run", served=False, **values)


async def _values(runtime: af.Runtime, run_id: str, view: View, whole: Wholes) -> dict[str, Any]:
    trace = await runtime.trace(run_id)
    run, plan = trace.run, await runtime.recorded_plan(run_id)
    linked = trace.path or run.mode in (af.Mode.JUDGMENT, af.Mode.EXPERIMENT)
    replays = [] if linked else await runtime.replays(run_id)
    artifacts: Sequence[af.ArtifactRecord] = await (
        runtime.read_artifacts(run_id) if whole.uncut else runtime.artifacts(run_id)
    )
    output_ids = {a.step: a.id for a in artifacts if a.scope is af.Scope.OUTPUT}
    outline, axis, outputs = Outline(trace), Axis(trace, datetime.now(UTC)), _outputs(trace)
    root_id = run_id.partition(CHILD_MARK)[0]
    policy = plan.manifest.policy if plan else None
    budgets = {join(trace.path, s.id): s.budget for s in plan.manifest.steps} if plan else {}
    spent = evolve(run.spent, seconds=run.spent.seconds + axis.unrecorded_seconds)
    origins = _origins(trace, outputs, output_ids) if whole.id else ()
    # A child that its parent took as accepted, in a run that isn't live.
    went_well = trace.path and run.status is af.Status.NON_CERTIFIABLE and not run.failure
    return {
        "trace": trace,
        "run": run,
        "run_id": run_id,
        "root_id": root_id,
        "state": run.verdict or ("finished" if went_well else run.status),
        "caller": _caller(root_id, trace.path),
        "whole": whole,
        "gates": gates_of(run, replays),
        "replays": replays,
        "policy": policy,
        "is_erased": plan is None or any(map(_is_erased, _values_of(trace))),
        "consequence": partial(consequence, policy=policy),
        "spending": _spending(spent, run.budget),
        "step_spending": lambda step: _spending(
            evolve(step.spent, seconds=axis.seconds_of(step)), budgets.get(step.id)
        ),
        "drawing": graph.draw(_parents(outline, plan, run), {s.name: s.state for s in outline.top}),
        "box_size": (graph.WIDTH, graph.HEIGHT),
        "row_of": partial(_first_row, {row.name: row for row in outline.top}),
        "outline": outline,
        "axis": axis,
        "preview": preview,
        "view": view,
        **_page(outline, view),
        "outputs": outputs,
        "output_ids": output_ids,
        "links": Links(origins) if origins else None,
        "artifacts": [a for a in artifacts if a.scope not in (af.Scope.OUTPUT, af.Scope.INPUT)],
        "input_ids": {
            a.id.partition(CHILD_MARK)[2]: a.id for a in artifacts if a.scope is af.Scope.INPUT
        },
        "evidence": await runtime.evidence(run_id) if run.spent.evidence else [],
    }


def _page(outline: Outline, view: View) -> dict[str, Any]:
    """Chooses the steps to show, and opens the rows that the reader is likely to want."""
    asked: Row | None = outline.calls.get(view.call) or outline.steps.get(view.step)
    around = list(asked.outward()) if asked else []
    steps = [row for row in outline.top if row.name.startswith(view.prefix) or row in around]
    page, pages = 1, 1 if view.page is None else max(1, -(-len(steps) // STEPS_ON_A_PAGE))
    if view.page is not None and pages > 1:
        steps.sort(key=lambda row: not row.is_troubled)
        page = min(view.page, pages)
        page = next((n // STEPS_ON_A_PAGE + 1 for n, s in enumerate(steps) if s in around), page)
        steps = steps[(page - 1) * STEPS_ON_A_PAGE : page * STEPS_ON_A_PAGE]
    if not isinstance(asked, CallRow):
        outline.open_troubled(asked.rows if asked else steps)
    for row in (*around, *(steps if len(steps) == 1 else ())):
        row.is_open = True
    return {"steps": steps, "page": page, "pages": pages, "asked": asked}


def _first_row(rows: Mapping[str, StepRow], box: graph.Box) -> StepRow | None:
    """Where a box leads: to a step in it that has started, and by choice one in trouble."""
    started = [rows[name] for name in box.steps if name in rows]
    return min(started, key=lambda row: not row.is_troubled, default=None)


def _parents(outline: Outline, plan: af.Plan | None, run: af.Run) -> dict[str, tuple[str, ...]]:
    """By name: the plan's steps, and those of the run's own that it lacks, as undos are."""
    planned = plan.order if plan and run.mode is not af.Mode.OBSERVE else ()
    parents = {node.id: node.parents for node in planned}
    for row in outline.top:
        if row.name not in parents:
            writers = list(outline.calls[row.write.id].outward())[-1:] if row.write else []
            sources = (*row.step.sources, *(s.name for s in writers if isinstance(s, StepRow)))
            parents[row.name] = tuple(name for name in sources if name in parents)
    return parents


def _outputs(trace: af.Trace) -> dict[str, Any]:
    """By step id, those of child flows included."""
    flows = [(trace.path, trace.run.outputs), *((c.path, c.outputs) for c in trace.children)]
    return {join(path, name): value for path, outputs in flows for name, value in outputs.items()}


def _origins(
    trace: af.Trace, outputs: Mapping[str, Any], ids: Mapping[str | None, str]
) -> tuple[af.Origin, ...]:
    """None for a replay or a sample, whose artifacts' ids are those of the run that it repeats."""
    own = [step for step in trace.steps if step.id in outputs and not trace.run.mode.reruns]
    return origins_of(
        [(ids[step.id], outputs[step.id]) for step in own if step.kind is af.StepKind.RETRIEVAL],
        [outputs[step.id] for step in own if step.kind is af.StepKind.REASONING],
    )


def _caller(root_id: str, path: str) -> tuple[str, str, str] | None:
    """For a child flow: the run or child that ran it, the step there, and that step's address."""
    if not path:
        return None
    outer = list(lineage(parent(path)))
    flow = next(p for p in outer if not p or last_segment(p).startswith(CHILD_SEGMENT))
    step, caller = outer[outer.index(flow) - 1], child_id(root_id, flow) if flow else root_id
    return caller, last_segment(step), step_link(caller, step)


def _spending(spent: af.Spent, budget: af.Budget | None) -> list[tuple[str, Any, Any]]:
    """Each dimension that is limited or was used, with its use and its limit."""
    rows = [(name, getattr(spent, name), getattr(budget, name, None)) for name in DIMENSIONS]
    return [
        (name, used, limit)
        for name, used, limit in rows
        if limit is not None or name in _ALWAYS_SPENT or (used and name in ("tokens", "usd"))
    ]


def _values_of(trace: af.Trace) -> Iterator[object]:
    yield from (*trace.inputs.values(), *trace.run.outputs.values())
    for call in (call for step in trace.steps for call in step.calls):
        yield from (*call.arguments.values(), call.result)


def _is_erased(value: object) -> bool:
    return isinstance(value, af.Withheld) and value.reason == "erased"
