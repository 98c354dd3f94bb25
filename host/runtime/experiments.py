"""Running an experiment: trying each of many runs again, as often as its samples call for."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from itertools import count
from typing import Any, TypeAlias

import anyio
from attrs import evolve, fields, frozen

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.mail.purse import DIMENSIONS, Purse, unreserved
from affidavit.actors.redaction import public_name
from affidavit.actors.resolution import resolve
from affidavit.actors.system import System
from affidavit.contracts.budgets import Budget
from affidavit.contracts.experiments.arguments import check_paths
from affidavit.contracts.experiments.outcomes import OUT_OF_BUDGET, Totals, Tries
from affidavit.contracts.experiments.report import Change, ExperimentReport, ExperimentRun, Usage
from affidavit.contracts.limits import checked_count
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.plans.authority import authority_problems
from affidavit.contracts.plans.changes import DRIFT_CODES
from affidavit.contracts.plans.envelope import MAX_SAMPLES, Envelope
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Trace
from affidavit.contracts.values.converter import structure, unstructure
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.verdicts.comparison.replays import fresh_tools
from affidavit.contracts.vocabulary import Effect, Mode, Status
from affidavit.flows.flow import Flow
from affidavit.runtime import launcher
from affidavit.runtime.observations import FLOWLESS
from affidavit.runtime.reader import Reader, Statuses, selection
from affidavit.runtime.replays import CONCERN_EVERY_RUN, SEALED, Fresh, for_each, fresh_names
from affidavit.runtime.samples import SampleReader, Source, Stored
from affidavit.runtime.scripts import script_of
from affidavit.storage.protocols import ERASED

Inputs: TypeAlias = Callable[[Trace], Mapping[str, object] | Awaitable[Mapping[str, object]]]
Progress: TypeAlias = Callable[[ExperimentRun, int, int], object]
_Start: TypeAlias = Callable[[Source, str, bool], Awaitable[bool]]


@frozen(kw_only=True)
class Definition:
    """What an experiment's own record holds. It goes on only as it began."""

    flow: str
    plan: str
    baseline: str | None
    """These two are fingerprints."""
    fresh: tuple[str, ...]
    may_differ: tuple[str, ...]
    samples: int
    run_ids: tuple[str, ...] = ()


@frozen
class Choice:
    """Which runs to try."""

    name: str | None
    labels: Mapping[str, str] | None
    run_ids: Iterable[str] | None
    status: Statuses
    since: datetime | None
    until: datetime | None
    limit: int | None

    async def ids(self, reader: Reader, names: Sequence[str]) -> tuple[str, ...]:
        if self.limit is not None:
            checked_count("limit", self.limit)
        statuses = [self.status] if isinstance(self.status, str) else self.status or SEALED
        sealed = [chosen("a status to try again", each, SEALED) for each in statuses]
        found: list[str] = []
        for name in names if self.name is None else [self.name]:
            wanted = selection(sealed, name, None, self.since, self.until, labels=self.labels)
            modes = Mode.LIVE.value, Mode.OBSERVE.value
            limit = self.limit if self.run_ids is None else None
            found += await reader.ids(evolve(wanted, modes=modes), limit=limit)
        if self.run_ids is not None:
            given = {self.run_ids} if isinstance(self.run_ids, str) else set(self.run_ids)
            found = [run_id for run_id in found if run_id in given]
        return tuple(found[: self.limit])


