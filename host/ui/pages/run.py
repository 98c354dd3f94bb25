"""One run's page, served or as a file: its steps, its gates and its findings."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

import affidavit as af
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.refusals import CODES
from affidavit.contracts.verdicts.arbitration import Bearing, bearing
from affidavit.ui import graph, timeline
from affidavit.ui.conversations import shown_step
from affidavit.ui.templating import render
from affidavit.ui.visit import Visit

_JUDGED = ("check.", "policy.", "escalation.")
_UNAUTHORISED = ("budget.", "call.denied", "entropy.")
STEPS_ON_A_PAGE = 50
_MOST_OPENED = 3
_ALWAYS_SPENT = ("seconds", "steps", "calls")

PASSED, FAILED, OPEN, UNTRIED = "passed", "failed", "waiting", "not reached"


async def run(visit: Visit) -> str:
    run_id, page = await visit.run_id(), visit.number("page", 1)
    values = await run_values(visit.runtime, run_id, page, visit.query.get("steps", ""))
    return await visit.render("run", **values)


async def run_file(runtime: af.Runtime, run_id: str) -> str:
    """With every step, and no script, form or link that leads out of it."""
    return await render("run", served=False, **await run_values(runtime, run_id, None, ""))


async def run_values(
    runtime: af.Runtime, run_id: str, page: int | None, prefix: str
) -> dict[str, Any]:
    """The timeline has those steps whose ids begin with `prefix`: one page of them, or all."""
    trace = await runtime.trace(run_id)
    run, plan = trace.run, await runtime.recorded_plan(run_id)
    linked = CHILD_MARK in run_id or run.mode in (af.Mode.JUDGMENT, af.Mode.EXPERIMENT)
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
        "gates": _gates(run, replays),
        "replays": replays,
        "policy": policy,
        "findings": [
            (finding, _consequence(finding, policy))
            for finding in sorted(run.findings, key=lambda f: (f.passed, f.engine == "builtin"))
        ],
        "spending": _spending(run.spent, run.budget),
        "step_spending": lambda step: _spending(step.spent, budgets.get(step.id)),
        "drawing": graph.draw(_parents(trace, plan), {s.id: s.status for s in trace.steps}),
        "box_size": (graph.WIDTH, graph.HEIGHT),
        "axis": timeline.Axis(trace.steps),
        "shown_step": shown_step,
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


@frozen
class GateState:
    gate: af.Gate
    state: str
    note: str


def _gates(run: af.Run, replays: Sequence[af.ReplayReport]) -> list[GateState]:
    """How the run stands at each of the six gates."""
    code = run.failure.code if run.failure else ""
    return [
        GateState(af.Gate.RESOLUTION, PASSED, f"Plan {run.fingerprint[:12]} was admitted"),
        GateState(af.Gate.AUTHORITY, *_authority(run, code)),
        GateState(af.Gate.FINALIZATION, *_finalization(run, code)),
        GateState(af.Gate.ARBITRATION, *_arbitration(run, code)),
        # A record or payload that fails its hash is refused, and gets no page.
        GateState(af.Gate.PERSISTENCE, PASSED, "The record matches its hashes"),
        GateState(af.Gate.REPLAY, *_replay(code, replays)),
    ]


def _authority(run: af.Run, code: str) -> tuple[str, str]:
    if code.startswith(_UNAUTHORISED) or (code in CODES and CODES[code][0] is af.Gate.AUTHORITY):
        return FAILED, f"Stopped by {code}"
    kinds = {request.kind for request in run.waiting_on} - {af.RequestKind.ESCALATION}
    if any(kind.needs_a_person for kind in kinds):
        return OPEN, "A person must answer"
    if run.mode is af.Mode.OBSERVE:
        return UNTRIED, "The work was done elsewhere"
    if run.mode is af.Mode.UNSAFE:
        return "unknown", "Guarantees were dropped"
    return PASSED, "Every call sent was allowed" + ("" if run.status.sealed else " so far")


def _finalization(run: af.Run, code: str) -> tuple[str, str]:
    if not run.status.sealed:
        return UNTRIED, "The run is still open"
    if code == "trace.incomplete":
        return FAILED, "The trace is incomplete"
    return PASSED, "The trace is closed"


def _arbitration(run: af.Run, code: str) -> tuple[str, str]:
    if any(request.kind is af.RequestKind.ESCALATION for request in run.waiting_on):
        return OPEN, "A person must decide"
    if code.startswith(_JUDGED) and code != "policy.effect":
        return FAILED, f"Decided by {code}"
    if run.status is af.Status.ACCEPTED:
        return PASSED, "The policy accepts it"
    if not run.status.sealed:
        return UNTRIED, "The run is still open"
    return (UNTRIED, "It was stopped first") if code else ("unknown", "Only a live run is accepted")


def _replay(code: str, replays: Sequence[af.ReplayReport]) -> tuple[str, str]:
    if code == "resume.diverged":
        return FAILED, "A resume left the record"
    if not replays:
        return UNTRIED, "It has not been replayed"
    verdict = replays[0].verdict
    state = {af.Verdict.UNACCEPTABLE: FAILED, af.Verdict.NON_CERTIFIABLE: "unknown"}
    return state.get(verdict, PASSED), f"Last replay: {verdict.replace('_', ' ')}"


def _consequence(finding: af.Finding, policy: af.Policy | None) -> str:
    """What the policy makes of a finding. `policy` is `None` once the plan is erased."""
    if policy is None:
        return "The policy was erased"
    if finding.engine == "guard" and finding.result is af.Result.FAILED:
        return "The call was not sent"
    votes = policy.arbitration == "quorum" and finding.engine == "check"
    match bearing(finding, policy):
        case Bearing.STOPS if finding.result is af.Result.ERROR:
            return "No verdict, so the run can't be certified"
        case Bearing.STOPS:
            return "Rejects the run"
        case Bearing.ESCALATES:
            return "Left to a person"
        case _ if finding.passed:
            return "A vote for the run" if votes else "No objection"
    return "A vote against the run" if votes else "Only a warning"
