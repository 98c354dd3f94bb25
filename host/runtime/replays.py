"""Replaying runs, one or many, reading back the reports of replays, and comparing two runs."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias, TypeVar

import anyio
from attrs import evolve

from affidavit.actors.resolution import Resolvable, checked_flow
from affidavit.actors.system import System
from affidavit.contracts.limits import checked_count
from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import refs_in, withheld_for
from affidavit.contracts.plans.changes import DRIFT_CODES, drift_between
from affidavit.contracts.plans.envelope import EXACT
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.plans.plan import Plan, read_plan
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.events import Replays
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.summaries.runs import failure_of
from affidavit.contracts.values.codec import decode_plain
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.verdicts.comparison.diffs import diff_runs
from affidavit.contracts.verdicts.comparison.pair import refs_to_compare
from affidavit.contracts.verdicts.comparison.replays import fresh_tools
from affidavit.contracts.verdicts.reports import (
    Difference,
    ReplayReport,
    ReplaySummary,
    RunDiff,
    Sample,
    is_lost,
    over_samples,
    read_difference,
    summarise,
    with_advice,
)
from affidavit.contracts.vocabulary import Effect, Mode, Status, Verdict
from affidavit.flows.flow import Flow
from affidavit.flows.tools import granted, one_or_several, tools_in
from affidavit.runtime import launcher
from affidavit.runtime.reader import Reader, Statuses, folded, selection
from affidavit.storage.failures import UNDAMAGED_CODES

T = TypeVar("T")
Fresh: TypeAlias = str | Callable[..., Any] | Iterable[str | Callable[..., Any]]
Progress: TypeAlias = Callable[[ReplayReport, int, int], object]
SEALED = tuple(status for status in Status if status.sealed)
_MOST_FLAWS = 20
CONCERN_EVERY_RUN = ("runtime.", "store.", "grant.", "replay.")
"""The starts of the refusal codes that end a batch. Any other is one run's own."""


class Replayer:
    """Replays runs with one choice of `fresh` tools, and checks each flow only once."""

    def __init__(self, system: System, reader: Reader, fresh: Fresh = ()) -> None:
        self._system = system
        self._reader = reader
        self._fresh = fresh_names(fresh)
        self._drifted: dict[Resolvable, list[Problem]] = {}
        self._admitting = anyio.Lock()

    async def admit(self, flow: Resolvable) -> list[Problem]:
        """Refuses a flow that can't be replayed, and gives those of its problems that are drift."""
        self._system.settings.limits.check_plan(checked_flow(flow).name, flow.step_count)
        fresh_tools(self._fresh, flow.program(), ())
        async with self._admitting:  # Datasets are hashed once, however many runs are replayed.
            if flow not in self._drifted:
                problems = flow.problems(self._reader.tenant, None)
                if flow.datasets:
                    problems += await anyio.to_thread.run_sync(flow.dataset_problems)
                _refuse_all_but_drift(problems)
                self._drifted[flow] = problems
        return self._drifted[flow]

    async def replay(self, run_id: str, flow: Resolvable) -> ReplayReport:
        problems = await self.admit(flow)
        source, flaws = await self._audited(run_id)
        if source is None or flaws:
            return uncertifiable(run_id, flaws)
        plan, program = await recorded_plan(self._reader, source), flow.program()
        assert plan is not None
        tools = (tool for step in plan.manifest.steps for tool in step.tools)
        fresh = fresh_tools(
            self._fresh, program, (t.name for t in tools if t.effect is Effect.WRITE)
        )
        inputs = await launcher.recorded_inputs(self._reader, source, program)
        _refuse_all_but_drift(flow.problems(self._reader.tenant, inputs))
        drift = drift_between(plan, program.plan, problems)
        envelope = plan.manifest.envelope or EXACT
        planned = envelope.samples if fresh else 1
        samples: list[ReplayReport] = []
        while len(samples) < planned and not is_lost(samples, envelope, planned):
            samples.append(await self._sample(source, program, inputs, fresh, drift))
        return with_advice(over_samples(samples, envelope, planned))

    async def _audited(self, run_id: str) -> tuple[Record | None, list[str]]:
        """A run's record, and all that keeps it from being evidence."""
        stored = await self._reader.stored_run(run_id)
        if gaps := self._reader.gaps(run_id):
            return None, list(gaps)
        try:
            source = folded(stored).record
            refs = [ref for entry in stored.entries for ref in refs_in(entry.body)]
            lost, erased = await self._reader.lost_and_erased(refs)
        except Refusal as refusal:
            if refusal.code != "record.tampered":
                raise
            return None, [refusal.message]
        return source, [
            *_unfit_to_replay(source, self._system.unwritable),
            *(f"Payload {ref} is missing or corrupt" for ref in lost),
            *(f"Payload {ref} was erased" for ref in erased),
        ]

    async def _sample(
        self,
        source: Record,
        program: Program,
        inputs: dict[str, object],
        fresh: tuple[str, ...],
        drift: tuple[str, ...],
    ) -> ReplayReport:
        """Replay once. With fresh tools, the flow's envelope may ask for several samples."""
        started, kept = launcher.first_event(
            self._system, self._system.redactor(), program, inputs, Mode.REPLAY, source
        )
        started = evolve(started, seed=source.started.seed, parent=source.run_id, fresh=fresh)
        link = Replays(source.run_id)
        request = launcher.start_request(
            self._system,
            self._reader.tenant,
            program,
            started,
            kept,
            None,
            preamble=(link,),
            source=source,
            drift=drift,
        )
        replay = await self._system.drive(request)
        if (report := await recorded_report(self._reader, replay)) is None:
            if replay.divergence is not None and replay.divergence.code == "run.limit":
                raise Refusal("run.limit", self._system.settings.limits.past_events())
            if (stop := replay.divergence) is not None and stop.code == "backend.mismatch":
                stored = await self._reader.payloads(filter(None, [stop.detail]))
                raise Refusal(stop.code, failure_of(stop, stored).message)
            raise Refusal("runtime.closed", "The replay was stopped before it had a verdict.")
        return report


