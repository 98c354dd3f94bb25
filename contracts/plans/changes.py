"""How a plan and its surroundings differ from a recorded run's, in lines that a person can read."""

from collections.abc import Iterable, Iterator
from typing import Any

from attrs import fields, has

from affidavit.contracts.budgets import Budget, Cost
from affidavit.contracts.plans.plan import KEYS, PLACEMENT, Plan, by_key
from affidavit.contracts.refusals import Problem

_PARTS = {
    "steps": "step",
    "checks": "check",
    "guards": "guard",
    "datasets": "dataset",
    "tools": "tool",
    "takes": "parameter",
}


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


def plan_changes(old: Plan, new: Plan) -> list[str]:
    """Everything that the fingerprint covers, and edits to sources under a `version` too."""
    return list(_changes(old.manifest, new.manifest, "", ""))


def environment_changes(old: Plan, new: Plan) -> list[str]:
    before, after = _environment(old), _environment(new)
    return [
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _environment(plan: Plan) -> dict[str, str]:
    environment = plan.environment
    return {
        "python": environment.python,
        "implementation": environment.implementation,
        "platform": environment.platform,
        **{f"package {name!r}": version for name, version in environment.packages},
    }


def _changes(old: Any, new: Any, place: str, prefix: str) -> Iterator[str]:
    for field in fields(type(old)):
        name, before, after = field.name, getattr(old, field.name), getattr(new, field.name)
        if before == after or name in PLACEMENT:
            continue
        kind = type(after if before is None else before)
        if name == "source":
            yield f"{place}source changed"
        elif kind is tuple and type((before or after)[0]) in KEYS:
            yield from _part_changes(by_key(before), by_key(after), f"{place}{_PARTS[name]}")
        elif has(kind) and before is not None and after is not None:
            yield from _changes(before, after, place, f"{prefix}{name}.")
        elif kind in (Budget, Cost) and (before or after) != kind():
            yield from _changes(before or kind(), after or kind(), place, f"{prefix}{name}.")
        else:
            yield f"{place}{prefix}{name}: {_shown(before)} -> {_shown(after)}"


def _part_changes(old: dict[str, Any], new: dict[str, Any], what: str) -> Iterator[str]:
    for key in old | new:
        if key not in new:
            yield f"{what} {key!r}: removed"
        elif key not in old:
            yield f"{what} {key!r}: added"
        elif old[key] != new[key]:
            yield from _changes(old[key], new[key], f"{what} {key!r}: ", "")


def _shown(value: object) -> str:
    match value:
        case None | bool():
            return str(value).lower()
        case tuple():
            return f"[{', '.join(map(str, value))}]"
        case _:
            return str(value)


def drift_between(old: Plan, new: Plan, problems: Iterable[Problem] = ()) -> tuple[str, ...]:
    return (
        *(f"{_kind(change)}: {change}" for change in plan_changes(old, new)),
        *(f"environment: {change}" for change in environment_changes(old, new)),
        *(f"{DRIFT_CODES[problem.code]}: {problem.message}" for problem in problems),
    )


def _kind(change: str) -> str:
    return next((kind for kind, starts in _KINDS.items() if change.startswith(starts)), "plan")
