"""`af.Runtime`: what a host does with flows and runs.

Each method settles whose runs are meant, and hands the work to a module beside this one.
"""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import copy
from datetime import datetime
from functools import partial
from typing import Any, Self

import anyio
from attrs import evolve

from affidavit.actors.redaction import public_name
from affidavit.actors.resolution import planned
from affidavit.actors.system import System
from affidavit.buckets import Location
from affidavit.contracts.artifacts.records import (
    Artifact,
    ArtifactRecord,
    Evidence,
    Lineage,
    artifacts_of,
)
from affidavit.contracts.budgets import Budget
from affidavit.contracts.experiments.report import ExperimentEntry, ExperimentReport
from affidavit.contracts.limits import checked_count, moment
from affidavit.contracts.names import as_printed
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.quotas.declaration import Quota, QuotaReport
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport, Judgment, Request, Run, RunEvent, Trace
from affidavit.contracts.summaries.listings import Activity, Names
from affidavit.contracts.summaries.spending import Spending
from affidavit.contracts.summaries.turns import RequestContext, Turns
from affidavit.contracts.verdicts.reports import ReplayReport, ReplaySummary, RunDiff
from affidavit.contracts.vocabulary import Guarantee, Mode, Status
from affidavit.defaults import SQL_ROWS, SQL_SECONDS
from affidavit.flows.flow import Flow
from affidavit.importers.files import read_observations
from affidavit.importers.observations import Observation
from affidavit.packets.container import FilePath
from affidavit.packets.results import ExportReport
from affidavit.packets.signatures import Key
from affidavit.runtime import (
    answers,
    archives,
    exports,
    followers,
    forks,
    judgments,
    maintenance,
    quotas,
    reminders,
    replays,
    runs,
    sessions,
    signals,
    spending,
    turns,
    upgrades,
)
from affidavit.runtime.experiments import definitions, listing, runner, walk
from affidavit.runtime.lineage import LineageReader
from affidavit.runtime.observations import record_observations
from affidavit.runtime.reader import Reader, Statuses, selection
from affidavit.runtime.replays import Fresh, Progress
from affidavit.runtime.requests import Kinds, open_requests, request_count, request_selection
from affidavit.storage.failures import UNDAMAGED_CODES
from affidavit.storage.maintenance import ArchiveReport, BackupReport, ErasureReport, QueryResult


