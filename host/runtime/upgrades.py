"""Moving open runs to new code: a trial on a copy of each run, and then one commit."""

import secrets
from collections.abc import Iterable, Iterator
from functools import partial

from attrs import evolve

from affidavit.actors.executors.call_site import callers_context
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.redaction import public_name
from affidavit.actors.resolution import resolve
from affidavit.actors.system import System
from affidavit.contracts.names import CHILD_MARK, ROOT, join
from affidavit.contracts.payloads import Payload, Ref, read_detail
from affidavit.contracts.plans.authority import authority_problems
from affidavit.contracts.plans.changes import plan_changes
from affidavit.contracts.plans.plan import policy_fingerprint, read_plan
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import fold_run, read_events
from affidavit.contracts.record.state import Record
from affidavit.contracts.record.undos import undoes_all
from affidavit.contracts.refusals import Refusal, running_run
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.values.codec import read
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.verdicts.comparison.replays import UPGRADED
from affidavit.contracts.vocabulary import Mode, Status, Visibility
from affidavit.flows.flow import Flow
from affidavit.runtime import launcher, sessions
from affidavit.runtime.reader import Reader, selection
from affidavit.runtime.replays import for_each
from affidavit.storage.protocols import ERASED

_AT_ONCE = 16
_TRIES = 3
_MODES = (Mode.LIVE, Mode.UNSAFE)
_OPEN = (Status.RUNNING, Status.WAITING, Status.INTERRUPTED)
_CONCERN_EVERY_RUN = ("runtime.", "store.")


async def upgrade(
    system: System,
    reader: Reader,
    flow: Flow,
    by: str,
    run_ids: Iterable[str] | None,
    *,
    check: bool,
) -> dict[str, Refusal | None]:
    by = public_name(system.redactor(), "the name of who upgrades", by)
    program = await resolve(flow, reader.tenant, None, limits=system.settings.limits)
    upgrader = _Upgrader(system, reader, flow, program, by, check=check)
    outcomes: dict[str, Refusal | None] = dict.fromkeys(await _chosen(reader, flow.name, run_ids))

    async def upgrade_one(run_id: str) -> None:
        try:
            await upgrader.upgrade(run_id)
        except Refusal as refusal:
            if refusal.code.startswith(_CONCERN_EVERY_RUN):
                raise
            # A copy, since a traceback would keep each refused run's record in memory.
            outcomes[run_id] = Refusal(refusal.code, refusal.message, refusal.problems)

    await for_each(list(outcomes), upgrade_one, _AT_ONCE)
    return outcomes


async def _chosen(reader: Reader, name: str, run_ids: Iterable[str] | None) -> Iterable[str]:
    if run_ids is None:
        wanted = selection(_OPEN, name, None, None, None)
        return await reader.ids(evolve(wanted, modes=tuple(map(str, _MODES))), limit=None)
    if not isinstance(run_ids, Iterable):
        raise Refusal("option.invalid", f"run_ids is a list of ids, not {run_ids!r:.80}.")
    return map(reader.checked_id, [run_ids] if isinstance(run_ids, str) else run_ids)


