"""`af.Runtime`: what a host does with flows and runs."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import anyio

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.offload import are_large, aside
from affidavit.actors.resolution import checked_flow, planned, resolve
from affidavit.contracts.names import CHILD_MARK, ROOT
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.requests import Cancellation
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport, Run, RunEvent, Trace
from affidavit.contracts.summaries.traces import refs_of_trace, trace_of
from affidavit.contracts.vocabulary import Guarantee, Mode, Status
from affidavit.flows.flow import Flow
from affidavit.runtime.followers import follow
from affidavit.runtime.interface.answering import Answering
from affidavit.runtime.interface.archiving import Archiving
from affidavit.runtime.interface.exporting import Exporting
from affidavit.runtime.interface.judging import Judging
from affidavit.runtime.interface.keeping import Keeping
from affidavit.runtime.interface.listing import Listing
from affidavit.runtime.interface.observing import Observing
from affidavit.runtime.interface.provenance import Provenance
from affidavit.runtime.interface.replaying import Replaying
from affidavit.runtime.launcher import Launcher
from affidavit.runtime.modes import strategy_for
from affidavit.storage.failures import OF_THE_DISK


class Runtime(
    Listing, Answering, Judging, Replaying, Provenance, Archiving, Keeping, Observing, Exporting
):
    """From `af.open_runtime`. Every method takes `tenant=`, which overrides the runtime's.

    A run that ends badly is returned, not raised. Cancelling an await here never stops a run:
    `cancel` does, and closing the runtime leaves it `interrupted`. Await it only on the event loop
    that opened it: from any other, or after a fork, it refuses.
    """

    @property
    def damage(self) -> Refusal | None:
        """Why the store can only be read, if opening it showed that it may have lost commits."""
        unfit = self._system.unfit
        return None if unfit is None or unfit.code in OF_THE_DISK else unfit

    async def plan(
        self, flow: Flow, inputs: Mapping[str, Any] | None = None, *, tenant: str | None = None
    ) -> Plan:
        """Take a flow through the gates that a run would pass, and allocate no run."""
        name, grant = self._reader(tenant).tenant, self._system.settings.grant
        return await planned(flow, name, inputs, grant, self._limits)

    async def run(
        self,
        flow: Flow,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        mode: Mode | str = Mode.LIVE,
        simulators: Mapping[Any, Any] | None = None,
        reason: str | None = None,
        drops: Iterable[Guarantee | str] = (),
        tenant: str | None = None,
    ) -> Run:
        """Run a flow until it is sealed or has to wait.

        With the id of a run of the same plan and inputs, this joins, resumes or returns that run.
        A `dry-run` takes results from `simulators`: values or functions, by tool or name. An
        `unsafe` run needs a `reason`, and the guarantees that it `drops`.
        """
        return await self._launch(
            flow, inputs, run_id, (mode, simulators, reason, drops), tenant, wait=True
        )

    async def start(
        self,
        flow: Flow,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        mode: Mode | str = Mode.LIVE,
        simulators: Mapping[Any, Any] | None = None,
        reason: str | None = None,
        drops: Iterable[Guarantee | str] = (),
        tenant: str | None = None,
    ) -> Run:
        """As `run`, but return as soon as the run is on record."""
        return await self._launch(
            flow, inputs, run_id, (mode, simulators, reason, drops), tenant, wait=False
        )

    async def wait(
        self, run_id: str, flow: Flow | None = None, *, tenant: str | None = None
    ) -> Run:
        """The run, once it is no longer running."""
        reader = self._reader(tenant)
        record: Record = await self._system.drive(
            lambda r: m.Wait(tenant=reader.tenant, run_id=reader.checked(run_id), reply=r),
        )
        return await reader.in_hand(record, checked_flow(flow).program() if flow else None)

    async def resume(self, run_id: str, flow: Flow, *, tenant: str | None = None) -> Run:
        """Go on with an open run from its record. A sealed run is returned as it is."""
        return await self._resume(run_id, flow, tenant, wait=True)

    async def start_resume(self, run_id: str, flow: Flow, *, tenant: str | None = None) -> Run:
        """As `resume`, but return as soon as the run is running."""
        return await self._resume(run_id, flow, tenant, wait=False)

    async def resume_all(
        self, flows: Flow | Iterable[Flow], *, wait: bool = True, tenant: str | None = None
    ) -> dict[str, Run | Refusal]:
        """Resume every open run of these flows that isn't only waiting for a person.

        A run that is refused, say for a changed plan, gives its refusal and stops no other.
        """
        by_name: dict[str, list[Flow]] = {}
        for flow in [flows] if isinstance(flows, Flow) else flows:
            by_name.setdefault(flow.name, []).append(flow)
        outcomes: dict[str, Run | Refusal] = {}

        async def resume_one(run: Run) -> None:
            try:
                versions = by_name[run.flow]
                same = (f for f in versions if f.program().plan.fingerprint == run.fingerprint)
                outcomes[run.id] = await self._resume(
                    run.id, next(same, versions[0]), tenant, wait=wait
                )
            except Refusal as refusal:
                outcomes[run.id] = refusal

        open_runs = await self.runs(status=(Status.INTERRUPTED, Status.WAITING), tenant=tenant)
        async with anyio.create_task_group() as tasks:
            for run in reversed(open_runs):
                if run.flow in by_name and (run.status is Status.INTERRUPTED or not run.waiting_on):
                    tasks.start_soon(resume_one, run)
        return outcomes

    async def fork(
        self,
        run_id: str,
        flow: Flow,
        *,
        inputs: Mapping[str, Any] | None = None,
        adopt: Sequence[str] = (),
        repeat: Sequence[str] = (),
        set_aside: Sequence[str] = (),
        tenant: str | None = None,
    ) -> Run:
        """Go on from a changed, diverged or failed run, as a new run that inherits its receipts.

        `adopt`, `repeat` and `set_aside` name recorded writes, by tool or by the start of an id.
        An adopted write answers the one that now differs from it, a repeated one is sent again,
        and one set aside no longer holds back new writes.
        """
        reader = self._reader(tenant, to_write=True)
        choices = {"adopt": adopt, "repeat": repeat, "set_aside": set_aside}
        record = await Launcher(self._system, reader).fork(run_id, flow, inputs or {}, choices)
        return await reader.in_hand(record, flow.program())

    async def cancel(self, run_id: str, *, by: str | None = None, tenant: str | None = None) -> Run:
        """Stop a run, and return its one outcome, which is its own if it had already ended.

        A write in flight gets the runtime's grace to finish. If its outcome is then unknown the
        run is `waiting`, and is sealed once that is resolved.
        """
        reader = self._reader(tenant, to_write=True)
        who = (
            None if by is None else self._system.settings.vault.name("the name of who cancels", by)
        )
        record: Record = await self._system.drive(
            lambda r: m.Cancel(
                tenant=reader.tenant,
                run_id=reader.checked(run_id),
                reply=r,
                order=Cancellation(who),
            ),
        )
        return await reader.in_hand(record)

    async def get(self, run_id: str, flow: Flow | None = None, *, tenant: str | None = None) -> Run:
        """With the flow, typed outputs come back as their classes, and without it as plain data."""
        reader = self._reader(tenant)
        found = await reader.find(run_id)
        if not found.flow:
            await reader.confirm(found.record)
        return await reader.run(found, checked_flow(flow).program() if flow else None)

    async def trace(self, run_id: str, *, tenant: str | None = None) -> Trace:
        """A run with its inputs, steps, calls and answers."""
        reader = self._reader(tenant)
        found = await reader.find(run_id)
        payloads = await reader.payloads(refs_of_trace(found.record, found.flow))
        trace = partial(trace_of, found.record, payloads, flow=found.flow, live=found.live)
        return await aside(are_large(payloads.values()), trace)

    async def follow(
        self, run_id: str, *, after: int = 0, tenant: str | None = None
    ) -> AsyncGenerator[RunEvent, None]:
        """A run's events after number `after`, as they become durable, until it stops running.

        A slow reader holds up nothing, since the events come from the store. A streaming tool's
        output comes as `stream.chunk` events, labelled with call `id`, `attempt` and `position`,
        and `stream.replaced` takes back an attempt's chunks when another follows it.
        """
        async with aclosing(follow(self._reader(tenant), run_id, after)) as events:
            async for event in events:
                yield event

    async def audit(self, anchor: str | None = None, *, tenant: str | None = None) -> AuditReport:
        """Check every chain and payload. `anchor` is the `head` of an earlier report."""
        whole = (
            tenant is None and self._tenant is None and self._system.settings.grant.tenants is None
        )
        name = None if whole else self._reader(tenant).tenant
        return await self._system.ask(
            self._system.inboxes.store, lambda r: sm.Audit(name, anchor, r)
        )

    async def _launch(
        self,
        flow: Flow,
        inputs: Mapping[str, Any] | None,
        run_id: str | None,
        how: tuple[str, Mapping[Any, Any] | None, str | None, Iterable[str]],
        tenant: str | None,
        *,
        wait: bool,
    ) -> Run:
        reader = self._reader(tenant, to_write=True)
        inputs = {} if inputs is None else inputs
        program = await resolve(flow, reader.tenant, inputs, limits=self._limits)
        asked_us = self._system.settings.now_us()
        strategy = strategy_for(program, *how)
        if run_id is not None:
            self._system.settings.vault.name("a run id", run_id, forbidden=CHILD_MARK)
        self._system.check_caller()
        async with self._door.entered(run_id):
            launcher = Launcher(self._system, reader)
            record = await launcher.run(program, inputs, run_id, strategy, wait=wait)
        if record.flows[ROOT].started_us < asked_us:
            await reader.confirm(record)
        return await reader.in_hand(record, program)

    async def _resume(self, run_id: str, flow: Flow, tenant: str | None, *, wait: bool) -> Run:
        reader = self._reader(tenant, to_write=True)
        program = await resolve(flow, reader.tenant, None, limits=self._limits)
        record = await Launcher(self._system, reader).resume(program, run_id, wait=wait)
        await reader.confirm(record)
        same = record.started.flow.fingerprint == program.plan.fingerprint
        return await reader.in_hand(record, program if same else None)