@frozen(kw_only=True)
class Experiment:
    system: System
    reader: Reader
    flow: Flow
    baseline: Flow | None
    budget: Budget
    fresh: Fresh
    may_differ: str | Iterable[str]
    samples: int
    inputs: Inputs | None

    async def run(
        self, given_id: str | None, choice: Choice, concurrency: int, progress: Progress | None
    ) -> ExperimentReport:
        checked_count("concurrency", concurrency)
        system, reader, wanted = self.system, self.reader, await self._definition()
        name = launcher.new_run_id(system) if given_id is None else given_id
        public_name(system.redactor(), "an experiment's id", name, forbidden=CHILD_MARK)
        async with _owning(system, reader, name) as stored:
            if stored.entries or stored.dropped:
                definition = await _stored_definition(reader, name)
                _check_same(name, definition, wanted)
            else:
                names = dict.fromkeys([self.flow.name, *[FLOWLESS] * (self.inputs is not None)])
                definition = evolve(wanted, run_ids=await choice.ids(reader, list(names)))
                await self._record(name, definition)
            walk = _Walk(system, reader, name, definition)
            purse = Purse(self.budget, await walk.spent() if stored.entries else Usage())

            async def start(source: Source, sample_id: str, is_baseline: bool) -> bool:
                if not (is_empty := purse.is_empty):
                    await self._sample(name, definition, source, sample_id, is_baseline, purse)
                if purse.refusal is not None:
                    raise purse.refusal
                return not is_empty

            try:
                return await walk.report(start, concurrency, progress)
            finally:
                purse.close()

    async def _definition(self) -> Definition:
        """Refuse all that can be known to be wrong before anything is spent."""
        _check_budget(self.budget)
        if checked_count("samples", self.samples) > MAX_SAMPLES:
            raise Refusal("option.invalid", f"samples can be at most {MAX_SAMPLES:,}.")
        if self.inputs is not None and not callable(self.inputs):
            message = (
                f"inputs={self.inputs!r:.80} is no function from a Trace to the flow's inputs."
            )
            raise Refusal("option.invalid", message)
        fresh, paths = fresh_names(self.fresh), Envelope(may_differ=self.may_differ).may_differ
        program = await self._admitted(self.flow, fresh)
        check_paths(paths, program.plan.manifest)
        old = None if self.baseline is None else await self._admitted(self.baseline, fresh)
        return Definition(
            flow=self.flow.name,
            plan=program.plan.fingerprint,
            baseline=old.plan.fingerprint if old else None,
            fresh=tuple(sorted(map(str, fresh))),
            may_differ=paths,
            samples=self.samples,
        )

    async def _admitted(self, flow: Flow, fresh: tuple[str, ...]) -> Program:
        settings, tenant = self.system.settings, self.reader.tenant
        program = await resolve(flow, tenant, None, DRIFT_CODES, limits=settings.limits)
        mode, grant = Mode.EXPERIMENT, settings.grant
        if problems := authority_problems(program, tenant=tenant, mode=mode, grant=grant):
            raise Refusal.of(problems)
        executed = fresh_tools(fresh, program, ())
        for tool in (tool for step in program.plan.manifest.tool_users for tool in step.tools):
            if tool.name in executed and tool.is_paid and "reserve" not in tool.rules:
                for name in ("tokens", "usd"):
                    stated = getattr(tool.reserve or tool.cost, name, None)
                    if stated is None and getattr(self.budget, name) is not None:
                        raise unreserved(tool.name, name)
        return program

    async def _record(self, name: str, definition: Definition) -> None:
        system, program = self.system, self.flow.program()
        started, kept = launcher.first_event(
            system, system.redactor(), program, {}, Mode.EXPERIMENT
        )
        payload = system.redactor().pack(dumps(unstructure(definition)))
        events = (
            e.ExperimentDefined(payload.ref),
            e.RunFinalized(),
            e.RunSealed(Status.NON_CERTIFIABLE, started.flow.policy),
        )
        payloads = (*kept, payload)
        await system.drive(
            m.AppendRecord(self.reader.tenant, name, started, events, payloads, Reply())
        )

    async def _sample(
        self,
        name: str,
        definition: Definition,
        source: Source,
        sample_id: str,
        is_baseline: bool,
        purse: Purse,
    ) -> None:
        """Start it, or go on with it, and wait until it has ended or is left open."""
        system, run, record = self.system, source.conduct, source.conduct.record
        flow = self.baseline if is_baseline and self.baseline is not None else self.flow
        program, redactor = flow.program(), system.redactor()
        tools = (tool for step in run.manifest.steps for tool in step.tools)
        wrote = (tool.name for tool in tools if tool.effect is Effect.WRITE)
        fresh = fresh_tools(definition.fresh, program, wrote)
        inputs = await self._inputs(source, flow, is_baseline)
        started, kept = launcher.first_event(
            system, redactor, program, inputs, Mode.EXPERIMENT, record
        )
        script, fitted = script_of(
            run,
            program,
            source.leeway,
            source.session_length,
            redactor.of_edition(started.redaction),
        )
        request = launcher.start_request(
            system,
            self.reader.tenant,
            program,
            evolve(started, seed=record.started.seed, parent=record.run_id, fresh=fresh),
            (*kept, fitted) if fitted else kept,
            sample_id,
            preamble=(e.Samples(name, fitted.ref if fitted else None),),
            sampling=m.Sampling(script, purse),
        )
        await system.drive(request)

    async def _inputs(self, source: Source, flow: Flow, is_baseline: bool) -> Mapping[str, object]:
        """A baseline gets a live run's own, which may hold the old prompt."""
        reader, run = self.reader, source.conduct
        given: Any
        if self.inputs is None or (is_baseline and not run.is_observed):
            given = await launcher.recorded_inputs(reader, run.record, flow.program())
        elif inspect.isawaitable(given := self.inputs(await reader.trace(run.record.run_id))):
            given = await given
        if not isinstance(given, Mapping):
            kind = type(given).__name__
            raise TypeError(f"inputs= must return a dict from name to value, and gave a {kind}.")
        values, _ = await launcher.read_artifacts(reader, flow.program(), given)
        problems = flow.problems(reader.tenant, values)
        if problems := [problem for problem in problems if problem.code not in DRIFT_CODES]:
            refusal = Refusal.of(problems)
            hint = " Give inputs=, a function from a run's Trace." * (self.inputs is None)
            raise Refusal(refusal.code, refusal.message + hint)
        return values


