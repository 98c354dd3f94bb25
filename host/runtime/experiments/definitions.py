"""An experiment's own record: what it tries on which runs, and who is running it."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime

import anyio
from attrs import evolve, fields, frozen

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.system import System
from affidavit.contracts.limits import checked_count
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import structure, unstructure
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.runtime import launcher
from affidavit.runtime.experiments.samples import Stored
from affidavit.runtime.reader import Reader, Statuses, selection
from affidavit.runtime.replays import among, sealed_statuses
from affidavit.storage.protocols import ERASED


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
        sealed = sealed_statuses("a status to try again", self.status)
        found: list[str] = []
        for name in names if self.name is None else [self.name]:
            wanted = selection(sealed, name, None, self.since, self.until, labels=self.labels)
            modes = Mode.LIVE.value, Mode.OBSERVE.value
            limit = self.limit if self.run_ids is None else None
            found += await reader.ids(evolve(wanted, modes=modes), limit=limit)
        return tuple(among(found, self.run_ids)[: self.limit])


async def record_definition(
    system: System, tenant: str, name: str, definition: Definition, program: Program
) -> None:
    started, kept = launcher.first_event(system, system.redactor(), program, {}, Mode.EXPERIMENT)
    payload = system.redactor().pack(dumps(unstructure(definition)))
    events = (
        e.ExperimentDefined(payload.ref),
        e.RunFinalized(),
        e.RunSealed(Status.NON_CERTIFIABLE, started.flow.policy),
    )
    await system.drive(m.AppendRecord(tenant, name, started, events, (*kept, payload), Reply()))


@asynccontextmanager
async def owning(system: System, reader: Reader, name: str) -> AsyncIterator[sm.Stored]:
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


async def stored_definition(reader: Reader, name: str) -> Definition:
    try:
        noted = Stored.of(await reader.stored_run(name)).fold.noted
    except Refusal as refusal:
        if refusal.code != "run.unknown":
            raise
        raise Refusal(
            refusal.code, f"Tenant {reader.tenant!r} has no experiment {name!r}."
        ) from None
    defined = next((event for event in noted if isinstance(event, e.ExperimentDefined)), None)
    if defined is None:
        raise Refusal("run.conflict", f"{name!r} is the id of a run, and not of an experiment.")
    if (data := (await reader.payloads([defined.definition]))[defined.definition]) == ERASED:
        raise Refusal("payload.missing", f"Experiment {name} has been erased. Start another.")
    definition: Definition = structure(loads(data), Definition)
    return definition


def check_same(name: str, was: Definition, now: Definition) -> None:
    options = (field.name for field in fields(Definition) if field.name != "run_ids")
    if other := [option for option in options if getattr(was, option) != getattr(now, option)]:
        raise Refusal(
            "run.conflict",
            f"Experiment {name} exists, and differs in its {' and '.join(other)}. Go on with it as "
            "it began, or give this one another id.",
        )
