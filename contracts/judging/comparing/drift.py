"""What has changed around a run, as opposed to in its behaviour. Each line names its kind."""

from collections.abc import Iterable

from affidavit.contracts.plans.changes import environment_changes, plan_changes
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.refusals import Problem

DRIFT_CODES = {
    "flow.deprecated": "plan",
    "dataset.deprecated": "dataset",
    "dataset.changed": "dataset",
    "dataset.missing": "dataset",
    "environment.python": "environment",
    "environment.package": "environment",
}
"""What would refuse a new run, and in a replay is drift of the kind given."""

_KINDS = {
    "policy": ("policy", "envelope", "determinism"),
    "dataset": ("dataset ",),
    "environment": ("python:", "packages:"),
}


def drift_between(old: Plan, new: Plan, problems: Iterable[Problem] = ()) -> tuple[str, ...]:
    return (
        *(f"{_kind(change)}: {change}" for change in plan_changes(old, new)),
        *(f"environment: {change}" for change in environment_changes(old, new)),
        *(f"{DRIFT_CODES[problem.code]}: {problem.message}" for problem in problems),
    )


def _kind(change: str) -> str:
    return next((kind for kind, starts in _KINDS.items() if change.startswith(starts)), "plan")
