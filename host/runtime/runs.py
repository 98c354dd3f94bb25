"""Running, resuming, awaiting and cancelling runs."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio

from affidavit.actors.mail import messages as m
from affidavit.actors.redaction import public_name
from affidavit.actors.resolution import checked_flow, resolve
from affidavit.actors.system import System
from affidavit.contracts.names import CHILD_MARK, ROOT
from affidavit.contracts.record.requests import Cancellation
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Status
from affidavit.flows.flow import Flow
from affidavit.runtime import launcher
from affidavit.runtime.modes import checked_mode
from affidavit.runtime.reader import Reader


class AdmissionQueue:
    """Makes callers wait while `max_runs` others are served, before their inputs are copied.

    The planner enforces `max_runs` itself. This only bounds the memory of those who wait for it.
    """

    def __init__(self, max_runs: int) -> None:
        self._slots = anyio.Semaphore(max_runs, fast_acquire=True)
        self._admitted: Counter[str | None] = Counter()

    @asynccontextmanager
    async def admitted(self, run_id: str | None) -> AsyncIterator[None]:
        """A caller who only joins a run that is admitted already doesn't wait."""
        if run_id is not None and run_id in self._admitted:
            yield
            return
        async with self._slots:
            self._admitted[run_id] += 1
            try:
                yield
            finally:
                self._admitted[run_id] -= 1
                if not self._admitted[run_id]:
                    del self._admitted[run_id]


async def run(
    system: System,
    reader: Reader,
    admission: AdmissionQueue,
    flow: Flow,
    inputs: Mapping[str, Any] | None,
    run_id: str | None,
    given_mode: tuple[str, Mapping[Any, Any] | None, str | None, Iterable[str]],
    *,
    wait: bool,
) -> Run:
    inputs = {} if inputs is None else inputs
    program = await resolve(flow, reader.tenant, inputs, limits=system.settings.limits)
    asked_us = system.settings.now_us()
    options = checked_mode(program, *given_mode)
    if run_id is not None:
        public_name(system.redactor(), "a run id", run_id, forbidden=CHILD_MARK)
    system.check_caller()
    async with admission.admitted(run_id):
        record = await launcher.launch(system, reader, program, inputs, run_id, options, wait=wait)
    if record.flows[ROOT].started_us < asked_us:  # It was in the store already.
        await reader.check_payloads(record)
    return await reader.current_run(record, program)


async def resume(system: System, reader: Reader, run_id: str, flow: Flow, *, wait: bool) -> Run:
    program = await resolve(flow, reader.tenant, None, limits=system.settings.limits)
    record = await launcher.resume(system, reader, program, run_id, wait=wait)
    await reader.check_payloads(record)
    same = record.started.flow.fingerprint == program.plan.fingerprint
    return await reader.current_run(record, program if same else None)


async def resume_all(
    open_runs: Sequence[Run],
    flows: Flow | Iterable[Flow],
    resume: Callable[[str, Flow], Awaitable[Run]],
) -> dict[str, Run | Refusal]:
    """`open_runs` come newest first, and are resumed oldest first."""
    by_name: dict[str, list[Flow]] = {}
    for flow in [flows] if isinstance(flows, Flow) else flows:
        by_name.setdefault(flow.name, []).append(flow)
    outcomes: dict[str, Run | Refusal] = {}

    async def resume_one(run: Run) -> None:
        try:
            versions = by_name[run.flow]
            same = (f for f in versions if f.program().plan.fingerprint == run.fingerprint)
            outcomes[run.id] = await resume(run.id, next(same, versions[0]))
        except Refusal as refusal:
            outcomes[run.id] = refusal

    async with anyio.create_task_group() as tasks:
        for run in reversed(open_runs):
            if run.flow in by_name and (run.status is Status.INTERRUPTED or not run.waiting_on):
                tasks.start_soon(resume_one, run)
    return outcomes


async def wait(system: System, reader: Reader, run_id: str, flow: Flow | None) -> Run:
    record: Record = await system.drive(
        lambda r: m.Wait(tenant=reader.tenant, run_id=reader.checked_id(run_id), reply=r),
    )
    return await reader.current_run(record, checked_flow(flow).program() if flow else None)


async def cancel(system: System, reader: Reader, run_id: str, by: str | None) -> Run:
    who = None if by is None else public_name(system.redactor(), "the name of who cancels", by)
    record: Record = await system.drive(
        lambda r: m.Cancel(
            tenant=reader.tenant,
            run_id=reader.checked_id(run_id),
            reply=r,
            order=Cancellation(who),
        ),
    )
    return await reader.current_run(record)
