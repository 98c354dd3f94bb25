"""Running, resuming, awaiting and cancelling runs."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from typing import Any

import anyio

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.redaction import public_labels, public_name
from affidavit.actors.resolution import checked_flow, resolve
from affidavit.actors.system import System
from affidavit.contracts.labels import Labels
from affidavit.contracts.names import CHILD_MARK, ROOT
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.requests import Cancellation
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.secrets.editions import LATEST_EDITION
from affidavit.contracts.vocabulary import Status
from affidavit.flows.flow import Flow
from affidavit.flows.tools import one_or_several
from affidavit.runtime import launcher
from affidavit.runtime.modes import ModeOptions, checked_mode
from affidavit.runtime.reader import Reader, folded


async def run(
    system: System,
    reader: Reader,
    flow: Flow,
    inputs: Mapping[str, Any] | None,
    run_id: str | None,
    given_mode: tuple[str, Mapping[Any, Any] | None, str | None, Iterable[str]],
    session: str | None,
    given_labels: Mapping[str, str] | None,
    *,
    wait: bool,
) -> Run:
    inputs = {} if inputs is None else inputs
    program = await resolve(flow, reader.tenant, inputs, limits=system.settings.limits)
    options = checked_mode(program, *given_mode)
    if run_id is not None:
        run_id = public_name(system.redactor(), "a run id", run_id, forbidden=CHILD_MARK)
    if session is not None:
        session = public_name(system.redactor(), "a session", session)
    labels = () if given_labels is None else public_labels(system.redactor(), given_labels)
    system.check_caller()
    admission, claimant = system.admission, (reader.tenant, run_id)
    if run_id is not None and admission.has(claimant):  # To join a run takes no place.
        return await _launch(
            system, reader, program, inputs, run_id, options, session, labels, wait=wait
        )
    if admission.is_full:
        inputs = {name: _copy(value) for name, value in inputs.items()}
        await admission.wait(claimant)
    else:
        admission.take(claimant)
    try:
        return await _launch(
            system,
            reader,
            program,
            inputs,
            run_id,
            options,
            session,
            labels,
            wait=wait,
            keep_place=not wait,
        )
    finally:
        admission.give_back(claimant)


def _copy(value: object) -> object:
    """An input as it is now, since its owner may change it while the run waits for a place."""
    try:
        return deepcopy(value)
    except TypeError:  # An artifact or a read-only view, or what will be refused anyway.
        return value


async def _launch(
    system: System,
    reader: Reader,
    program: Program,
    inputs: Mapping[str, Any],
    run_id: str | None,
    options: ModeOptions,
    session: str | None,
    labels: Labels,
    *,
    wait: bool,
    keep_place: bool = False,
) -> Run:
    asked_us, edition = system.settings.now_us(), LATEST_EDITION
    while True:
        request = await launcher.run_request(
            system,
            reader,
            program,
            inputs,
            run_id,
            options,
            session,
            labels,
            edition,
            wait=wait,
            keep_place=keep_place,
        )
        try:
            record = await system.drive(request)
            break
        except Refusal as refusal:
            # A run of this id may have begun under older redaction rules, which give the same
            # inputs another digest. To look that up first would cost every named run a read.
            is_conflict = refusal.code == "run.conflict"
            found = await reader.still_stored([run_id]) if is_conflict and run_id else []
            if not found or (theirs := folded(found[0]).record.started.redaction) == edition:
                raise
            edition = theirs
    if request.ended:
        system.keep_place(record.key, request.ended)
    if record.flows[ROOT].started_us < asked_us:  # It was in the store already.
        await reader.check_payloads(record)
    return await reader.current_run(
        record, program, request.shown.peek() if request.shown else None
    )


async def resume(system: System, reader: Reader, run_id: str, flow: Flow, *, wait: bool) -> Run:
    program = await resolve(flow, reader.tenant, None, limits=system.settings.limits)
    record = await launcher.resume(system, reader, program, run_id, wait=wait)
    await reader.check_payloads(record)
    same = record.started.flow.fingerprint == program.plan.fingerprint
    return await reader.current_run(record, program if same else None)


def flows_in(given: Flow | Iterable[Flow]) -> list[Flow]:
    """One flow or several, read once."""
    return [checked_flow(flow) for flow in one_or_several(given)]


async def resume_all(
    open_runs: Sequence[Run],
    flows: Iterable[Flow],
    resume: Callable[[str, Flow], Awaitable[Run]],
    now: datetime,
) -> dict[str, Run | Refusal]:
    """`open_runs` come newest first, and are resumed oldest first."""
    by_name: dict[str, list[Flow]] = {}
    for flow in flows:
        by_name.setdefault(flow.name, []).append(flow)
    outcomes: dict[str, Run | Refusal] = {}

    async def resume_one(run: Run) -> None:
        try:
            versions = by_name[run.flow]
            same = (f for f in versions if f.program().plan.fingerprint == run.fingerprint)
            outcomes[run.id] = await resume(run.id, next(same, versions[0]))
        except Refusal as refusal:
            outcomes[run.id] = refusal

    async def resume_in_order(runs: list[Run]) -> None:
        for run in runs:
            await resume_one(run)

    by_session: dict[str | tuple[str], list[Run]] = {}
    for run in reversed(open_runs):
        is_due = not run.waiting_on or (run.due_at is not None and run.due_at <= now)
        if run.flow in by_name and (run.status is Status.INTERRUPTED or is_due):
            by_session.setdefault(run.session or (run.id,), []).append(run)
    async with anyio.create_task_group() as tasks:
        for runs in by_session.values():
            tasks.start_soon(resume_in_order, runs)
    return outcomes


async def wait(system: System, reader: Reader, run_id: str, flow: Flow | None) -> Run:
    key = reader.tenant, reader.checked_id(run_id)
    while True:
        goes_on = system.wake is not None and await system.wake(key)
        record = await system.drive(m.Wait(tenant=reader.tenant, run_id=run_id, reply=Reply()))
        if record.status.sealed or not goes_on:
            break
    return await reader.current_run(record, checked_flow(flow).program() if flow else None)


async def cancel(system: System, reader: Reader, run_id: str, by: str | None) -> Run:
    who = None if by is None else public_name(system.redactor(), "the name of who cancels", by)
    record = await system.drive(
        m.Cancel(
            tenant=reader.tenant,
            run_id=reader.checked_id(run_id),
            reply=Reply(),
            order=Cancellation(who),
        ),
    )
    if record.due_us is not None and system.wake is not None:  # This host may have its undos.
        return await wait(system, reader, run_id, None)
    return await reader.current_run(record)
