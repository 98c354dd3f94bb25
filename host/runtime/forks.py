"""Forking a run: sealing it, and starting a new run that inherits its calls."""

from collections.abc import Mapping, Sequence

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.resolution import checked_flow, resolve
from affidavit.actors.system import System
from affidavit.contracts.answers.edits import edited_calls
from affidavit.contracts.matching.forks import fork_id, inheritance
from affidavit.contracts.payloads import Payload, refs_in
from affidavit.contracts.plans.authority import authority_problems
from affidavit.contracts.record import events as e
from affidavit.contracts.record.requests import Cancellation
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.summaries.traces import refs_of_trace
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import Mode
from affidavit.flows.flow import Flow
from affidavit.runtime import launcher, sessions
from affidavit.runtime.reader import Reader, folded
from affidavit.storage.protocols import ERASED


async def fork(
    system: System,
    reader: Reader,
    run_id: str,
    flow: Flow,
    inputs: Mapping[str, object],
    choices: Mapping[str, Sequence[str]],
) -> Run:
    """`inputs` replace those of the run."""
    parent, new_id = await _newest_fork(reader, run_id)
    lost, erased = await reader.lost_and_erased(refs_of_trace(parent))
    if lost or erased:
        raise _unforkable(parent)
    readings = await sessions.recorded_readings(reader, parent)
    if not await sessions.can_read_again(system, parent, readings):
        raise sessions.unforkable(parent)
    recorded = await launcher.recorded_inputs(reader, parent, checked_flow(flow).program())
    values = {**recorded, **inputs}
    program = await resolve(flow, reader.tenant, values, limits=system.settings.limits)
    values, notices = await launcher.read_artifacts(reader, program, values)
    started, payloads = launcher.first_event(
        system, system.redactor(), program, values, Mode.LIVE, parent, inputs
    )
    grant = system.settings.grant
    if problems := authority_problems(program, tenant=reader.tenant, mode=Mode.LIVE, grant=grant):
        raise Refusal.of(problems)
    # Whatever can be refused is refused before the parent is sealed.
    inheritance(parent, new_id, **choices)
    parent = await system.drive(
        m.Cancel(
            tenant=reader.tenant,
            run_id=parent.run_id,
            reply=Reply(),
            order=Cancellation(None, new_id),
        ),
    )
    if not parent.status.sealed:
        raise Refusal("run.busy", f"Run {parent.run_id} has a write still executing. Try again.")
    inherited = inheritance(parent, new_id, **choices)
    payloads += await _inherited_payloads(reader, parent, inherited.events)
    readings = await sessions.recorded_readings(reader, parent)
    reads = dict.fromkeys(e.SessionRead(started.session or "", each.spans) for each in readings)
    started = evolve(
        started,
        seed=parent.started.seed,
        parent=parent.run_id,
        first_run=parent.started.first_run or parent.run_id,
        repeats=inherited.repeats,
        children=inherited.children,
        edited=edited_calls(parent.started, parent.requests),
        ancestors=(*parent.started.ancestors, parent.run_id) if started.session else (),
    )
    request = launcher.start_request(
        system,
        reader.tenant,
        program,
        started,
        payloads,
        new_id,
        preamble=(*notices, *inherited.events, *reads),
    )
    record = await system.drive(evolve(request, paused=bool(reads)))
    if reads:
        # Nothing kept an erasure off these items between the parent's seal and that first commit.
        if not await sessions.can_read_again(system, parent, readings):
            order = Cancellation(None)
            await system.drive(
                m.Cancel(tenant=reader.tenant, run_id=new_id, reply=Reply(), order=order)
            )
            raise sessions.unforkable(parent)
        record = await launcher.resume(system, reader, program, new_id, wait=True)
    return await reader.current_run(record, flow.program())


async def _newest_fork(reader: Reader, run_id: str) -> tuple[Record, str]:
    """The run's newest fork, or else the run itself, and the id for the next fork.

    All forks of one run make a line, and only the newest knows of every write in it.
    """
    stored = await reader.stored_run(run_id)
    latest = folded(stored)
    if latest.record.started.mode is not Mode.LIVE:
        raise Refusal("run.conflict", f"Run {run_id} was not live, so it can't be forked.")
    first = latest.record.started.first_run or latest.record.run_id
    if stored.backed_up:
        raise Refusal(
            "store.restored",
            f"This store is a backup, and run {run_id} may have gone on after it was made, so "
            "a fork could repeat a write. Once you know that it didn't, confirm the restore.",
        )
    number = 1
    while (stored := (await reader.stored_runs([fork_id(first, number)]))[0]).entries:
        other = folded(stored)
        if other.record.started.first_run == first:
            latest = other
        number += 1
    return latest.record, fork_id(first, number)


async def _inherited_payloads(
    reader: Reader, parent: Record, events: Sequence[e.Event]
) -> tuple[Payload, ...]:
    """Copies for the fork to store, since the parent may be erased before it is on record."""
    refs = refs_in(dumps([unstructure(event) for event in events]).decode())
    stored = await reader.payloads(refs)
    if ERASED in stored.values():
        raise _unforkable(parent)
    return tuple(Payload(ref, data) for ref, data in stored.items())


def _unforkable(parent: Record) -> Refusal:
    message = f"Run {parent.run_id} has payloads that are lost or erased, so can't be forked."
    return Refusal("payload.missing", message)
