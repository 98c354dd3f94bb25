"""Resuming a host's runs by itself once they are answered, from whichever process."""

from collections.abc import Iterable

import anyio

from affidavit.actors.instruments import log
from affidavit.actors.resolution import checked_flow, resolve
from affidavit.actors.system import System
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.flows.flow import Flow
from affidavit.runtime import launcher
from affidavit.runtime.reader import Reader
from affidavit.runtime.runtime import Runtime
from affidavit.storage.protocols import Answered, Queries


class AutoResumer:
    def __init__(
        self, system: System, runtime: Runtime, tenant: str | None, flows: Iterable[Flow]
    ) -> None:
        self._system = system
        self._runtime = runtime
        self._tenant = tenant
        self._flows = {checked_flow(flow).program().plan.fingerprint: flow for flow in flows}
        self._notices: dict[Answered, None] = {Answered(None, None): None}
        self._more = anyio.Event()
        system.on_answer = self._on_answer

    def _on_answer(self, notice: Answered) -> None:
        self._notices[notice] = None
        self._more.set()

    async def serve(self) -> None:
        while self._system.unwritable is None:
            notices, self._notices, self._more = self._notices, {}, anyio.Event()
            for notice in notices:
                try:
                    for run in await self._answered(notice):
                        await self._resume(run)
                except Refusal as refusal:
                    log.warning("Could not look for answered runs: %s", refusal)
            await self._more.wait()

    async def _answered(self, notice: Answered) -> list[Run]:
        """The run that a notice names, or if it names none, every waiting run that can go on."""
        if notice.tenant is not None and notice.run_id is not None:
            mine = self._serves(notice.tenant)
            return [await self._runtime.get(notice.run_id, tenant=notice.tenant)] if mine else []
        own = None if self._tenant is None else (self._tenant,)
        tenants: tuple[str, ...] = own or await self._system.query(Queries.tenants)
        runs = []
        for tenant in filter(self._serves, tenants):
            waiting = await self._runtime.runs(status=Status.WAITING, tenant=tenant)
            runs += [run for run in reversed(waiting) if not run.waiting_on]
        return runs

    def _serves(self, tenant: str) -> bool:
        granted = self._system.settings.grant.tenants
        return self._tenant in (None, tenant) and (granted is None or tenant in granted)

    async def _resume(self, run: Run) -> None:
        if run.status not in (Status.WAITING, Status.INTERRUPTED) or run.mode is Mode.DRY_RUN:
            return
        namesakes = (known for known in self._flows.values() if known.name == run.flow)
        if (flow := self._flows.get(run.fingerprint) or next(namesakes, None)) is None:
            return
        reader = Reader(self._system, run.tenant)
        try:
            program = await resolve(flow, run.tenant, None, limits=self._system.settings.limits)
            await launcher.resume(self._system, reader, program, run.id, wait=False, unasked=True)
        except Refusal as refusal:
            log.warning("Run %s is answered, but was not resumed: %s", run.id, refusal)
