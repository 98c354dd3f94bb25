"""Building a run's first event from its inputs, and the requests that start or resume it."""

import secrets
from collections.abc import Collection, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from attrs import evolve

from affidavit.actors.executors.call_site import callers_context
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import offload
from affidavit.actors.redaction import redaction_warnings
from affidavit.actors.system import System
from affidavit.contracts.artifacts.inputs import admit
from affidavit.contracts.artifacts.records import ArtifactRecord, not_live
from affidavit.contracts.labels import Labels
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.secrets.editions import LATEST_EDITION
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import decode, is_large
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.values.placeholders import Withheld
from affidavit.contracts.vocabulary import Guarantee, Mode, Visibility
from affidavit.runtime.lineage import LineageReader
from affidavit.runtime.modes import ModeOptions
from affidavit.runtime.reader import Reader


async def run_request(
    system: System,
    reader: Reader,
    program: Program,
    inputs: Mapping[str, object],
    run_id: str | None,
    options: ModeOptions,
    session: str | None,
    labels: Labels,
    edition: int,
    *,
    wait: bool,
    keep_place: bool,
) -> m.Start:
    """What starts a live, dry or unsafe run. `edition` is that of the redaction rules to use."""
    values, notices = await read_artifacts(reader, program, inputs)
    started, payloads = await offload(
        is_large(values),
        partial(
            first_event, system, system.redactor(), program, values, options.mode, edition=edition
        ),
    )
    if session is not None or labels:
        started = evolve(started, session=session, labels=labels)
    if options.mode is Mode.UNSAFE:
        reason = system.redactor().pack(detail_of(options.reason or ""))
        summary = f"UNSAFE: this run drops {', '.join(options.drops)}. The reason given:"
        notices, payloads = (
            (e.Warned("mode.unsafe", summary, reason.ref), *notices),
            (*payloads, reason),
        )
        budget = None if Guarantee.BUDGETS in options.drops else started.flow.budget
        started = evolve(started, drops=options.drops, flow=evolve(started.flow, budget=budget))
    elif options.mode is Mode.DRY_RUN:
        summary = "This is a dry run: no tool was executed, and every result is simulated."
        notices = (e.Warned("mode.dry-run", summary), *notices)
        started = evolve(started, simulators=options.simulator_digests())
    return start_request(
        system,
        reader.tenant,
        program,
        started,
        payloads,
        run_id,
        wait=wait,
        preamble=notices,
        simulators=options.simulators,
        ended=Reply() if keep_place else None,
        shown=Reply() if wait else None,
    )


def start_request(
    system: System,
    tenant: str,
    program: Program,
    started: e.RunStarted,
    payloads: tuple[Payload, ...],
    run_id: str | None,
    *,
    wait: bool = True,
    preamble: tuple[e.Event, ...] = (),
    source: Record | None = None,
    drift: tuple[str, ...] = (),
    observed: tuple[tuple[e.Event, int], ...] = (),
    simulators: Mapping[str, Any] = MappingProxyType({}),
    sampling: m.Sampling | None = None,
    ended: Reply[Record] | None = None,
    shown: Reply[Mapping[Ref, bytes]] | None = None,
) -> m.Start:
    """What starts a run of any mode. `preamble` is recorded right after `started`."""
    warnings = [e.Warned("plan.warning", text) for text in program.plan.warnings]
    redactions = redaction_warnings("the run's inputs", payloads)
    citations = [e.Cited(given.source) for given in started.flow.inputs if given.source]
    if started.mode is Mode.OBSERVE:
        started = evolve(started, flow=evolve(started.flow, budget=None))
    return m.Start(
        tenant=tenant,
        run_id=run_id or new_run_id(system),
        reply=Reply(),
        program=program,
        context=callers_context(),
        wait=wait,
        started=started,
        payloads=payloads,
        preamble=(*warnings, *redactions, *citations, *preamble),
        fresh_id=run_id is None,
        source=source,
        drift=drift,
        observed=observed,
        simulators=simulators,
        sampling=sampling,
        ended=ended,
        shown=shown,
    )