class _Upgrader:
    def __init__(
        self, system: System, reader: Reader, flow: Flow, program: Program, by: str, *, check: bool
    ) -> None:
        self._system, self._reader = system, reader
        self._flow, self._program, self._by, self._check = flow, program, by, check

    async def upgrade(self, run_id: str) -> None:
        """A run that is answered or resumed during its trial is tried again, as it is then."""
        for _ in range(_TRIES):
            try:
                return await self._try(self._reader.checked_id(run_id))
            except m.Outdated:
                continue
        raise Refusal("run.busy", f"Run {run_id} kept changing while it was checked. Try again.")

    async def _try(self, run_id: str) -> None:
        system, tenant = self._system, self._reader.tenant
        stored = await self._reader.stored_run(run_id)
        events = read_events(stored.entries)
        record = fold_run(tenant, run_id, events).freeze()
        await self._pass_gates(record, is_live=stored.live)
        edition = record.started.redaction
        packed = system.packed_plans.of(self._program, system.redactor(), edition)
        plans = dict(await self._reader.payloads(record.plans))
        if ERASED in plans.values():
            raise Refusal("payload.missing", f"The plan of run {run_id} was erased.")
        await self._check_outputs(record, plans, ROOT, self._program)
        manifest = self._program.plan.manifest
        tried: m.Tried = await system.ask(
            system.inboxes.planner,
            partial(
                m.TryUpgrade,
                key=(tenant, f"{run_id}{CHILD_MARK}{secrets.token_hex(8)}"),
                events=events,
                program=self._program,
                admission=evolve(
                    record.started.flow,
                    fingerprint=self._program.plan.fingerprint,
                    plan=packed.plan.ref,
                    policy=policy_fingerprint(manifest.policy),
                    budget=manifest.budget,
                ),
                origin=packed.origin.ref if packed.origin else None,
                payloads=(
                    *(Payload(ref, data) for ref, data in plans.items()),
                    *filter(None, (packed.plan, packed.origin)),
                ),
                by=self._by,
                context=callers_context(),
                withheld=stored.withheld,
            ),
        )
        payloads = {payload.ref: payload.data for payload in tried.payloads}
        for path, child in tried.children:
            await self._check_outputs(record, plans, path, child)
        if tried.refusal is not None:
            raise _refusal(run_id, tried.refusal, payloads)
        if tried.events and not self._check:
            described, changes = self._described(record, tried.events, payloads)
            after = await self._keep_items(record, len(events), described)
            rest = tuple(event for event in described if not isinstance(event, e.SessionRead))
            await self._commit(record, after, rest, (*tried.payloads, changes))

    async def _keep_items(self, record: Record, after: int, tried: tuple[e.Event, ...]) -> int:
        """Record which items the trial read, and give the run's number of events with that.

        No erasure knew of the trial, so only now can it be seen for good that they are all there.
        """
        reads = tuple(event for event in tried if isinstance(event, e.SessionRead))
        if not reads:
            return after
        # After a crash, any other event would charge the run for its downtime.
        pause = e.RunPaused(Status.INTERRUPTED, crashed=True)
        crashed = [pause] if record.status is Status.RUNNING else []
        await self._commit(record, after, (*crashed, *reads), ())
        if not await sessions.are_still_there(self._system, record.tenant, reads):
            raise m.Outdated("run.busy", f"Items that run {record.run_id} read have been erased.")
        return after + len(crashed) + len(reads)

    async def _commit(
        self, record: Record, after: int, events: tuple[e.Event, ...], payloads: tuple[Payload, ...]
    ) -> None:
        await self._system.drive(
            m.Upgrade(
                tenant=record.tenant,
                run_id=record.run_id,
                reply=Reply(),
                after=after,
                events=events,
                payloads=payloads,
            )
        )

    async def _pass_gates(self, record: Record, *, is_live: bool) -> None:
        run_id, started, program = record.run_id, record.started, self._program
        if record.status.sealed:
            raise Refusal("run.sealed", f"Run {run_id} has ended, and needs no upgrade.")
        if started.flow.name != self._flow.name or started.mode not in _MODES:
            raise Refusal(
                "run.conflict",
                f"Run {run_id} is a {started.mode} run of flow {started.flow.name!r}. Only live "
                f"and unsafe runs of {self._flow.name!r} can be upgraded to this flow.",
            )
        if is_live:
            raise running_run(run_id)
        stop = record.flows[ROOT].stop
        if stop is not None and not (undoes_all(stop) and record.undos.standing):
            raise _refused(run_id, "It has been stopped, and only waits to be sealed")
        grant, tenant = self._system.settings.grant, record.tenant
        inputs = await launcher.recorded_inputs(self._reader, record, program)
        problems = self._flow.problems(tenant, inputs)
        problems += authority_problems(program, tenant=tenant, mode=started.mode, grant=grant)
        if problems:
            raise Refusal.of(problems)

    async def _check_outputs(
        self, record: Record, plans: dict[Ref, bytes], path: str, program: Program
    ) -> None:
        """A finished step stands, so its output must fit what the new plan says that it gives."""
        old, new = read_plan(plans[record.flows[path].admission.plan]), program.plan
        declared = {spec.id: spec.returns for spec in old.manifest.steps}
        for spec in new.manifest.steps:
            state = record.steps.get(join(path, spec.id))
            if state is None or state.output is None or declared.get(spec.id) == spec.returns:
                continue
            data = (await self._reader.payloads([state.output]))[state.output]
            value = read(data, program.types[spec.id])
            if misfit := mismatch(value, program.steps[spec.id].returns):
                said = misfit if state.started.visibility == Visibility.OPERATOR else "(withheld)"
                step = repr(spec.id) + (f" of child flow {new.manifest.name!r}" if path else "")
                why = f"The output of step {step} doesn't fit its new annotation: {said}"
                raise _refused(record.run_id, why)

    def _described(
        self, record: Record, events: tuple[e.Event, ...], plans: dict[Ref, bytes]
    ) -> tuple[tuple[e.Event, ...], Payload]:
        """The trial's events, with the plans' diff and a warning that shows it on the run."""
        lines = [*_plan_lines(record, events, plans), *_ended_children(record)]
        if paired := sum(len(each.pairs) for each in events if isinstance(each, e.CallsMatched)):
            lines.append(f"model calls that changed, and keep their replies: {paired}")
        diff = self._system.redactor().pack(detail_of("; ".join(dict.fromkeys(lines))))
        old, new = record.started.flow.fingerprint, self._program.plan.fingerprint
        summary = f"{self._by!r} upgraded the run " + (
            f"to new code, still under plan {new[:12]}."
            if old == new
            else f"from plan {old[:12]} to {new[:12]}."
        )
        described = (
            evolve(event, changes=diff.ref) if isinstance(event, e.FlowUpgraded) else event
            for event in events[:-1]
        )
        return (*described, e.Warned(UPGRADED, summary, diff.ref), events[-1]), diff


