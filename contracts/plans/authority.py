"""The execution authority gate: whether a resolved plan may run here, for this tenant."""

from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

from attrs import field, frozen

from affidavit.contracts.budgets import Budget
from affidavit.contracts.plans.manifest import (
    TOOL_EFFECTS,
    Manifest,
    StepSpec,
    ToolSpec,
    chosen,
    strings,
)
from affidavit.contracts.plans.program import Program
from affidavit.contracts.refusals import Problem
from affidavit.contracts.vocabulary import Effect, Mode, StepKind

_KINDS = frozenset(StepKind)
_BOUNDS = ("seconds", "calls", "tokens", "usd", "events")
"""The dimensions that end an agent's loop. Those that a call can reserve are among them."""

_plan_problems: WeakKeyDictionary[Program, dict[object, tuple[Problem, ...]]] = WeakKeyDictionary()
"""By the effects granted and the dimensions that enclosing budgets bound. Nothing else matters."""


def _tenants(names: Iterable[str] | None) -> frozenset[str] | None:
    return None if names is None else frozenset(strings("Tenants", names))


def _modes(names: Iterable[str] | None) -> frozenset[Mode] | None:
    if names is None:
        return None
    return frozenset(chosen("a mode", name, Mode) for name in strings("Modes", names))


def _effects(names: Iterable[str] | None) -> frozenset[Effect] | None:
    if names is None:
        return None
    return frozenset(chosen("an effect", name, TOOL_EFFECTS) for name in strings("Effects", names))


@frozen(kw_only=True)
class Grant:
    """What a host lets its runtime do, whatever a flow asks for. `None` means any."""

    tenants: frozenset[str] | None = field(default=None, converter=_tenants)
    modes: frozenset[Mode] | None = field(default=None, converter=_modes)
    effects: frozenset[Effect] | None = field(default=None, converter=_effects)


def authority_problems(
    program: Program, *, tenant: str, mode: Mode, grant: Grant, enclosing: Sequence[Budget] = ()
) -> list[Problem]:
    """`enclosing` holds the budgets of the runs and steps that a child flow runs inside."""
    bounded = frozenset(
        name for budget in enclosing for name in _BOUNDS if getattr(budget, name) is not None
    )
    known = _plan_problems.get(program) or _plan_problems.setdefault(program, {})
    if (grant.effects, bounded) not in known:
        manifest = program.plan.manifest
        known[grant.effects, bounded] = (
            *_effect_problems(manifest, grant),
            *_coverage_problems(manifest),
            *_executor_problems(program),
            *_reserve_problems(manifest, bounded),
            *_unbounded_agents(manifest, bounded),
        )
    return [*_grant_problems(grant, tenant, mode), *known[grant.effects, bounded]]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)) or "none"


def _grant_problems(grant: Grant, tenant: str, mode: Mode) -> Iterator[Problem]:
    # The other tenants aren't listed: this message may reach the one that was refused.
    if grant.tenants is not None and tenant not in grant.tenants:
        yield Problem(
            "grant.tenant",
            f"This runtime's grant doesn't cover tenant {tenant!r}. Add it to the grant's tenants.",
        )
    if grant.modes is not None and mode not in grant.modes:
        yield Problem(
            "grant.mode",
            f"This runtime's grant doesn't cover mode {str(mode)!r}. "
            f"Use a mode that it allows ({_listed(grant.modes)}), or widen it.",
        )


def _effect_problems(manifest: Manifest, grant: Grant) -> Iterator[Problem]:
    for code, limit, allowed in (
        ("grant.effect", "this runtime's grant", grant.effects),
        ("policy.effect", "the flow's policy", manifest.policy.effects),
    ):
        if allowed is None or len(allowed) == len(TOOL_EFFECTS):
            continue
        refused: dict[str, tuple[StepSpec, ToolSpec]] = {}
        for step in manifest.tool_users:
            for tool in step.tools:
                if tool.effect not in allowed:
                    refused.setdefault(tool.name, (step, tool))
        for step, tool in refused.values():
            yield Problem(
                code,
                f"Step {step.id!r} has the {tool.effect} tool {tool.name!r}, but the effects that "
                f"{limit} allows are: {_listed(allowed)}. Remove the tool, or allow its effect.",
            )


def _coverage_problems(manifest: Manifest) -> Iterator[Problem]:
    policy, checks = manifest.policy, manifest.checks
    if policy.checked_steps or policy.coverage:
        named = {port.name for check in checks for port in check.takes}
        steps = [step.id for step in manifest.steps]
        if lack := policy.lacks_coverage(steps, named.intersection(steps)):
            yield Problem(
                "policy.coverage", f"{lack}. Declare a check with a parameter of that name."
            )
    if (policy.quorum or 0) > len(checks):
        message = f"The policy's quorum is {policy.quorum}, and the flow has {len(checks)} checks."
        yield Problem("policy.coverage", message)


def _executor_problems(program: Program) -> Iterator[Problem]:
    for step in program.plan.manifest.steps:
        if step.id not in program.steps:
            yield Problem("executor.missing", f"Step {step.id!r} has no function. Give it one.")
        elif step.kind not in _KINDS:
            yield Problem(
                "executor.missing",
                f"Nothing can execute step {step.id!r} of kind {step.kind!r}. "
                f"Use one of: {_listed(_KINDS)}.",
            )


def _unbounded_agents(manifest: Manifest, bounded: frozenset[str]) -> Iterator[Problem]:
    for step in () if bounded else manifest.steps:
        if step.kind is StepKind.AGENT and all(
            getattr(budget, dimension, None) is None
            for budget in (manifest.budget, step.budget)
            for dimension in _BOUNDS
        ):
            yield Problem(
                "agent.unbounded",
                f"Agent step {step.id!r} is a loop with no bound. Give it or its flow a budget of "
                "seconds, calls, tokens, usd or events.",
            )


def _reserve_problems(manifest: Manifest, bounded: frozenset[str]) -> Iterator[Problem]:
    reported: set[tuple[str, str]] = set()
    for step in manifest.tool_users:
        for tool in step.tools:
            if not tool.is_paid or "reserve" in tool.rules:
                continue
            budgets = (manifest.budget, step.budget)
            for dimension, example in (("tokens", "tokens=4000"), ("usd", 'usd="0.05"')):
                limited = dimension in bounded or any(
                    getattr(budget, dimension, None) is not None for budget in budgets
                )
                stated = getattr(tool.reserve or tool.cost, dimension, None) is not None
                if limited and not stated and (tool.name, dimension) not in reported:
                    reported.add((tool.name, dimension))
                    free = 'usd="0"' if dimension == "usd" else "tokens=0"
                    yield Problem(
                        "budget.unreserved",
                        f"Step {step.id!r} runs under a {dimension} budget, but its paid tool "
                        f"{tool.name!r} reserves no {dimension}. State the most that one call can "
                        f"cost, as in reserve=af.Cost({example}), or write {free} if it is free.",
                    )
