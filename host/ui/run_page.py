"""One run's page, served or as a file."""

from collections.abc import Mapping
from typing import Any

import affidavit as af
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.names import CHILD_MARK
from affidavit.ui.parts import graph, timeline
from affidavit.ui.parts.gates import decision, gates
from affidavit.ui.templating import render

STEPS_ON_A_PAGE = 50
_MOST_OPENED = 3
_ALWAYS_SPENT = ("seconds", "steps", "calls")


async def run_file(runtime: af.Runtime, run_id: str) -> str:
    """With every step, and no script, form or link that leads out of it."""
    return await render("run", served=False, **await run_values(runtime, run_id, None, ""))


async def run_values(
    runtime: af.Runtime, run_id: str, page: int | None, prefix: str
) -> dict[str, Any]:
    """The timeline has those steps whose ids begin with `prefix`: one page of them, or all."""
    trace = await runtime.trace(run_id)
    run, plan = trace.run, await runtime.recorded_plan(run_id)
    linked = CHILD_MARK in run_id or run.mode is af.Mode.JUDGMENT
    replays = [] if linked else await runtime.replays(run_id)
    policy = plan.manifest.policy if plan else None
    steps = [step for step in trace.steps if step.id.startswith(prefix)]
    troubled = [step for step in steps if timeline.is_troubled(step, run)]
    pages = 1 if page is None else max(1, -(-len(steps) // STEPS_ON_A_PAGE))
    opened = {step.id for step in (steps if len(steps) == 1 else troubled[:_MOST_OPENED])}
    if page is not None and pages > 1:
        page = min(page, pages)
        steps.sort(key=lambda step: not timeline.is_troubled(step, run))
        steps = steps[(page - 1) * STEPS_ON_A_PAGE : page * STEPS_ON_A_PAGE]
    artifacts = await runtime.artifacts(run_id)
    outputs = {a.step: a for a in artifacts if a.scope is af.Scope.OUTPUT}
    budgets = {spec.id: spec.budget for spec in plan.manifest.steps} if plan else {}
    return {
        "trace": trace,
        "run": run,
        "gates": gates(run, replays),
        "replays": replays,
        "policy": policy,
        "findings": [
            (finding, decision(finding, policy))
            for finding in sorted(run.findings, key=lambda f: (f.passed, f.engine == "builtin"))
        ],
        "spending": _spending(run.spent, run.budget),
        "step_spending": lambda step: _spending(step.spent, budgets.get(step.id)),
        "drawing": graph.draw(_parents(trace, plan), {s.id: s.status for s in trace.steps}),
        "box_size": (graph.WIDTH, graph.HEIGHT),
        "axis": timeline.Axis(trace.steps),
        "talk": timeline.talk,
        "steps": steps,
        "anchors": {step.id: f"step-{number}" for number, step in enumerate(trace.steps)},
        "shown_steps": {step.id for step in steps},
        "opened": opened,
        "page": min(page or 1, pages),
        "pages": pages,
        "prefix": prefix,
        "outputs": outputs,
        "artifacts": [a for a in artifacts if a.scope is not af.Scope.OUTPUT],
    }


def _parents(trace: af.Trace, plan: af.Plan | None) -> Mapping[str, tuple[str, ...]]:
    """The plan's steps, and those of the run's own that it lacks, as observed ones may be."""
    parents = {node.id: node.parents for node in plan.order} if plan else {}
    if trace.run.mode is af.Mode.OBSERVE or CHILD_MARK in trace.run.id:
        parents = {}
    depth = min((step.id.count("/") for step in trace.steps), default=0)
    for step in trace.steps:
        flow, slash, _ = step.id.rpartition("/")
        if step.id not in parents and step.id.count("/") == depth:
            sources = (flow + slash + name for name in step.sources)
            parents[step.id] = tuple(name for name in sources if name in parents)
    return parents


def _spending(spent: af.Spent, budget: af.Budget | None) -> list[tuple[str, Any, Any]]:
    """Each dimension that is limited or was used, with its use and its limit."""
    rows = [(name, getattr(spent, name), getattr(budget, name, None)) for name in DIMENSIONS]
    return [
        (name, used, limit)
        for name, used, limit in rows
        if limit is not None or name in _ALWAYS_SPENT or (used and name in ("tokens", "usd"))
    ]
