"""Replaying stored runs, one or many, and comparing two."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime

from attrs import evolve

from affidavit.contracts.limits import checked_count
from affidavit.contracts.plans.changes import drift_between
from affidavit.contracts.plans.envelope import EXACT
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.verdicts.comparison.diffs import diff_runs
from affidavit.contracts.verdicts.comparison.pair import refs_to_compare
from affidavit.contracts.verdicts.reports import (
    ReplayReport,
    ReplaySummary,
    RunDiff,
    Sample,
    summarise,
)
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.flows.flow import Flow
from affidavit.runtime.interface.base import RuntimeBase
from affidavit.runtime.reader import record_of
from affidavit.runtime.replays import (
    Fresh,
    Progress,
    Replayer,
    recorded_plan,
    recorded_report,
    replay_each,
    selected_runs,
)


class Replaying(RuntimeBase):
    async def replay(
        self, run_id: str, flow: Flow, *, fresh: Fresh = (), tenant: str | None = None
    ) -> ReplayReport:
        """Run a flow's steps and checks against a sealed run's record. It never performs a write.

        `fresh` names the tools to execute, or the effects `"read"` and `"model"`. If the caller is
        cancelled, the sample in progress still ends, and no other starts.
        """
        return await Replayer(self._system, self._reader(tenant), fresh).replay(run_id, flow)

    async def replay_all(
        self,
        flow: Flow | Callable[[str], Awaitable[Flow]],
        *,
        name: str | None = None,
        run_ids: Iterable[str] | None = None,
        status: Status | str | Iterable[Status | str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        fresh: Fresh = (),
        concurrency: int = 8,
        progress: Progress | None = None,
        tenant: str | None = None,
    ) -> ReplaySummary:
        """Replay the sealed live runs of the flow called `name`, which by default is `flow`'s own.

        `flow` may be a function from a run's id to its flow, and then runs of any name are taken.
        With `run_ids`, only those of the selected runs are replayed.
        `progress` gets each report, how many runs are done and how many there are. If the caller
        is cancelled, the replays in progress still end, and no other starts.
        """
        reader = self._reader(tenant)
        replayer = Replayer(self._system, reader, fresh)
        if not callable(flow):
            await replayer.admit(flow)
            name = flow.name if name is None else name
        selected = await selected_runs(reader, name, status, since, until, limit)
        if run_ids is not None:
            wanted = {run_ids} if isinstance(run_ids, str) else set(run_ids)
            selected = [run_id for run_id in selected if run_id in wanted]
        return summarise(await replay_each(replayer, flow, selected, concurrency, progress))

    async def replays(
        self, run_id: str, *, limit: int = 20, tenant: str | None = None
    ) -> list[ReplayReport]:
        """The stored reports of a run's replays, newest first and one for each sample.

        Given the id of a replay, it is that one's report.
        """
        checked_count("limit", limit)
        reader = self._reader(tenant)
        source = record_of(await reader.one(run_id)).record
        if source.started.mode is Mode.REPLAY:
            records, source = (
                [source],
                record_of(await reader.one(source.started.parent or "")).record,
            )
        elif found := (await reader.replay_ids(run_id))[:limit]:
            records = [record_of(stored).record for stored in await reader.still_stored(found)]
        else:
            return []
        plan = await recorded_plan(reader, source)
        envelope = (plan and plan.manifest.envelope) or EXACT
        reports = [await recorded_report(reader, record) for record in records]
        return [
            evolve(
                report, envelope=envelope, samples=(Sample(id=report.id, verdict=report.verdict),)
            )
            for report in reports
            if report and report.id
        ]

    async def recorded_plan(self, run_id: str, *, tenant: str | None = None) -> Plan | None:
        """The plan that a run began with, or `None` once that is erased."""
        reader = self._reader(tenant)
        found = await reader.find(run_id)
        return await recorded_plan(reader, found.record, found.flow)

    async def diff(self, a: str, b: str, *, tenant: str | None = None) -> RunDiff:
        """Where run `b` first parts from run `a`, and what follows from that. It runs no code."""
        reader = self._reader(tenant)
        first, second = [record_of(await reader.one(run_id)).record for run_id in (a, b)]
        plans = [await recorded_plan(reader, record) for record in (first, second)]
        drift = drift_between(plans[0], plans[1]) if plans[0] and plans[1] else ()
        payloads = await reader.checked_payloads(refs_to_compare(first, second))
        return diff_runs(first, second, payloads, drift)