class _Walk:
    """Goes through an experiment's runs. It finds each sample by an id made from its place."""

    def __init__(self, system: System, reader: Reader, name: str, definition: Definition) -> None:
        self._name, self._definition = name, definition
        self._samples = SampleReader(system, reader, definition.may_differ)
        self._spent = Usage()

    async def spent(self) -> Usage:
        total = Usage()
        for index in range(len(self._definition.run_ids)):
            total += await self._spent_on(index)
        return total

    async def report(
        self, start: _Start | None, concurrency: int, progress: Progress | None
    ) -> ExperimentReport:
        definition, totals = self._definition, Totals()

        async def one(index: int) -> None:
            run = totals.add(await self._tries(index, start))
            if progress is not None:
                progress(run, len(totals.runs), len(definition.run_ids))

        await for_each(range(len(definition.run_ids)), one, concurrency)
        has_baseline = definition.baseline is not None
        return totals.report(
            self._name, definition.flow, definition.run_ids, self._spent, has_baseline=has_baseline
        )

    def _ids(self, index: int, is_baseline: bool) -> Iterable[str]:
        return (f"{self._name}.{index + 1}.{'b' * is_baseline}{number}" for number in count(1))

    async def _spent_on(self, index: int) -> Usage:
        total = Usage()
        for is_baseline in (False, True)[: 1 + (self._definition.baseline is not None)]:
            for sample_id in self._ids(index, is_baseline):
                if (stored := await self._samples.stored(sample_id)) is None:
                    break
                total += stored.usage()
        return total

    async def _tries(self, index: int, start: _Start | None) -> Tries:
        definition, tries, spent = self._definition, Tries(self._definition.run_ids[index]), Usage()
        ids = {is_baseline: iter(self._ids(index, is_baseline)) for is_baseline in (False, True)}
        has_baseline = definition.baseline is not None
        try:
            source = await self._samples.source(tries.run_id)
            while (
                wanting := tries.next_of(definition.samples, has_baseline=has_baseline)
            ) is not None:
                is_baseline = wanting is tries.baseline
                stored = await self._taken(source, next(ids[is_baseline]), is_baseline, start)
                if stored is None:
                    tries.obstacle = OUT_OF_BUDGET
                    break
                spent += stored.usage()
                if not tries.own:
                    tries.then = source.usage_like(stored)
                if not stored.has_lost_its_way:
                    wanting.append(await self._samples.sample(source, stored))
        except Refusal as refusal:
            if refusal.code.startswith((*CONCERN_EVERY_RUN, "budget.")):
                raise
            message = f"{refusal.message} [{refusal.code}]"
            tries.obstacle = Change(kind="gap", how="record", message=message)
            spent = await self._spent_on(index)
        self._spent += spent
        return tries

    async def _taken(
        self, source: Source, sample_id: str, is_baseline: bool, start: _Start | None
    ) -> Stored | None:
        stored = await self._samples.stored(sample_id)
        is_over = stored is not None and (stored.fold.status.sealed or stored.has_lost_its_way)
        if not is_over and start is not None and await start(source, sample_id, is_baseline):
            stored = await self._samples.stored(sample_id)
        return stored


async def stored_report(system: System, reader: Reader, name: str) -> ExperimentReport:
    definition = await _stored_definition(reader, name)
    return await _Walk(system, reader, name, definition).report(None, 1, None)


@asynccontextmanager
async def _owning(system: System, reader: Reader, name: str) -> AsyncIterator[sm.Stored]:
    """Two callers at once would each spend the whole budget."""
    key = reader.tenant, name
    busy = Refusal("run.busy", f"Experiment {name} is running. Wait for it, or give another id.")
    if key in system.experiments:
        raise busy
    system.experiments.add(key)
    try:
        try:
            stored: sm.Stored = await system.ask_store(lambda reply: sm.Claim(key, reply))
        except sm.OwnedElsewhere:
            raise busy from None
        yield stored
    finally:
        system.experiments.discard(key)
        with anyio.CancelScope(shield=True), suppress(Refusal):
            await system.tell_store(sm.Release(key))


async def _stored_definition(reader: Reader, name: str) -> Definition:
    noted = Stored.of(await reader.stored_run(name)).fold.noted
    defined = next((event for event in noted if isinstance(event, e.ExperimentDefined)), None)
    if defined is None:
        raise Refusal("run.conflict", f"{name!r} is the id of a run, and not of an experiment.")
    if (data := (await reader.payloads([defined.definition]))[defined.definition]) == ERASED:
        raise Refusal("payload.missing", f"Experiment {name} has been erased. Start another.")
    definition: Definition = structure(loads(data), Definition)
    return definition


def _check_same(name: str, was: Definition, now: Definition) -> None:
    options = (field.name for field in fields(Definition) if field.name != "run_ids")
    if other := [option for option in options if getattr(was, option) != getattr(now, option)]:
        raise Refusal(
            "run.conflict",
            f"Experiment {name} exists, and differs in its {' and '.join(other)}. Go on with it as "
            "it began, or give this one another id.",
        )


def _check_budget(budget: object) -> None:
    bounds = ("seconds", *DIMENSIONS)
    if not isinstance(budget, Budget) or budget != Budget(
        **{n: getattr(budget, n) for n in bounds}
    ):
        raise Refusal(
            "budget.invalid",
            f"budget={budget!r:.80} can't bound an experiment. Give an af.Budget with only usd, "
            "tokens, calls or seconds.",
        )
