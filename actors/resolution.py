"""Validating a flow and its inputs before it runs, as a run or a child, to get its `Program`."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeVar

import anyio

from affidavit.actors.offload import offload
from affidavit.contracts.artifacts.records import ArtifactRecord
from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.authority import Grant, authority_problems
from affidavit.contracts.plans.manifest import Dataset
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.plans.program import Program
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.values.codec import is_large
from affidavit.contracts.vocabulary import Mode

F = TypeVar("F")


class Resolvable(Protocol):
    """`af.Flow`, as the actors know it."""

    @property
    def name(self) -> str: ...
    @property
    def step_count(self) -> int: ...
    @property
    def datasets(self) -> Sequence[Dataset]: ...
    def program(self) -> Program: ...
    def problems(
        self, tenant: str, inputs: Mapping[str, object] | None, *, untyped: Collection[str] = ()
    ) -> list[Problem]: ...
    def dataset_problems(self) -> list[Problem]: ...


def checked_flow(flow: F) -> F:
    if not hasattr(flow, "dataset_problems"):
        raise Refusal(
            "flow.invalid", f"{flow!r:.80} is not an af.Flow. Load a file with af.load_flow."
        )
    return flow


async def resolve(
    flow: Resolvable,
    tenant: str,
    inputs: Mapping[str, object] | None,
    overlooked: Collection[str] = (),
    *,
    limits: Limits,
) -> Program:
    """Refuses with every problem at once. With `inputs=None`, inputs aren't looked at."""
    limits.check_plan(checked_flow(flow).name, flow.step_count)
    if inputs is not None and not isinstance(inputs, Mapping):
        kind = type(inputs).__name__
        raise Refusal("input.invalid", f"Inputs are a dict from name to value, not a {kind}.")
    # An artifact's payload is held to its type once that has been read.
    cited = {name for name, given in (inputs or {}).items() if isinstance(given, ArtifactRecord)}
    problems = await offload(
        is_large(inputs), partial(flow.problems, tenant, inputs, untyped=cited)
    )
    if flow.datasets:
        problems = [*problems, *await anyio.to_thread.run_sync(flow.dataset_problems)]
    if problems := [problem for problem in problems if problem.code not in overlooked]:
        raise Refusal.of(problems)
    return flow.program()


async def planned(
    flow: Resolvable,
    tenant: str,
    inputs: Mapping[str, object] | None,
    grant: Grant,
    limits: Limits,
) -> Plan:
    """The resolution and authority gates, with no run."""
    program = await resolve(flow, tenant, inputs, limits=limits)
    if problems := authority_problems(program, tenant=tenant, mode=Mode.PLAN, grant=grant):
        raise Refusal.of(problems)
    return program.plan