def fresh_names(fresh: Fresh) -> tuple[str, ...]:
    def name(given: object) -> str:
        if isinstance(given, str):
            return given
        if found := granted(given):
            return found.tool.spec.name
        raise Refusal(
            "option.invalid",
            f"{given!r:.80} can't be fresh. Give tools, their names, 'read' or 'model'.",
        )

    return tuple(map(name, tools_in(fresh)))


def _refuse_all_but_drift(problems: Iterable[Problem]) -> None:
    if refused := [problem for problem in problems if problem.code not in DRIFT_CODES]:
        raise Refusal.of(refused)


def _unfit_to_replay(source: Record, store_fault: Refusal | None) -> list[str]:
    if store_fault and store_fault.code in UNDAMAGED_CODES:
        raise Refusal(store_fault.code, store_fault.message)
    flaws = [store_fault.message] if store_fault else []
    if source.started.mode is not Mode.LIVE:
        flaws.append(f"The run's mode was {source.started.mode}, and only a live run is evidence")
    if not source.status.sealed:
        flaws.append("The run is not sealed, so its record is not complete")
    return flaws


async def select_runs(
    reader: Reader,
    name: str | None,
    labels: Mapping[str, str] | None,
    run_ids: Iterable[str] | None,
    status: Statuses,
    since: datetime | None,
    until: datetime | None,
    limit: int | None,
) -> list[str]:
    """The ids of the sealed live runs that match, newest first."""
    if limit is not None:
        checked_count("limit", limit)
    sealed = sealed_statuses("a status to replay", status)
    matching = selection(sealed, name, Mode.LIVE, since, until, labels=labels)
    return among(await reader.ids(matching, limit=limit), run_ids)


def sealed_statuses(what: str, status: Statuses) -> list[Status]:
    statuses = one_or_several(status) if status else SEALED
    return [chosen(what, each, SEALED) for each in statuses]


def among(selected: Iterable[str], run_ids: Iterable[str] | None) -> list[str]:
    if run_ids is None:
        return list(selected)
    wanted = {run_ids} if isinstance(run_ids, str) else set(run_ids)
    return [run_id for run_id in selected if run_id in wanted]