class Runtime:
    """From `af.open_runtime`. Every method takes `tenant=`, which overrides the runtime's.

    A run that ends badly is returned, not raised. Cancelling an await here never stops a run:
    `cancel` does, and closing the runtime leaves it `interrupted`. Await it only on the event loop
    that opened it: from any other, or after a fork, it refuses.
    """

    def __init__(self, system: System, tenant: str | None) -> None:
        self._system = system
        self._tenant = tenant

    @property
    def damage(self) -> Refusal | None:
        """Why the store can only be read, if opening it showed that it may have lost commits."""
        unwritable = self._system.unwritable
        return None if unwritable is None or unwritable.code in UNDAMAGED_CODES else unwritable

    def for_tenant(self, tenant: str) -> Self:
        """This runtime, with `tenant` for its own. It is open for as long as this one is."""
        other = copy(self)
        other._tenant = self._reader(tenant).tenant
        return other

    # Running flows

    async def plan(
        self, flow: Flow, inputs: Mapping[str, Any] | None = None, *, tenant: str | None = None
    ) -> Plan:
        """Take a flow through the gates that a run would pass, and allocate no run."""
        name, grant = self._reader(tenant).tenant, self._system.settings.grant
        return await planned(flow, name, inputs, grant, self._system.settings.limits)

    async def run(
        self,
        flow: Flow,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        mode: Mode | str = Mode.LIVE,
        simulators: Mapping[Any, Any] | None = None,
        reason: str | None = None,
        drops: Iterable[Guarantee | str] = (),
        tenant: str | None = None,
    ) -> Run:
        """Run a flow until it is sealed or has to wait.

        With the id of a run of the same plan and inputs, this joins, resumes or returns that run.
        A `dry-run` takes results from `simulators`: values or functions, by tool or name. An
        `unsafe` run needs a `reason`, and the guarantees that it `drops`. The runs of one `session`
        share `ctx.session`, and execute one at a time. `labels` are names to find, total and limit
        runs by, and are never redacted or erased.
        """
        reader, options = self._reader(tenant, to_write=True), (mode, simulators, reason, drops)
        return await runs.run(
            self._system, reader, flow, inputs, run_id, options, session, labels, wait=True
        )

    async def start(
        self,
        flow: Flow,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        mode: Mode | str = Mode.LIVE,
        simulators: Mapping[Any, Any] | None = None,
        reason: str | None = None,
        drops: Iterable[Guarantee | str] = (),
        tenant: str | None = None,
    ) -> Run:
        """As `run`, but return as soon as the run is on record."""
        reader, options = self._reader(tenant, to_write=True), (mode, simulators, reason, drops)
        return await runs.run(
            self._system, reader, flow, inputs, run_id, options, session, labels, wait=False
        )

    async def wait(
        self, run_id: str, flow: Flow | None = None, *, tenant: str | None = None
    ) -> Run:
        """The run, once it is no longer running. With `flows`, one that is due goes on first."""
        return await runs.wait(self._system, self._reader(tenant), run_id, flow)

    async def resume(self, run_id: str, flow: Flow, *, tenant: str | None = None) -> Run:
        """Go on with an open run from its record. A sealed run is returned as it is."""
        reader = self._reader(tenant, to_write=True)
        return await runs.resume(self._system, reader, run_id, flow, wait=True)

    async def start_resume(self, run_id: str, flow: Flow, *, tenant: str | None = None) -> Run:
        """As `resume`, but return as soon as the run is running."""
        reader = self._reader(tenant, to_write=True)
        return await runs.resume(self._system, reader, run_id, flow, wait=False)

    async def resume_all(
        self, flows: Flow | Iterable[Flow], *, wait: bool = True, tenant: str | None = None
    ) -> dict[str, Run | Refusal]:
        """Resume every open run of these flows that is interrupted, or is waiting and due.

        A run that is refused, say for a changed plan, gives its refusal and stops no other.
        """
        flows = runs.flows_in(flows)
        names = tuple(flow.name for flow in flows)
        await reminders.remind_all(self._system, self._reader(tenant).tenant, names)
        open_runs = await self.runs(status=(Status.INTERRUPTED, Status.WAITING), tenant=tenant)
        resume = partial(self.resume if wait else self.start_resume, tenant=tenant)
        return await runs.resume_all(
            open_runs, flows, resume, moment(self._system.settings.now_us())
        )

    async def upgrade(
        self,
        flow: Flow,
        *,
        by: str,
        run_ids: Iterable[str] | None = None,
        check: bool = False,
        tenant: str | None = None,
    ) -> dict[str, Refusal | None]:
        """Move the flow's open runs to this code. Each id maps to `None`, or to a refusal.

        Only reads are sent. With `check`, nothing is recorded. A run is moved whole or not at all,
        so after a cancellation or a crash, call it again.
        """
        reader = self._reader(tenant, to_write=not check)
        return await upgrades.upgrade(self._system, reader, flow, by, run_ids, check=check)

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
        return await forks.fork(self._system, reader, run_id, flow, inputs or {}, choices)

    async def cancel(self, run_id: str, *, by: str | None = None, tenant: str | None = None) -> Run:
        """Stop a run, and return its one outcome, which is its own if it had already ended.

        A write in flight gets the runtime's grace to finish. If its outcome is then unknown the
        run is `waiting`, and is sealed once that is resolved. One with writes to undo is likewise
        `waiting` until it is resumed, unless it is running here or this host has its flow.
        """
        return await runs.cancel(self._system, self._reader(tenant, to_write=True), run_id, by)

    # Reading runs

    async def get(self, run_id: str, flow: Flow | None = None, *, tenant: str | None = None) -> Run:
        """With the flow, typed outputs come back as their classes, and without it as plain data."""
        return await self._reader(tenant).run(run_id, flow)

    async def trace(self, run_id: str, *, tenant: str | None = None) -> Trace:
        """A run with its inputs, steps, calls and answers."""
        return await self._reader(tenant).trace(run_id)

    async def follow(
        self, run_id: str, *, after: int = 0, tenant: str | None = None
    ) -> AsyncGenerator[RunEvent, None]:
        """A run's events after number `after`, as they become durable, until it stops running.

        A slow reader holds up nothing, since the events come from the store. A streaming tool's
        output comes as `stream.chunk` events, labelled with call `id`, `attempt` and `position`,
        and `stream.replaced` takes back an attempt's chunks when another follows it.
        """
        reader = self._reader(tenant)
        async with aclosing(followers.follow(self._system, reader, run_id, after)) as events:
            async for event in events:
                yield event

    async def runs(
        self,
        *,
        status: Statuses = None,
        flow: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        mode: Mode | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        due: bool = False,
        limit: int | None = None,
        before: str | None = None,
        tenant: str | None = None,
    ) -> list[Run]:
        """Newest first. `before` is the last id of the previous page. Replays need their mode.

        `since` and `until` bound when a run started, and `until` itself is left out. A run must
        have all of `labels`. With `due`, it must be parked and able to go on now.
        """
        if limit is not None:
            checked_count("limit", limit, least=0)
        reader = self._reader(tenant)
        wanted = selection(status, flow, mode, since, until, session, labels)
        if due:
            wanted = evolve(wanted, due_by_us=self._system.settings.now_us())
        run_ids = await reader.ids(wanted, before=before and reader.checked_id(before), limit=limit)
        return await reader.runs(run_ids)

    async def session_items(
        self, session: str, type: Any = None, *, last: int | None = None, tenant: str | None = None
    ) -> list[Any]:
        """What `ctx.session.items` would give now, with an `af.Withheld` for each hidden item."""
        return await sessions.items(self._system, self._reader(tenant), session, type, last)

    async def session_turns(
        self, session: str, *, limit: int = 20, before: str | None = None, tenant: str | None = None
    ) -> Turns:
        """A session's latest appends, each with its run, and its runs that have appended nothing.

        What was replaced or erased is included. `before` is the `older` of the previous page.
        """
        return await turns.session_turns(self._system, self._reader(tenant), session, limit, before)

    async def request_contexts(
        self, requests: Iterable[Request], *, last: int = 6, tenant: str | None = None
    ) -> list[RequestContext]:
        """For each, its session's `last` items then, and its run's latest model call and inputs."""
        return await turns.request_contexts(self._system, self._reader(tenant), requests, last)

    async def requests(
        self,
        *,
        kind: Kinds = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        offset: int = 0,
        tenant: str | None = None,
    ) -> list[Request]:
        """The open requests of all runs, oldest first. `kind` is one kind or several."""
        reader, wanted = (
            self._reader(tenant),
            request_selection(self._system, kind, session, labels),
        )
        return await open_requests(self._system, reader, wanted, limit, offset)

    async def request_count(
        self,
        *,
        kind: Kinds = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        tenant: str | None = None,
    ) -> int:
        """How many requests are open. It reads no run, and so verifies nothing."""
        wanted = request_selection(self._system, kind, session, labels)
        return await request_count(self._system, self._reader(tenant).tenant, wanted)

    async def activity(
        self,
        *,
        status: Statuses = None,
        flow: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        mode: Mode | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        tenant: str | None = None,
    ) -> Activity:
        """How many of the runs that `runs` lists started in each period, and what they have spent.

        It verifies nothing: `get` and `audit` do that.
        """
        wanted = selection(status, flow, mode, since, until, session, labels)
        return await self._reader(tenant).activity(wanted)

    async def spending(
        self,
        *,
        by: str = "flow",
        since: datetime | None = None,
        until: datetime | None = None,
        flow: str | None = None,
        labels: Mapping[str, str] | None = None,
        mode: Mode | str | None = None,
        within: tuple[str, str | None] | None = None,
        limit: int | None = None,
        offset: int = 0,
        tenant: str | None = None,
    ) -> Spending:
        """What calls cost, by `flow`, `tool`, `model`, `run` or `label:KEY`, open runs included.

        Each try counts at the time that it was sent, and `until` itself is left out. Dry and
        observed runs need their `mode`. `within` keeps the calls of one group, such as
        `("tool", "search")`. `limit` and `offset` cut the groups, and not the total. It verifies
        nothing: `get` and `audit` do that.
        """
        wanted = selection(None, flow, mode, since, until, labels=labels)
        own = self._reader(tenant).tenant
        return await spending.spending(self._system, own, by, wanted, within, limit, offset)

    async def names(self, *, tenant: str | None = None) -> Names:
        """The flows and label keys that the tenant's runs have."""
        return await self._reader(tenant).names()

    async def find(self, text: str, *, tenant: str | None = None) -> str:
        """The id that `text` stands for: itself, the only one that it begins, or `last`."""
        return await self._reader(tenant).full_id(text)

    async def artifact(
        self, artifact_id: str, type: Any = None, *, tenant: str | None = None
    ) -> Artifact:
        """With its payload, checked against its hash: plain data, or rebuilt as `type`."""
        return await LineageReader(self._reader(tenant)).artifact(artifact_id, type)

    async def artifacts(self, run_id: str, *, tenant: str | None = None) -> list[ArtifactRecord]:
        """The records of a run's inputs, outputs and other artifacts, in the order of its trace."""
        return artifacts_of((await self._reader(tenant).find(run_id)).record)

    async def read_artifacts(self, run_id: str, *, tenant: str | None = None) -> list[Artifact]:
        """As `artifacts`, each with its payload as plain data."""
        reader = self._reader(tenant)
        return await LineageReader(reader).artifacts((await reader.find(run_id)).record)

    async def evidence(self, run_id: str, *, tenant: str | None = None) -> list[Evidence]:
        reader = self._reader(tenant)
        return await LineageReader(reader).evidence((await reader.find(run_id)).record, None)

    async def why(self, artifact_id: str, *, tenant: str | None = None) -> Lineage:
        """Why an artifact exists, who produced it, from what, and what consumed it."""
        return await LineageReader(self._reader(tenant)).why(artifact_id)

    # Answering a run's requests. Each answer is durable when it returns, and binds to one request.
    # `request` may be left out only while the run has had no other. A paused run goes on when it
    # is resumed; a running one takes the answer at once.

    async def approve(
        self,
        run_id: str,
        *,
        by: str,
        request: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Let one call be sent, once, with exactly the arguments shown, or a finding pass.

        `arguments` changes some of them first. If a validator or a guard then objects, nothing is
        sent and the run asks again. For a `repeat`, the call is the second of two identical writes.
        """
        return await answers.approve(self._respondent(run_id, request, by, tenant), arguments)

    async def deny(
        self,
        run_id: str,
        *,
        by: str,
        request: str | None = None,
        reason: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Refuse a call or a question, which raises `af.Denied` in the step, or a higher budget.

        A denied `repeat` raises nothing: the second write gets the first one's result.
        """
        return await answers.deny(self._respondent(run_id, request, by, tenant), reason)

    async def answer(
        self,
        run_id: str,
        value: Any,
        *,
        by: str,
        request: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Answer a `ctx.ask`. One that doesn't fit its choices or type leaves it open."""
        return await answers.answer(self._respondent(run_id, request, by, tenant), value)

    async def signal(
        self,
        run_id: str,
        name: str,
        value: Any = None,
        *,
        idempotency_key: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Give the run a value for `ctx.receive(name)`. It is durable on return, and may be early.

        A key that the run has had before adds nothing. If this is cancelled, it may have been sent.
        """
        reader = self._reader(tenant, to_write=True)
        return await signals.send(self._system, reader, run_id, name, value, idempotency_key)

    async def signal_session(
        self,
        session: str,
        name: str,
        value: Any = None,
        *,
        idempotency_key: str | None = None,
        tenant: str | None = None,
    ) -> None:
        """As `signal`, for whichever run of the session first receives it. There may be none yet.

        A key that the session has had before adds nothing.
        """
        reader = self._reader(tenant, to_write=True)
        await sessions.signal(self._system, reader, session, name, value, idempotency_key)

    async def resolve(
        self,
        run_id: str,
        *,
        happened: bool,
        result: Any = None,
        error: str | None = None,
        by: str,
        request: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Say whether a write took effect. If so the step gets `result`; if not it is resent.

        `result` must fit the tool's return annotation.
        With `happened=False` and an `error`, it is not resent: the step gets that `af.ToolError`.
        """
        respondent = self._respondent(run_id, request, by, tenant)
        return await answers.resolve(respondent, happened, result, error)

    async def raise_budget(
        self,
        run_id: str,
        budget: Budget,
        *,
        by: str,
        request: str | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Give the budget that ran out new totals. Limits that `budget` leaves out stay."""
        return await answers.raise_budget(self._respondent(run_id, request, by, tenant), budget)

    # Limits across runs

    async def set_quota(self, quota: Quota, *, by: str, tenant: str | None = None) -> None:
        """Record a quota, which from then on binds the tenant's runs in every process.

        One of the same name is replaced, and what it has spent is kept. Cancelling the await
        doesn't stop the change.
        """
        name = self._reader(tenant, to_write=True).tenant
        await quotas.set_quota(self._system, name, quota, by)

    async def remove_quota(self, name: str, *, by: str, tenant: str | None = None) -> None:
        """End a quota, and forget its use. Cancelling the await doesn't stop the change."""
        owner = self._reader(tenant, to_write=True).tenant
        await quotas.remove_quota(self._system, owner, name, by)

    async def quotas(
        self, *, labels: Mapping[str, str] | None = None, limit: int = 20, tenant: str | None = None
    ) -> list[QuotaReport]:
        """The tenant's quotas by name, each with its `limit` most used allowances.

        With `labels`, those that bind a run with these labels, each with that run's allowance.
        """
        return await quotas.reports(self._system, self._reader(tenant).tenant, labels, limit)

    # Replaying, comparing and judging again

    async def replay(
        self, run_id: str, flow: Flow, *, fresh: Fresh = (), tenant: str | None = None
    ) -> ReplayReport:
        """Run a flow's steps and checks against a sealed run's record. It never performs a write.

        `fresh` names the tools to execute, or the effects `"read"` and `"model"`. If the caller is
        cancelled, the sample in progress still ends, and no other starts.
        """
        replayer = replays.Replayer(self._system, self._reader(tenant), fresh)
        return await replayer.replay(run_id, flow)

    async def replay_all(
        self,
        flow: Flow | Callable[[str], Awaitable[Flow]],
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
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
        replayer = replays.Replayer(self._system, reader, fresh)
        if not callable(flow):
            await replayer.admit(flow)
            name = flow.name if name is None else name
        selected = await replays.select_runs(
            reader, name, labels, run_ids, status, since, until, limit
        )
        return await replays.replay_all(replayer, flow, selected, concurrency, progress)

    async def experiment(
        self,
        flow: Flow,
        *,
        budget: Budget,
        fresh: Fresh = ("model",),
        may_differ: str | Iterable[str] = (),
        samples: int = 3,
        baseline: Flow | None = None,
        inputs: runner.Inputs | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        run_ids: Iterable[str] | None = None,
        status: Status | str | Iterable[Status | str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        concurrency: int = 8,
        progress: walk.Progress | None = None,
        experiment_id: str | None = None,
        tenant: str | None = None,
    ) -> ExperimentReport:
        """Find out which writes `flow` would have asked for in past runs, and which rules it keeps.

        The `fresh` tools are executed within `budget`, and the runs' records answer the rest. No
        write is sent and no person asked. Runs are chosen as for `replay_all`, observed ones too.
        `inputs` is a function from a run's `Trace` to the flow's inputs.

        If the caller is cancelled, calls in flight end and no other starts. With the same
        `experiment_id`, it then goes on with the same runs, and what it has spent still counts.
        One that has finished, or whose flow now makes other calls, is refused.
        """
        experiment = runner.Experiment(
            system=self._system,
            reader=self._reader(tenant, to_write=True),
            flow=flow,
            baseline=baseline,
            budget=budget,
            fresh=fresh,
            may_differ=may_differ,
            samples=samples,
            inputs=inputs,
        )
        choice = definitions.Choice(name, labels, run_ids, status, since, until, limit)
        return await experiment.run(experiment_id, choice, concurrency, progress)

    async def experiment_report(
        self, experiment_id: str, *, tenant: str | None = None
    ) -> ExperimentReport:
        """The report of an experiment as far as it has got. It needs no flow, and costs nothing."""
        return await runner.stored_report(self._system, self._reader(tenant), experiment_id)

    async def experiments(
        self, *, limit: int = 20, before: str | None = None, tenant: str | None = None
    ) -> list[ExperimentEntry]:
        """Newest first. `before` is the last id of the previous page."""
        return await listing.experiments(self._reader(tenant), limit, before)

    async def replays(
        self, run_id: str, *, limit: int = 20, tenant: str | None = None
    ) -> list[ReplayReport]:
        """The stored reports of a run's replays, newest first and one for each sample.

        Given the id of a replay, it is that one's report.
        """
        return await replays.stored_reports(self._reader(tenant), run_id, limit)

    async def recorded_plan(self, run_id: str, *, tenant: str | None = None) -> Plan | None:
        """The plan that a run began with or was last upgraded to, or `None` once it is erased."""
        reader = self._reader(tenant)
        found = await reader.find(run_id)
        return await replays.recorded_plan(reader, found.record, found.flow)

    async def diff(self, a: str, b: str, *, tenant: str | None = None) -> RunDiff:
        """Where run `b` first parts from run `a`, and what follows from that. It runs no code."""
        return await replays.diff(self._reader(tenant), a, b)

    async def rejudge(
        self, run_id: str, policy: Policy, *, by: str | None = None, tenant: str | None = None
    ) -> Judgment:
        """The status that a sealed run's findings earn under `policy`, as a new linked record.

        No code runs, and the run and its findings stay as they are.
        """
        reader = self._reader(tenant, to_write=True)
        return await judgments.rejudge(self._system, reader, run_id, policy, by)

    # Recording work that ran elsewhere

    async def observe(
        self,
        observation: Observation,
        flow: Flow | None = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        tenant: str | None = None,
    ) -> Run:
        """Record work that the host ran itself. Of `flow`, only checks and guards execute.

        The run's id comes from the content, the tenant, the labels and the plan, so reporting the
        same work again returns the same run. Cancelling the await leaves the whole run or none.
        """
        reader = self._reader(tenant, to_write=True)
        [run] = await record_observations(self._system, reader, [observation], flow, labels, run_id)
        return run

    async def observe_all(
        self,
        observations: Iterable[Observation],
        flow: Flow | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        tenant: str | None = None,
    ) -> list[Run]:
        """A run for each, in order. If one is refused, none is recorded.

        Cancelling the await keeps the runs so far, and calling again adds the rest.
        """
        reader = self._reader(tenant, to_write=True)
        return await record_observations(self._system, reader, list(observations), flow, labels)

    async def observe_file(
        self,
        file: str | os.PathLike[str],
        flow: Flow | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        tenant: str | None = None,
    ) -> list[Run]:
        """`observe_all` for the traces or conversations in a file."""
        read = partial(read_observations, file, limits=self._system.settings.limits)
        observations = await anyio.to_thread.run_sync(read)
        return await self.observe_all(observations, flow, labels=labels, tenant=tenant)

    # Auditing and maintaining the store

    async def audit(self, anchor: str | None = None, *, tenant: str | None = None) -> AuditReport:
        """Check every chain and payload. `anchor` is the `head` of an earlier report."""
        is_for_all = (
            tenant is None and self._tenant is None and self._system.settings.grant.tenants is None
        )
        name = None if is_for_all else self._reader(tenant).tenant
        return await maintenance.audit(self._system, name, anchor)

    async def export(
        self, run_id: str, path: FilePath, *, key: Key | None = None, tenant: str | None = None
    ) -> ExportReport:
        """Write a run, its replays and its judgments to a new file, signed if `key` is given.

        The store is audited first. Even if this is cancelled, the file is whole or not there.
        The report's `contents.lacks` names whatever keeps the packet from being replayed.
        """
        return await exports.export(self._system, self._reader(tenant), run_id, path, key)

    async def archive(
        self,
        location: Location,
        *,
        drop: bool = False,
        drop_before: datetime | None = None,
        by: str | None = None,
        tenant: str | None = None,
    ) -> ArchiveReport:
        """Add the sealed runs that it lacks to the archive in a folder or under `s3://...`.

        With `drop`, the store then lets go of the runs that the archive is seen to hold whole, or
        with `drop_before` of those sealed before a time. `by` says who dropped them.
        """
        name = self._reader(tenant, to_write=True).tenant
        return await archives.archive(self._system, name, location, drop, drop_before, by)

    async def erase(
        self,
        *,
        run_id: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        before: datetime | None = None,
        everything: bool = False,
        by: str,
        archive: Location | None = None,
        tenant: str | None = None,
    ) -> ErasureReport:
        """Erase the payloads of one sealed run, a `session`'s, those sealed `before`, or all.

        Or erase those of the runs that have all of `labels`. Their replays go with them. Events
        stay, labels among them, as does whatever a run that is kept needs. With `archive` they are
        erased there too, dropped runs included. Unless the report is `complete`, erase again: its
        `left` has the runs that were spared, and its `archives` any that still have copies.

        This can't be undone. Cancelling the await doesn't stop it in the store, but may leave the
        archive for a second try.
        """
        reader = self._reader(tenant, to_write=True)
        return await maintenance.erase(
            self._system, reader, run_id, session, labels, before, everything, by, archive
        )

    async def backup(self, path: str | os.PathLike[str]) -> BackupReport:
        """Copy the whole store to a new folder, which appears complete or not at all.

        In the copy, an open run takes each new write for an unknown outcome until
        `confirm_restore`. Cancelling the await doesn't stop the copy.
        """
        self._check_every_tenant_granted()
        return await maintenance.back_up(self._system, path)

    async def confirm_restore(self, *, by: str, tenant: str | None = None) -> bool:
        """Say that the tenant's runs did nothing, and got no signal or answer, since this backup.

        From then on, a `once_per` key that the backup doesn't know is free.
        With no tenant here or in the runtime, it says so of all. `False` if the store is no
        backup, or if that has been said.
        """
        if tenant is None and self._tenant is None:
            self._check_every_tenant_granted()
            return await maintenance.confirm_restore(self._system, "", by)
        return await maintenance.confirm_restore(self._system, self._reader(tenant).tenant, by)

    async def sql(
        self,
        query: str,
        *,
        max_rows: int = SQL_ROWS,
        timeout_seconds: float = SQL_SECONDS,
        tenant: str | None = None,
    ) -> QueryResult:
        """Run one SELECT on a copy of the tenant's `events` and of the views over them.

        A query that passes either limit is refused, never cut short. Cancelling stops it.
        """
        name = self._reader(tenant).tenant
        return await maintenance.sql(self._system, name, query, max_rows, timeout_seconds)

    def _reader(self, tenant: str | None, *, to_write: bool = False) -> Reader:
        """The tenant's reader, if the grant covers it and, `to_write`, the store is fit."""
        name = (
            self._tenant
            if tenant is None
            else public_name(self._system.redactor(), "a tenant", as_printed(tenant))
        )
        if name is None:
            raise Refusal("tenant.required", "This runtime has no tenant of its own. Give tenant=.")
        granted = self._system.settings.grant.tenants
        if granted is not None and name not in granted:
            raise Refusal("grant.tenant", f"This runtime's grant doesn't cover tenant {name!r}.")
        if to_write and (unwritable := self._system.unwritable) is not None:
            raise Refusal(unwritable.code, unwritable.message)
        return Reader(self._system, name)

    def _respondent(
        self, run_id: str, request: str | None, by: str, tenant: str | None
    ) -> answers.Respondent:
        reader = self._reader(tenant, to_write=True)
        return answers.Respondent(self._system, reader, run_id, request, by)

    def _check_every_tenant_granted(self) -> None:
        if self._system.settings.grant.tenants is not None:
            raise Refusal(
                "grant.tenant",
                "A backup holds every tenant, and this runtime's grant covers only some. "
                "Use a runtime without that limit.",
            )
