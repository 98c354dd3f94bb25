"""Admitting an experiment, and starting its samples within its budget."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

from attrs import evolve, frozen

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.purse import DIMENSIONS, Purse, unreserved
from affidavit.actors.redaction import public_name
from affidavit.actors.resolution import resolve
from affidavit.actors.system import System
from affidavit.contracts.budgets import Budget
from affidavit.contracts.experiments.arguments import Leeway, check_paths
from affidavit.contracts.experiments.conduct import Conduct, repeats
from affidavit.contracts.experiments.report import ExperimentReport, Usage
from affidavit.contracts.limits import checked_count
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.plans.authority import authority_problems
from affidavit.contracts.plans.changes import DRIFT_CODES
from affidavit.contracts.plans.envelope import MAX_SAMPLES, Envelope
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Trace
from affidavit.contracts.verdicts.comparison.replays import fresh_tools
from affidavit.contracts.vocabulary import Effect, Mode
from affidavit.flows.flow import Flow
from affidavit.runtime import launcher
from affidavit.runtime.experiments.definitions import (
    Choice,
    Definition,
    check_same,
    owning,
    record_definition,
    stored_definition,
)
from affidavit.runtime.experiments.samples import Source
from affidavit.runtime.experiments.scripts import script_of
from affidavit.runtime.experiments.walk import Progress, Walk, changed_flow
from affidavit.runtime.observations import FLOWLESS
from affidavit.runtime.reader import Reader
from affidavit.runtime.replays import Fresh, fresh_names

Inputs: TypeAlias = Callable[[Trace], Mapping[str, object] | Awaitable[Mapping[str, object]]]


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
        name = public_name(system.redactor(), "an experiment's id", name, forbidden=CHILD_MARK)
        async with owning(system, reader, name) as stored:
            if stored.entries or stored.dropped:
                definition = await stored_definition(reader, name)
                check_same(name, definition, wanted)
                spent = await self._spent_so_far(name, definition)
            else:
                names = dict.fromkeys([self.flow.name, *[FLOWLESS] * (self.inputs is not None)])
                definition = evolve(wanted, run_ids=await choice.ids(reader, list(names)))
                if definition.run_ids:  # Or else its id would be used up.
                    program = self.flow.program()
                    await record_definition(system, reader.tenant, name, definition, program)
                spent = Usage()
            purse = Purse(self.budget, spent)

            async def start(source: Source, sample_id: str, is_baseline: bool) -> bool:
                if not (is_empty := purse.is_empty):
                    await self._sample(
                        name, source, sample_id, is_baseline, purse, definition.fresh
                    )
                if purse.refusal is not None:
                    raise purse.refusal
                return not is_empty

            try:
                return await Walk(system, reader, name, definition, start).report(
                    concurrency, progress
                )
            finally:
                purse.close()

    async def _spent_so_far(self, name: str, definition: Definition) -> Usage:
        """Refuses unless it can go on. No plan shows an edit to a prompt in a constant or a file.

        So a few samples are run again, for free on their own records, and must make the same calls.
        """
        walk = Walk(self.system, self.reader, name, definition)
        spent = (await walk.report()).spent
        if walk.totals.is_finished:
            raise Refusal(
                "run.conflict",
                f"Experiment {name} has finished, and says nothing of the flow as it is now. Start "
                f"another, with a new id, or read its report with `affidavit show {name}`.",
            )
        for is_baseline, examples in walk.examples.items():
            for source, stored in examples:
                earlier = await walk.samples.whole_conduct(stored.fold.freeze())
                again = f"{name}.again.{launcher.new_run_id(self.system)}"
                purse = Purse(Budget(calls=0), spent)
                record = await self._sample(name, source, again, is_baseline, purse, (), earlier)
                if not repeats(earlier.record, record, Effect.MODEL, Effect.WRITE):
                    raise changed_flow(name)
        return spent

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

    async def _sample(
        self,
        name: str,
        source: Source,
        sample_id: str,
        is_baseline: bool,
        purse: Purse,
        wanted: tuple[str, ...],
        earlier: Conduct | None = None,
    ) -> Record:
        """Start it, or go on with it, and wait until it has ended or is left open.

        With an `earlier` sample, that is what answers its calls.
        """
        system, run, record = self.system, source.conduct, source.conduct.record
        flow = self.baseline if is_baseline and self.baseline is not None else self.flow
        program, redactor = flow.program(), system.redactor()
        tools = (tool for step in run.manifest.steps for tool in step.tools)
        wrote = (tool.name for tool in tools if tool.effect is Effect.WRITE)
        fresh = fresh_tools(wanted, program, wrote)
        inputs = await self._inputs(source, flow, is_baseline)
        started, kept = launcher.first_event(
            system, redactor, program, inputs, Mode.EXPERIMENT, record
        )
        script, fitted = script_of(
            earlier or run,
            program,
            Leeway((), is_observed=False) if earlier else source.leeway,
            source.session_length,
            redactor.of_edition(started.redaction),
        )
        if earlier is not None:
            draws = {
                step: (*record.draws.get(step, ()), *script.draws.get(step, ()))
                for step in earlier.record.steps
            }
            script = evolve(script, draws=MappingProxyType(draws))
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
        return await system.drive(request)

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


async def stored_report(system: System, reader: Reader, name: str) -> ExperimentReport:
    walk = Walk(system, reader, name, await stored_definition(reader, name))
    report = await walk.report()
    is_going = walk.samples.has_met_running or (reader.tenant, name) in system.experiments
    return evolve(report, running=is_going and not walk.totals.is_finished)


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
