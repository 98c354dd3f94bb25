"""Putting runs and forks to the planner."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from attrs import evolve

from affidavit.actors.executors.site import callers_context
from affidavit.actors.mail import messages as m
from affidavit.actors.offload import aside
from affidavit.actors.resolution import Resolvable, checked_flow, resolve
from affidavit.actors.system import System
from affidavit.actors.vault import redaction_warnings
from affidavit.contracts.artifacts.records import ArtifactRecord, not_live
from affidavit.contracts.details import detail_of
from affidavit.contracts.matching.forks import fork_id, inheritance
from affidavit.contracts.payloads import Payload, refs_in
from affidavit.contracts.plans.gates.authority import authority_problems
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record.admission import admit
from affidavit.contracts.record.requests import Cancellation
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.editions import LATEST_EDITION
from affidavit.contracts.summaries.traces import refs_of_trace
from affidavit.contracts.values.annotations.converter import unstructure
from affidavit.contracts.values.codec import decode, encode, is_large
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.values.placeholders import Withheld
from affidavit.contracts.vocabulary import Guarantee, Mode, Visibility
from affidavit.runtime.lineage import Lineages
from affidavit.runtime.modes import Strategy
from affidavit.runtime.reader import Found, Reader, record_of
from affidavit.storage.local.custody import ERASED


class Launcher:
    def __init__(self, system: System, reader: Reader) -> None:
        self._system = system
        self._reader = reader
        self._tenant = reader.tenant
        self._vault = system.settings.vault
        self._limits = system.settings.limits

    async def run(
        self,
        program: Program,
        inputs: Mapping[str, object],
        run_id: str | None,
        strategy: Strategy,
        *,
        wait: bool,
        edition: int = LATEST_EDITION,
    ) -> Record:
        values, notices = await self._read_artifacts(program, inputs)
        started, payloads = await aside(
            is_large(values), partial(self.started, program, values, strategy.mode, edition=edition)
        )
        if strategy.mode is Mode.UNSAFE:
            reason = self._vault.pack(detail_of(strategy.reason or ""))
            summary = f"UNSAFE: this run drops {', '.join(strategy.drops)}. The reason given:"
            notices, payloads = (
                (e.Warned("mode.unsafe", summary, reason.ref), *notices),
                (*payloads, reason),
            )
            budget = None if Guarantee.BUDGETS in strategy.drops else started.flow.budget
            started = evolve(
                started, drops=strategy.drops, flow=evolve(started.flow, budget=budget)
            )
        elif strategy.mode is Mode.DRY_RUN:
            summary = "This is a dry run: no tool was executed, and every result is simulated."
            notices = (e.Warned("mode.dry-run", summary), *notices)
            started = evolve(started, simulators=strategy.simulator_digests())
        try:
            return await self.start(
                program,
                started,
                payloads,
                run_id,
                wait=wait,
                preamble=notices,
                simulators=strategy.simulators,
            )
        except Refusal as refusal:
            # The same inputs have another digest under the rules that the run began with.
            # To look those up first would cost every named run a read of the store.
            is_conflict = refusal.code == "run.conflict"
            found = await self._reader.still_stored([run_id]) if is_conflict and run_id else []
            if not found or (theirs := record_of(found[0]).record.started.redaction) == edition:
                raise
        return await self.run(program, inputs, run_id, strategy, wait=wait, edition=theirs)

    async def resume(
        self, program: Program, run_id: str, *, wait: bool, unasked: bool = False
    ) -> Record:
        return await self._system.drive(
            lambda reply: m.Resume(
                tenant=self._tenant,
                run_id=self._reader.checked(run_id),
                reply=reply,
                program=program,
                context=callers_context(),
                wait=wait,
                unasked=unasked,
            ),
        )

    async def _read_artifacts(
        self, program: Program, inputs: Mapping[str, object]
    ) -> tuple[dict[str, object], tuple[e.Event, ...]]:
        """Inputs with each artifact read from the store, and a warning for any that is stale."""
        values, lineages = dict(inputs), Lineages(self._reader)
        notices: list[e.Event] = []
        for name, given in inputs.items():
            if not isinstance(given, ArtifactRecord):
                continue
            artifact = values[name] = await lineages.artifact(given.id, program.types[name])
            if isinstance(artifact.payload, Withheld):
                why = artifact.payload.reason
                raise Refusal("artifact.withheld", f"Artifact {given.id} is withheld ({why}).")
            notices += not_live(given.id, lineages.mode_of(given.id))
            if newer := (await lineages.revisions([given.id])).get(given.id):
                summary = f"Input {name!r} is stale: {given.id} was revised by {newer[-1]}."
                notices.append(e.Warned("input.stale", summary))
        return values, tuple(notices)

    async def fork(
        self,
        run_id: str,
        flow: Resolvable,
        inputs: Mapping[str, object],
        choices: Mapping[str, Sequence[str]],
    ) -> Record:
        """`inputs` replace those of the run."""
        parent, fork = await self._latest_of_line(run_id)
        lost, erased = await self._reader.custody(refs_of_trace(parent))
        if lost or erased:
            raise _unforkable(parent)
        values = {**await self.recorded_inputs(parent, checked_flow(flow).program()), **inputs}
        program = await resolve(flow, self._tenant, values, limits=self._limits)
        values, notices = await self._read_artifacts(program, values)
        started, payloads = self.started(program, values, Mode.LIVE, parent, inputs)
        grant = self._system.settings.grant
        if problems := authority_problems(
            program, tenant=self._tenant, mode=Mode.LIVE, grant=grant
        ):
            raise Refusal.of(problems)
        # Whatever can be refused is refused before the parent is sealed.
        inheritance(parent, fork, **choices)
        parent = await self._system.drive(
            lambda r: m.Cancel(
                tenant=self._tenant, run_id=parent.run_id, reply=r, order=Cancellation(None, fork)
            ),
        )
        if not parent.status.sealed:
            raise Refusal(
                "run.busy", f"Run {parent.run_id} has a write still executing. Try again."
            )
        inherited = inheritance(parent, fork, **choices)
        payloads += await self._inherited_payloads(parent, inherited.events)
        started = evolve(
            started,
            seed=parent.started.seed,
            parent=parent.run_id,
            first_run=parent.started.first_run or parent.run_id,
            repeats=inherited.repeats,
            children=inherited.children,
        )
        return await self.start(
            program, started, payloads, fork, preamble=(*notices, *inherited.events)
        )

    async def _inherited_payloads(
        self, parent: Record, events: Sequence[e.Event]
    ) -> tuple[Payload, ...]:
        """The fork brings its own copies, since the parent may be erased before it is on record."""
        refs = refs_in(dumps([unstructure(event) for event in events]).decode())
        stored = await self._reader.payloads(refs)
        if ERASED in stored.values():
            raise _unforkable(parent)
        return tuple(Payload(ref, data) for ref, data in stored.items())

    def started(
        self,
        program: Program,
        inputs: Mapping[str, object],
        mode: Mode,
        earlier: Record | None = None,
        replaced: Collection[str] = (),
        edition: int = LATEST_EDITION,
    ) -> tuple[e.RunStarted, tuple[Payload, ...]]:
        """Inputs taken over from an `earlier` run keep their sources, and stay as hidden."""
        edition = earlier.started.redaction if earlier else edition
        pack = self._vault.redactor.of_edition(edition).pack
        admission, payloads = admit(program, inputs, pack, self._limits)
        if earlier is not None:
            old = {i.name: i for i in earlier.started.flow.inputs if i.name not in replaced}
            admission = evolve(
                admission, inputs=tuple(_kept(i, old.get(i.name)) for i in admission.inputs)
            )
        origins = (self._vault.pack(dumps(encode(program.origin))),) if program.origin else ()
        origin = origins[0].ref if origins else None
        seed, backend = secrets.token_hex(16), self._system.loop.backend
        started = e.RunStarted(
            admission, mode, seed, origin, format=e.FORMAT, backend=backend, redaction=edition
        )
        return started, (*payloads, *origins)

    async def start(
        self,
        program: Program,
        started: e.RunStarted,
        payloads: tuple[Payload, ...],
        run_id: str | None,
        *,
        wait: bool = True,
        preamble: tuple[e.Event, ...] = (),
        source: Record | None = None,
        drift: tuple[str, ...] = (),
        observed: tuple[tuple[e.Event, int], ...] = (),
        simulators: Mapping[str, Any] = MappingProxyType({}),
    ) -> Record:
        system = self._system
        warnings = tuple(e.Warned("plan.warning", text) for text in program.plan.warnings)
        redactions = redaction_warnings("the run's inputs", payloads)
        citations = (e.Cited(given.source) for given in started.flow.inputs if given.source)
        if started.mode is Mode.OBSERVE:
            started = evolve(started, flow=evolve(started.flow, budget=None))
        return await system.drive(
            lambda reply: m.Start(
                tenant=self._tenant,
                run_id=run_id or self.new_id(),
                reply=reply,
                program=program,
                context=callers_context(),
                wait=wait,
                started=started,
                payloads=payloads,
                preamble=(*warnings, *redactions, *citations, *preamble),
                fresh_id=run_id is None,
                source=source,
                drift=drift,
                observed=observed,
                simulators=simulators,
            ),
        )

    def new_id(self) -> str:
        """Time first, since the database finds ids that grow together far faster."""
        return f"{self._system.settings.now_us() // 1000:011x}{secrets.token_hex(8)}"

    async def _latest_of_line(self, run_id: str) -> tuple[Record, str]:
        """The newest fork in a run's line, which knows of all its writes, and the next id."""
        stored = await self._reader.one(run_id)
        latest: Found = record_of(stored)
        if latest.record.started.mode is not Mode.LIVE:
            raise Refusal("run.conflict", f"Run {run_id} was not live, so it can't be forked.")
        first = latest.record.started.first_run or run_id
        if stored.backed_up:
            raise Refusal(
                "store.restored",
                f"This store is a backup, and run {run_id} may have gone on after it was made, so "
                "a fork could repeat a write. Once you know that it didn't, confirm the restore.",
            )
        number = 1
        while (stored := (await self._reader.stored([fork_id(first, number)]))[0]).entries:
            other = record_of(stored)
            if other.record.started.first_run == first:
                latest = other
            number += 1
        return latest.record, fork_id(first, number)

    async def recorded_inputs(self, record: Record, program: Program) -> dict[str, object]:
        """Those that the flow still takes."""
        taken = {port.name for port in program.plan.inputs}
        refs = {i.name: i.value for i in record.started.flow.inputs if i.name in taken}
        payloads = await self._reader.payloads(refs.values())
        return {name: decode(loads(payloads[r]), program.types[name]) for name, r in refs.items()}


def _unforkable(parent: Record) -> Refusal:
    message = f"Run {parent.run_id} has payloads that are lost or erased, so can't be forked."
    return Refusal("payload.missing", message)


def _kept(given: e.Input, old: e.Input | None) -> e.Input:
    if old is None:
        return given
    visibility = Visibility.narrowest(given.visibility, old.visibility)
    return evolve(given, source=old.source, visibility=visibility)