async def resume(
    system: System,
    reader: Reader,
    program: Program,
    run_id: str,
    *,
    wait: bool,
) -> Record:
    return await system.drive(
        m.Resume(
            tenant=reader.tenant,
            run_id=reader.checked_id(run_id),
            reply=Reply(),
            program=program,
            context=callers_context(),
            wait=wait,
        ),
    )


def first_event(
    system: System,
    redactor: Redactor,
    program: Program,
    inputs: Mapping[str, object],
    mode: Mode,
    earlier: Record | None = None,
    replaced: Collection[str] = (),
    edition: int = LATEST_EDITION,
) -> tuple[e.RunStarted, tuple[Payload, ...]]:
    """Check and redact the inputs, and give `run.started` with the payloads that it names.

    Inputs taken over from an `earlier` run keep their sources and stay as hidden as they were,
    unless they are `replaced`.
    """
    edition = earlier.started.redaction if earlier else edition
    recorded = [given.value for given in earlier.started.flow.inputs] if earlier else ()
    pack = partial(redactor.of_edition(edition).pack_as_recorded, recorded=recorded)
    packed = system.packed_plans.of(program, redactor, edition)
    admission, payloads = admit(program, inputs, pack, system.settings.limits, plan=packed.plan)
    if earlier is not None:
        old = {i.name: i for i in earlier.started.flow.inputs if i.name not in replaced}
        admission = evolve(
            admission, inputs=tuple(_inherited_input(i, old.get(i.name)) for i in admission.inputs)
        )
    origin = packed.origin.ref if packed.origin else None
    seed, backend = secrets.token_hex(16), system.loop.backend
    started = e.RunStarted(
        admission,
        mode,
        seed,
        origin,
        format=e.FORMAT,
        backend=backend,
        redaction=edition,
        session=earlier.started.session if earlier else None,
        # What a replay or a sample spends is no customer's doing.
        labels=earlier.started.labels if earlier and not mode.reruns else (),
    )
    return started, (*payloads, packed.origin) if packed.origin else payloads


def _inherited_input(given: e.Input, old: e.Input | None) -> e.Input:
    if old is None:
        return given
    visibility = Visibility.narrowest(given.visibility, old.visibility)
    return evolve(given, source=old.source, visibility=visibility)


def new_run_id(system: System) -> str:
    """It starts with the time, since the database finds ids that grow together far faster."""
    return f"{system.settings.now_us() // 1000:011x}{secrets.token_hex(8)}"


async def read_artifacts(
    reader: Reader, program: Program, inputs: Mapping[str, object]
) -> tuple[dict[str, object], tuple[e.Event, ...]]:
    """Inputs with each artifact read from the store, and a warning for any that is stale."""
    values, lineages = dict(inputs), LineageReader(reader)
    notices: list[e.Event] = []
    for name, given in inputs.items():
        if not isinstance(given, ArtifactRecord):
            continue
        artifact = values[name] = await lineages.artifact(given.id, program.types[name])
        if isinstance(artifact.payload, Withheld):
            why = artifact.payload.reason
            raise Refusal("artifact.withheld", f"Artifact {given.id} is withheld ({why}).")
        notices += not_live(given.id, lineages.mode_of(given.id))
        if newer := (await lineages.revisions([given.id])).get(given.id):
            summary = f"Input {name!r} is stale: {given.id} was revised by {newer[-1]}."
            notices.append(e.Warned("input.stale", summary))
    return values, tuple(notices)


async def recorded_inputs(reader: Reader, record: Record, program: Program) -> dict[str, object]:
    """A run's inputs, less those that `program` no longer takes."""
    taken = {port.name for port in program.plan.inputs}
    refs = {i.name: i.value for i in record.started.flow.inputs if i.name in taken}
    payloads = await reader.payloads(refs.values())
    return {name: decode(loads(payloads[r]), program.types[name]) for name, r in refs.items()}
