"""Turning what a flow has declared into its plan and program."""

import os
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import MappingProxyType

from attrs import evolve, frozen

from affidavit.contracts.budgets import Budget, Retry
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans import admission
from affidavit.contracts.plans.manifest import (
    CheckSpec,
    GuardSpec,
    Manifest,
    Port,
    Remote,
    StepSpec,
)
from affidavit.contracts.plans.plan import Environment, Plan, plan_fingerprint
from affidavit.contracts.plans.program import Function, GrantedTool, Program, Role
from affidavit.contracts.plans.wiring import Wiring, wire
from affidavit.contracts.refusals import Problem
from affidavit.contracts.values import jsontext
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.typecheck import unstorable
from affidavit.contracts.vocabulary import Effect, StepKind, Visibility
from affidavit.flows.functions import Declared
from affidavit.flows.undos import undo_problems


@frozen(kw_only=True)
class Step:
    id: str
    declared: Declared
    kind: StepKind
    needs: tuple[str, ...]
    tools: tuple[GrantedTool, ...]
    budget: Budget | None
    retry: Retry | None
    timeout_seconds: float | None
    role: str | None
    visibility: Visibility
    remote: Remote | None


@frozen(kw_only=True)
class Resolution:
    manifest: Manifest
    wiring: Wiring
    problems: tuple[Problem, ...]
    """Those that don't depend on the tenant or the inputs."""
    program: Program | None
    """`None` if the flow's structure is at fault."""


@frozen
class _Signature:
    """A function as the manifest describes it. Many steps may share one."""

    function: Function
    takes: tuple[Port, ...]
    returns: str
    faults: tuple[str, ...]


def resolve(
    header: Manifest,
    steps: Sequence[Step],
    checks: Sequence[tuple[CheckSpec, Declared, tuple[GrantedTool, ...]]],
    guards: Sequence[tuple[GuardSpec, Declared]],
    origin: str | None,
    folder: Path,
) -> Resolution:
    read_step = cache(lambda declared: _read(declared, calls_allowed=False))
    step_signatures = [read_step(step.declared) for step in steps]
    check_signatures = [_read(declared, calls_allowed=True) for _, declared, _ in checks]
    manifest = evolve(
        header,
        steps=tuple(map(_step_spec, steps, step_signatures)),
        checks=tuple(
            evolve(spec, takes=signature.takes)
            for (spec, *_), signature in zip(checks, check_signatures, strict=True)
        ),
        guards=tuple(spec for spec, _ in guards),
    )
    step_functions = [signature.function for signature in step_signatures]
    check_functions = [signature.function for signature in check_signatures]
    wiring = wire(manifest, step_functions, check_functions)
    ids, check_names = [step.id for step in steps], [spec.name for spec, *_ in checks]
    structural = (
        *_faults("Step", ids, step_signatures),
        *_faults("Check", check_names, check_signatures),
        *(
            Problem(
                "flow.invalid", f"Check {spec.name!r} takes af.Context, which needs tools=[...]."
            )
            for spec, function in zip(manifest.checks, check_functions, strict=True)
            if not spec.tools and any(p.role is Role.CONTEXT for p in function.parameters)
        ),
        *wiring.problems,
    )
    environment = _environment(manifest)
    problems = (
        *structural,
        *_unstorable_results(steps),
        *(problem for step in steps for problem in undo_problems(step.id, step.tools)),
        *admission.state_problems(manifest),
        *admission.environment_problems(manifest, environment),
    )
    if structural:
        return Resolution(manifest=manifest, wiring=wiring, problems=problems, program=None)
    plan = _plan(manifest, wiring, environment)
    program = Program(
        plan=plan,
        stored_plan=Payload.of(jsontext.dumps(unstructure(plan))),
        steps=MappingProxyType(dict(zip(ids, step_functions, strict=True))),
        tools=MappingProxyType(
            {step.id: _by_name(step.tools) for step in steps}
            | {spec.as_step.id: _by_name(tools) for spec, _, tools in checks if tools}
        ),
        checks=MappingProxyType(dict(zip(check_names, check_functions, strict=True))),
        guards=MappingProxyType({spec.name: declared.function() for spec, declared in guards}),
        types=wiring.types,
        dataset_paths=MappingProxyType(
            {
                dataset.id: str((folder / os.path.expanduser(dataset.location)).absolute())
                for dataset in manifest.datasets
                if not admission.is_remote(dataset)
            }
        ),
        origin=origin,
    )
    return Resolution(manifest=manifest, wiring=wiring, problems=problems, program=program)


