"""Refusing a request that conflicts with the stored run that it would join or resume."""

from affidavit.actors.mail import messages as m
from affidavit.contracts.plans.changes import plan_changes
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record import events as e
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal


def check_same_run(run: Fold | Record, message: m.Start | m.Resume, plan: Plan | None) -> None:
    """Refuse to join or resume a run with anything but what it began with. `plan` is its own."""
    was = run.started
    now = message.started if isinstance(message, m.Start) else was
    same = {
        "mode": was.mode is now.mode,
        "plan": was.flow.fingerprint == message.program.plan.fingerprint,
        "inputs": was.flow.inputs_digest == now.flow.inputs_digest,
        "parent": was.parent == now.parent,
        "session": was.session == now.session,
        "labels": was.labels == now.labels,
        "dropped guarantees": was.drops == now.drops,
    }
    if not same["plan"] and same["inputs"]:
        changes = plan_changes(plan, message.program.plan) if plan else []
        lines = "".join(f"\n- {change}" for change in changes)
        advice = (
            "It has ended, and `runtime.get` gives its result. To run this plan, give another id."
            if run.status.sealed
            else "Move it to this plan with `affidavit upgrade FLOW` (`runtime.upgrade`), go back "
            "to the flow that it had, or fork it."
        )
        what = f"The plan has changed since run {message.run_id} began."
        raise Refusal("plan.changed", f"{what}{lines}\n{advice}")
    if other := [name for name, equal in same.items() if not equal]:
        raise Refusal(
            "run.conflict",
            f"Run {message.run_id!r} exists, and differs in its {' and '.join(other)}. "
            "Give this run another id.",
        )


def check_simulators(was: e.RunStarted, message: m.Start | m.Resume) -> None:
    given = message.started.simulators if isinstance(message, m.Start) else ()
    if lacking := [name for name, digest in was.simulators if (name, digest) not in given]:
        raise Refusal(
            "run.conflict",
            f"Dry run {message.run_id} had simulators for {', '.join(lacking)}, which aren't "
            "stored. To go on, call `run` with its run_id, its inputs and the same simulators.",
        )


def changed_plan_warnings(fingerprint: str | None, plan: Plan) -> list[e.Warned]:
    """For a run whose own plan has this fingerprint."""
    summary = (
        f"A host could not resume this run, because its plan ({plan.fingerprint[:12]}) is another. "
        "Run `affidavit upgrade FLOW`, resume it with the flow that it had, or fork it."
    )
    return [] if fingerprint == plan.fingerprint else [e.Warned("plan.changed", summary)]
