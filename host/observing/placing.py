"""How reported steps map onto the steps of an observer flow."""

from collections.abc import Sequence

from attrs import evolve

from affidavit.contracts.plans.program import Program
from affidavit.observing.gaps import Gaps
from affidavit.observing.reported import Observation, ObservedStep


def placed_steps(observation: Observation, program: Program, gaps: Gaps) -> Sequence[ObservedStep]:
    """All onto the only step of a one-step flow, and otherwise by id."""
    declared = dict.fromkeys(step.id for step in program.plan.manifest.steps)
    if len(declared) == 1:
        return [_merged(next(iter(declared)), observation.steps, gaps)]
    reported = dict.fromkeys(step.id for step in observation.steps)
    for name in reported:
        if name not in declared:
            gaps.add("The flow has no such step, so no check sees its calls", name)
    for name in declared:
        if name not in reported:
            gaps.add("A step of the flow was not reported", name)
    return observation.steps


def _merged(name: str, steps: Sequence[ObservedStep], gaps: Gaps) -> ObservedStep:
    """It ends as the step of that name did, or else as the last one."""
    closing = next((step for step in steps if step.id == name), steps[-1])
    for step in steps:
        if step is not closing:
            ending = "failed" if step.error is not None else "ran"
            gaps.add(f"Another step {ending}, and only its calls are kept", step.id)
    times = [at for step in steps for at in (step.started_at, step.ended_at) if at]
    return evolve(
        closing,
        id=name,
        calls=[call for step in steps for call in step.calls],
        started_at=min(times) if steps[0].started_at else None,
        ended_at=max(times) if steps[-1].ended_at else None,
    )
