"""Reading runs back from the store."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice

from attrs import frozen

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.offload import are_large, aside
from affidavit.actors.system import System
from affidavit.contracts.names import CHILD_MARK, ROOT
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.entries import fold_run, read_events
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal, unknown_run
from affidavit.contracts.results import Run
from affidavit.contracts.summaries.listings import (
    LARGEST_LISTED_BYTES,
    Activity,
    Count,
    Counted,
    Selection,
    activity_of,
    listed_text,
    period_us,
    text_refs,
    unread_text,
)
from affidavit.contracts.summaries.runs import child_id, refs_of_run, run_of, untrusted_run
from affidavit.contracts.summaries.traces import refs_of_trace
from affidavit.contracts.vocabulary import Status
from affidavit.storage.local.custody import ERASED
from affidavit.storage.local.tables.erasures import archived_run

_PAGE = 500
_PAYLOAD_PAGE = 200
_SMALL_BYTES = 512


@frozen
class Found:
    record: Record
    live: bool
    flow: str = ROOT


def record_of(stored: sm.Stored, flow_id: str | None = None) -> Found:
    """Refuses a record whose chain is broken. `flow_id` is the id of a child flow in it."""
    first = stored.entries[0]
    fold = fold_run(first.tenant, first.run_id, read_events(stored.entries))
    if flow_id is None:
        return Found(fold.freeze(), stored.live)
    for path in fold.flows:
        if path and child_id(first.run_id, path) == flow_id:
            return Found(fold.freeze(path), stored.live, path)
    raise unknown_run(flow_id, first.tenant)


def lost_payload(ref: Ref) -> Refusal:
    return Refusal("payload.corrupt", f"Payload {ref} is missing or corrupt. Audit the store.")


class Reader:
    """One tenant's view of the store. All that it gives is durable."""

    def __init__(self, system: System, tenant: str) -> None:
        self._system = system
        self._store = system.inboxes.store
        self.tenant = tenant

    def checked(self, run_id: str) -> str:
        if not (isinstance(run_id, str) and run_id.isprintable()):
            raise unknown_run(run_id, self.tenant)
        return run_id

    async def stored(self, run_ids: Sequence[str]) -> tuple[sm.Stored, ...]:
        return await self._system.ask(
            self._store, lambda r: sm.Read(self.tenant, tuple(run_ids), r)
        )

    async def still_stored(self, run_ids: Sequence[str]) -> list[sm.Stored]:
        """Of runs that were listed or cited. An archive may have dropped some since."""
        return [stored for stored in await self.stored(run_ids) if stored.entries]

    async def one(self, run_id: str) -> sm.Stored:
        if not (stored := (await self.stored([self.checked(run_id)]))[0]).entries:
            raise archived_run(run_id) if stored.dropped else unknown_run(run_id, self.tenant)
        return stored

    async def find(self, run_id: str) -> Found:
        """A run, or a child flow within one."""
        owner, mark, _ = str(run_id).partition(CHILD_MARK)
        return record_of(await self.one(owner), run_id if mark else None)

    async def watch(self, run_id: str, after_seq: int) -> sm.Stored:
        return await self._system.ask(
            self._store, lambda r: sm.Watch(self.tenant, run_id, after_seq, r)
        )

    async def payloads(
        self, refs: Iterable[Ref], *, from_disk: bool = False
    ) -> Mapping[Ref, bytes]:
        """`from_disk` passes by the cache, and leaves out what is lost instead of refusing."""
        wanted = frozenset(refs)
        if not wanted:
            return {}
        return await self._system.ask(
            self._store,
            lambda r: sm.Fetch(self.tenant, wanted, r, from_disk, mark_erased=True),
        )

    async def checked_payloads(self, refs: Collection[Ref]) -> Mapping[Ref, bytes]:
        """As they are on disk now."""
        payloads = await self.payloads(refs, from_disk=True)
        if lost := set(refs) - payloads.keys():
            raise lost_payload(min(lost))
        return payloads

    async def custody(self, refs: Iterable[Ref]) -> tuple[list[Ref], list[Ref]]:
        """Those that are missing or corrupt, and those that were erased. It holds few at a time."""
        wanted, lost, erased = list(dict.fromkeys(refs)), [], []
        remaining, count = iter(wanted), _PAYLOAD_PAGE
        while page := list(islice(remaining, count)):
            found = await self.payloads(page, from_disk=True)
            are_small = sum(map(len, found.values())) < _SMALL_BYTES * len(page)
            count = _PAYLOAD_PAGE * (5 if are_small else 1)
            lost += [ref for ref in page if ref not in found]
            erased += [ref for ref in page if found.get(ref) == ERASED]
        return lost, erased

    async def confirm(self, record: Record) -> None:
        """Refuse to call a stored run accepted unless all its payloads are in custody."""
        if record.status is Status.ACCEPTED and (
            lost := (await self.custody(refs_of_trace(record)))[0]
        ):
            raise lost_payload(lost[0])

    async def citing_runs(self, artifact_ids: Iterable[str]) -> list[str]:
        ask = partial(sm.Citers, self.tenant, tuple(artifact_ids))
        return list(await self._system.ask(self._store, ask))

    async def run(self, found: Found, program: Program | None = None) -> Run:
        record, flow = found.record, found.flow
        payloads = await self.payloads(refs_of_run(record, flow))
        types = program.types if program else None
        run = partial(run_of, record, payloads, flow=flow, types=types, live=found.live)
        return await aside(are_large(payloads.values()), run)

    async def in_hand(self, record: Record, program: Program | None = None) -> Run:
        """A record that the planner has just given, so that if it says running, it is."""
        return await self.run(Found(record, live=True), program)

    async def runs(self, run_ids: Sequence[str]) -> list[Run]:
        """A run that was tampered with is listed as such, and doesn't hide the others."""
        runs = []
        for start in range(0, len(run_ids), _PAGE):
            listed = await self.still_stored(run_ids[start : start + _PAGE])
            page = [(stored, _intact(stored)) for stored in listed]
            payloads = await self._listed([f.record for _, f in page if isinstance(f, Found)])
            for stored, found in page:
                if isinstance(found, Refusal):
                    runs.append(untrusted_run(stored.entries[0], found))
                elif lost := refs_of_run(found.record) - payloads.keys():
                    runs.append(untrusted_run(stored.entries[0], lost_payload(min(lost))))
                else:
                    runs.append(run_of(found.record, payloads, live=found.live))
        return runs

    async def _listed(self, records: Sequence[Record]) -> dict[Ref, bytes]:
        """Their payloads, with no text at more than its bound. One far past that isn't read."""
        refs = {ref for record in records for ref in refs_of_run(record)}
        texts = refs & text_refs(records)
        ask = partial(sm.FindLarge, self.tenant, tuple(texts), LARGEST_LISTED_BYTES)
        large = dict(await self._system.ask(self._store, ask)) if texts else {}
        payloads = dict(await self.payloads(refs - large.keys(), from_disk=True))
        payloads |= {ref: listed_text(payloads[ref]) for ref in texts & payloads.keys()}
        return payloads | {ref: unread_text(size) for ref, size in large.items()}

    async def ids(
        self, selection: Selection, *, before: str | None = None, limit: int | None = None
    ) -> tuple[str, ...]:
        ask = partial(sm.ListRuns, tenant=self.tenant, selection=selection)
        return await self._system.ask(
            self._store, lambda reply: ask(reply=reply, before=before, limit=limit)
        )

    async def replay_ids(self, run_id: str) -> tuple[str, ...]:
        return await self._system.ask(self._store, partial(sm.ListReplays, self.tenant, run_id))

    async def activity(self, selection: Selection) -> Activity:
        counts: list[Count] = []
        times: list[int] = []
        position: int | None = 0
        while position is not None:
            ask = partial(sm.CountRuns, self.tenant, selection, position)
            counted: Counted = await self._system.ask(self._store, ask)
            counts += counted.counts
            times += counted.times_us
            position = counted.position
        return activity_of(counts, period_us(max(times, default=0) - min(times, default=0)))


def _intact(stored: sm.Stored) -> Found | Refusal:
    try:
        return record_of(stored)
    except Refusal as refusal:
        return refusal