def _read(declared: Declared, *, calls_allowed: bool) -> _Signature:
    function = declared.function()
    faults = [
        f"gets its values by name, so {name!r} can't be positional-only. Remove the '/'."
        for name in declared.positional_only()
    ]
    takes = []
    for parameter in function.parameters:
        match parameter.role:
            case Role.VALUE:
                text = describe(parameter.annotation)
                takes.append(Port(parameter.name, text, parameter.required))
            case Role.CALLS if calls_allowed:
                takes.append(Port(parameter.name, "af.Calls"))
            case Role.CALLS:
                faults.append(f"takes {parameter.name!r} as af.Calls, which only a check can do.")
    return _Signature(function, tuple(takes), describe(function.returns), tuple(faults))


def _faults(what: str, names: Sequence[str], signatures: Sequence[_Signature]) -> list[Problem]:
    return [
        Problem("flow.invalid", f"{what} {name!r} {fault}")
        for name, signature in zip(names, signatures, strict=True)
        for fault in signature.faults
    ]


def _unstorable_results(steps: Sequence[Step]) -> Iterator[Problem]:
    """Found out after the write was sent, this would leave its outcome unknown."""
    listed = (granted for step in steps for granted in step.tools)
    for tool in dict.fromkeys(each.tool for own in listed for each in (own, own.tool.undo) if each):
        returns = tool.function.returns
        if tool.spec.effect is Effect.WRITE and (cls := unstorable(returns)):
            yield Problem(
                "tool.invalid",
                f"Write {tool.spec.name!r} returns {describe(returns)}, and a {cls} can't be "
                "stored, so there could be no receipt for it. Return plain data, a dataclass, an "
                "attrs class or a pydantic model that holds only what can be stored.",
            )


def _step_spec(step: Step, signature: _Signature) -> StepSpec:
    return StepSpec(
        id=step.id,
        kind=step.kind,
        takes=signature.takes,
        returns=signature.returns,
        needs=step.needs,
        tools=tuple([granted.tool.spec for granted in step.tools if granted.tool.in_plan]),
        budget=step.budget,
        retry=step.retry,
        timeout_seconds=step.timeout_seconds,
        role=step.role,
        visibility=step.visibility,
        remote=step.remote,
        source=step.declared.source,
    )


def _by_name(tools: Sequence[GrantedTool]) -> Mapping[str, GrantedTool]:
    return MappingProxyType({granted.tool.spec.name: granted for granted in tools})


def _plan(manifest: Manifest, wiring: Wiring, environment: Environment) -> Plan:
    return Plan(
        fingerprint=plan_fingerprint(manifest),
        manifest=manifest,
        inputs=tuple(wanted.port for wanted in wiring.inputs.values()),
        order=wiring.order,
        environment=environment,
        warnings=tuple(admission.plan_warnings(manifest)),
    )


def _environment(manifest: Manifest) -> Environment:
    names = sorted({"affidavit", *admission.required_packages(manifest)})
    packages = {name: version for name in names if (version := _installed(name)) is not None}
    python = platform.python_version().removesuffix("+")
    system = f"{sys.platform}-{platform.machine()}"
    return Environment(
        fingerprint=jsontext.digest([python, sys.implementation.name, system, packages]),
        python=python,
        implementation=sys.implementation.name,
        platform=system,
        packages=tuple(packages.items()),
    )


@cache
def _installed(name: str) -> str | None:
    """Remembered, since a process goes on running the version that it has imported."""
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
