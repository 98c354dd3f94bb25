"""Recording work that ran elsewhere, and holding it to a flow's checks and guards."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import anyio
from attrs import evolve, frozen

from affidavit.actors.redaction import public_labels, public_name, redaction_warnings
from affidavit.actors.resolution import resolve
from affidavit.actors.system import System
from affidavit.contracts.labels import Labels
from affidavit.contracts.limits import Limits, how_to_raise
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.payloads import Payload
from affidavit.contracts.phrases import counted
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.values.jsontext import digest
from affidavit.contracts.vocabulary import Mode
from affidavit.flows.flow import Flow
from affidavit.importers.fields import located
from affidavit.importers.observations import DEFAULT_STEP, Gaps, Observation, ObservedStep, invalid
from affidavit.importers.records import Recording, Timed, placed_steps
from affidavit.runtime import launcher
from affidavit.runtime.reader import Reader

FLOWLESS = "observed"
"""The flow's name in a run that was observed without one."""
_OWN_EVENTS = 32
"""Room for a run's start and seal, its built-in findings, and a warning for each kind of gap."""


@cache
def _flow_without_rules() -> Flow:
    # The version keeps run ids the same when this file is edited.
    flow = Flow(FLOWLESS, version="1")

    @flow.step(id=DEFAULT_STEP)
    async def elsewhere() -> Any: ...

    return flow


@frozen
class _Prepared:
    run_id: str
    started: e.RunStarted
    payloads: tuple[Payload, ...]
    events: tuple[Timed, ...]


async def record_observations(
    system: System,
    reader: Reader,
    observations: list[Observation],
    flow: Flow | None,
    given_labels: Mapping[str, str] | None,
    run_id: str | None = None,
) -> list[Run]:
    """Prepare them all before any is recorded, so that a refusal leaves nothing behind."""
    if run_id is not None:
        run_id = public_name(system.redactor(), "a run id", run_id, forbidden=CHILD_MARK)
    labels = public_labels(system.redactor(), given_labels)
    program = await resolve(
        _flow_without_rules() if flow is None else flow,
        reader.tenant,
        None,
        limits=system.settings.limits,
    )
    if flow is None:
        program = evolve(program, origin=None)  # Not a file for a later command to load.
    prepared = []
    for observation in observations:
        if not isinstance(observation, Observation):
            kind = type(observation).__name__
            raise invalid(f"A {kind} is not an af.Observation. For a file, use observe_file.")
        with located(observation.place):
            one = _prepare(system, reader.tenant, observation, program, flow is not None)
        prepared.append(_labelled(one, labels) if labels else one)
        await anyio.lowlevel.checkpoint()
    runs = []
    for one in prepared:
        name = run_id or one.run_id
        request = launcher.start_request(
            system, reader.tenant, program, one.started, one.payloads, name, observed=one.events
        )
        runs.append(await reader.current_run(await system.drive(request), program))
    return runs


def _prepare(
    system: System, tenant: str, observation: Observation, program: Program, has_flow: bool
) -> _Prepared:
    settings, gaps = system.settings, Gaps()
    recording = Recording(program, system.redactor(), settings.limits, gaps)
    steps = placed_steps(observation, program, gaps) if has_flow else observation.steps
    _check_size(
        steps, len(observation.gaps) + 2 * len(observation.unread), program.plan, settings.limits
    )
    recording.note_other_spans(observation.other_spans, steps)
    events = recording.events(steps, settings.now_us())
    inputs, types = {}, dict(program.types)
    for name, value in observation.inputs.items():
        public_name(system.redactor(), "an input's name", name, forbidden="/")
        if name in program.steps or any(step.id == name for step in steps):
            raise invalid(f"{name!r} is both an input and a step. Rename one of them.")
        inputs[name] = recording.fitted(value, types.setdefault(name, Any), f"input {name}")
    for port in program.plan.inputs:
        if port.required and port.name not in inputs:
            gaps.add("An input of the flow was not reported", port.name)
    started, admitted = launcher.first_event(
        system, system.redactor(), evolve(program, types=types), inputs, Mode.OBSERVE
    )
    told = [
        public_name(system.redactor(), "a gap", gap)
        for gap in (*observation.unread, *observation.gaps)
    ]
    for gap in (*observation.unread, *gaps.unread):
        recording.add_unread(gap)
    payloads = tuple(recording.payloads.values())
    warnings = (
        *(e.Warned("observe.gap", gap) for gap in (*told, *gaps.unread, *gaps)),
        *dict.fromkeys(redaction_warnings("the observed work", payloads)),
    )
    notes: tuple[e.Event, ...] = (*recording.unread, *warnings)
    # The work is this run's input, so a run id that is reused for other work is refused.
    reported: list[object] = [started.flow.inputs_digest, recording.content, told]
    if has_flow and recording.unread:
        reported.append(len(recording.unread))  # Its rules may have passed where this wasn't said.
    content = digest(reported)
    return _Prepared(
        "obs-" + digest([tenant, program.plan.fingerprint, content])[:24],
        evolve(started, flow=evolve(started.flow, inputs_digest=content)),
        (*admitted, *payloads),
        (*events, *((note, events[-1][1]) for note in notes)),
    )


def _labelled(one: _Prepared, labels: Labels) -> _Prepared:
    """The same work under other labels, such as another customer's, is another run."""
    run_id = "obs-" + digest([one.run_id, dict(labels)])[:24]
    return evolve(one, run_id=run_id, started=evolve(one.started, labels=labels))


def _check_size(steps: Sequence[ObservedStep], gaps: int, plan: Plan, limits: Limits) -> None:
    """Refuse up front what would outgrow `max_run_events`, and so be left half recorded."""
    calls, manifest = sum(len(step.calls) for step in steps), plan.manifest
    findings = len(manifest.checks) + len(manifest.guards) * len(steps)
    gaps += sum(call.arguments is None for step in steps for call in step.calls)
    events = 2 * (len(steps) + calls) + gaps + len(plan.warnings) + findings + _OWN_EVENTS
    if events > limits.max_run_events:
        raise Refusal(
            "observation.limit",
            f"The observation has {counted(calls, 'call')} and needs about {events:,} events, past "
            f"the limit of {limits.max_run_events:,} in a run. {how_to_raise('max_run_events')}",
        )
