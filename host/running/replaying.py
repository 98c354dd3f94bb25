"""Replaying a stored run: auditing its record, running the flow against it, and the report."""

from attrs import evolve

from affidavit.actors.resolving import Resolvable, checked_flow, resolve
from affidavit.actors.system import System
from affidavit.contracts.judging.reports import Difference, ReplayReport
from affidavit.contracts.payloads import refs_in
from affidavit.contracts.plans.changes import environment_changes, plan_changes
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode_plain
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Mode, Verdict
from affidavit.declaring.flow import Flow
from affidavit.running.base import RuntimeBase
from affidavit.running.launcher import Launcher
from affidavit.running.reader import Reader, record_of


class Replaying(RuntimeBase):
    async def replay(self, run_id: str, flow: Flow, *, tenant: str | None = None) -> ReplayReport:
        """Run a flow's steps and checks against a sealed run's record. No tool is executed."""
        return await Replayer(self._system, self._reader(tenant)).replay(run_id, flow)


class Replayer:
    def __init__(self, system: System, reader: Reader) -> None:
        self._system = system
        self._reader = reader
        self._tenant = reader.tenant
        self._launcher = Launcher(system, reader)

    async def replay(self, run_id: str, flow: Resolvable) -> ReplayReport:
        program = checked_flow(flow).program()
        stored = await self._reader.one(run_id)
        refs = [ref for entry in stored.entries for ref in refs_in(entry.body)]
        try:
            source = record_of(stored).record
            lost, erased = await self._reader.custody(refs)
            flaws = [f"Payload {ref} is missing or corrupt" for ref in lost]
            flaws += [f"Payload {ref} was erased" for ref in erased]
            flaws += _unfit_to_replay(source, self._system.unfit)
        except Refusal as refusal:
            if refusal.code != "record.tampered":
                raise
            flaws = [refusal.message]
        if flaws:
            evidence = tuple(Difference(kind="evidence", message=flaw) for flaw in flaws[:20])
            return ReplayReport(
                id=None,
                run_id=run_id,
                verdict=Verdict.NON_CERTIFIABLE,
                differences=evidence,
                drift=(),
            )
        ref = source.started.flow.plan
        plan = structure(loads((await self._reader.payloads([ref]))[ref]), Plan)
        drift = (*plan_changes(plan, program.plan), *environment_changes(plan, program.plan))
        values = await self._launcher.recorded_inputs(source, program)
        await resolve(flow, self._tenant, values)
        started, kept = self._launcher.started(program, values, Mode.REPLAY, source)
        started = evolve(started, seed=source.started.seed, parent=run_id)
        replay = await self._launcher.start(
            program, started, kept, None, source=source, drift=drift
        )
        return await self._report(replay, run_id)

    async def _report(self, replay: Record, run_id: str) -> ReplayReport:
        sealed = replay.sealed
        if sealed is None or sealed.verdict is None or sealed.report is None:
            raise Refusal("runtime.closed", "The replay was stopped before it had a verdict.")
        report = decode_plain(loads((await self._reader.payloads([sealed.report]))[sealed.report]))
        assert isinstance(report, dict)
        return ReplayReport(
            id=replay.run_id,
            run_id=run_id,
            verdict=sealed.verdict,
            differences=tuple(Difference(**fields) for fields in report["differences"]),
            drift=tuple(report["drift"]),
        )


def _unfit_to_replay(source: Record, store_fault: Refusal | None) -> list[str]:
    flaws = [store_fault.message] if store_fault else []
    if source.started.mode is not Mode.LIVE:
        flaws.append(f"The run's mode was {source.started.mode}, and only a live run is evidence")
    if not source.status.sealed:
        flaws.append("The run is not sealed, so its record is not complete")
    return flaws