async def replay_all(
    replayer: Replayer,
    flow: Flow | Callable[[str], Awaitable[Flow]],
    run_ids: Sequence[str],
    concurrency: int,
    progress: Progress | None,
) -> ReplaySummary:
    checked_count("concurrency", concurrency)
    reports: dict[str, ReplayReport] = {}

    async def one(run_id: str) -> None:
        report = reports[run_id] = await _replay_one(replayer, flow, run_id)
        if progress is not None:
            progress(report, len(reports), len(run_ids))

    await for_each(run_ids, one, concurrency)
    return summarise([reports[run_id] for run_id in run_ids])


async def for_each(
    items: Sequence[T], act: Callable[[T], Awaitable[None]], concurrency: int
) -> None:
    """The first error cancels the rest, and is raised by itself."""
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            await act(item)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(concurrency, len(items))):
                tasks.start_soon(work)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _replay_one(
    replayer: Replayer, flow: Flow | Callable[[str], Awaitable[Flow]], run_id: str
) -> ReplayReport:
    try:
        return await replayer.replay(run_id, await flow(run_id) if callable(flow) else flow)
    except Refusal as refusal:
        if refusal.code.startswith(CONCERN_EVERY_RUN):
            raise
        return uncertifiable(run_id, [f"{refusal.message} [{refusal.code}]"])


async def recorded_plan(reader: Reader, record: Record, flow: str = ROOT) -> Plan | None:
    """The plan that a run or its child flow has, after any upgrade. `None` if it was erased."""
    ref = record.flows[flow].admission.plan
    data = (await reader.payloads([ref]))[ref]
    return None if withheld_for(loads(data)) else read_plan(data)


async def recorded_report(reader: Reader, replay: Record) -> ReplayReport | None:
    """The report that a replay stored, or `None` if it has no verdict."""
    sealed, started = replay.sealed, replay.started
    if sealed is None or sealed.verdict is None or sealed.report is None or not started.parent:
        return None
    tree = loads((await reader.payloads([sealed.report]))[sealed.report])
    fields: Any = (
        {"warnings": ["Its differences were erased."]} if withheld_for(tree) else decode_plain(tree)
    )
    try:
        return ReplayReport(
            id=replay.run_id,
            run_id=started.parent,
            verdict=sealed.verdict,
            differences=tuple(map(read_difference, fields.get("differences", ()))),
            drift=tuple(fields.get("drift", ())),
            warnings=tuple(fields["warnings"]),
            fresh=started.fresh,
        )
    except (AttributeError, KeyError, TypeError):
        raise Refusal(
            "value.malformed",
            f"What replay {replay.run_id} stored as its report is not one. Replay the run again.",
        ) from None


def uncertifiable(run_id: str, flaws: Sequence[str]) -> ReplayReport:
    """The report on a run that can't be replayed, because its record has these flaws."""
    evidence = tuple(Difference(kind="evidence", message=flaw) for flaw in flaws[:_MOST_FLAWS])
    return ReplayReport(
        id=None, run_id=run_id, verdict=Verdict.NON_CERTIFIABLE, differences=evidence
    )


async def stored_reports(reader: Reader, run_id: str, limit: int) -> list[ReplayReport]:
    checked_count("limit", limit)
    source = await reader.record(run_id)
    if source.started.mode is Mode.REPLAY:
        records, source = [source], await reader.record(source.started.parent or "")
    elif found := (await reader.replay_ids(run_id))[:limit]:
        records = [folded(stored).record for stored in await reader.still_stored(found)]
    else:
        return []
    plan = await recorded_plan(reader, source)
    envelope = (plan and plan.manifest.envelope) or EXACT
    reports = [await recorded_report(reader, record) for record in records]
    return [
        evolve(
            with_advice(report),
            envelope=envelope,
            samples=(Sample(id=report.id, verdict=report.verdict),),
        )
        for report in reports
        if report and report.id
    ]


async def diff(reader: Reader, a: str, b: str) -> RunDiff:
    first, second = [await reader.record(run_id) for run_id in (a, b)]
    plans = [await recorded_plan(reader, record) for record in (first, second)]
    drift = drift_between(plans[0], plans[1]) if plans[0] and plans[1] else ()
    payloads = await reader.checked_payloads(refs_to_compare(first, second))
    return diff_runs(first, second, payloads, drift)