def _plan_lines(
    record: Record, events: tuple[e.Event, ...], plans: dict[Ref, bytes]
) -> Iterator[str]:
    for event in events:
        if isinstance(event, e.FlowUpgraded):
            flow, now = record.flows[event.flow], event.admission
            aside = " (not applied, since it has ended)" if flow.status else ""
            place = f"child flow {now.name!r}{aside}: " if event.flow else ""
            old, new = read_plan(plans[flow.admission.plan]), read_plan(plans[now.plan])
            yield from (place + change for change in plan_changes(old, new))


def _ended_children(record: Record) -> Iterator[str]:
    """Under a step or tool that has ended, no trial sees a child's new plan, so all are named."""
    for path, flow in record.flows.items():
        if path != ROOT and flow.status is not None:
            name, plan = flow.admission.name, flow.admission.fingerprint[:12]
            yield f"child flow {name!r} has ended, and stays under plan {plan} and its checks"


def _refusal(run_id: str, stop: e.Stop, payloads: dict[Ref, bytes]) -> Refusal:
    detail = (
        read_detail(payloads, stop.detail, stop.visibility) if stop.detail in payloads else None
    )
    if stop.code == "resume.diverged":
        return _refused(run_id, detail or stop.summary)
    why = f"{stop.summary}: {detail}" if detail else stop.summary
    return _refused(run_id, why) if stop.code == "upgrade.refused" else Refusal(stop.code, why)


def _refused(run_id: str, why: str) -> Refusal:
    return Refusal(
        "upgrade.refused",
        f"Run {run_id} can't be upgraded. {why.rstrip('.')}. It is left as it was: finish it with "
        "the old code, or fork it.",
    )
