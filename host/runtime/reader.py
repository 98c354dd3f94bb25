"""Reading runs back from the store."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TypeAlias

from attrs import evolve, frozen

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.offload import are_large, offload
from affidavit.actors.resolution import checked_flow
from affidavit.actors.system import System
from affidavit.contracts.labels import checked_labels
from affidavit.contracts.limits import microseconds
from affidavit.contracts.names import CHILD_MARK, ROOT, as_printed, checked_name
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.manifest import chosen
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.chain import fold_run, read_events
from affidavit.contracts.record.state import Record
from affidavit.contracts.record.undos import UndoRecord
from affidavit.contracts.refusals import Refusal, archived_run, unknown_run
from affidavit.contracts.results import Run, Trace
from affidavit.contracts.summaries.listings import (
    LARGEST_LISTED_BYTES,
    Activity,
    Names,
    Selection,
    activity_of,
    listed_text,
    text_refs,
    unread_text,
)
from affidavit.contracts.summaries.runs import child_id, refs_of_run, run_of, untrusted_run
from affidavit.contracts.summaries.traces import refs_of_trace, refs_to_show, trace_of
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.flows.flow import Flow
from affidavit.flows.tools import one_or_several
from affidavit.storage.protocols import ERASED, Queries

_PAGE = 500
_PAYLOAD_PAGE = 200
_SMALL_BYTES = 512


Statuses: TypeAlias = Status | str | Iterable[Status | str] | None


def selection(
    status: Statuses,
    flow: str | None,
    mode: Mode | str | None,
    since: datetime | None,
    until: datetime | None,
    session: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Selection:
    """Check the options that choose among runs."""
    statuses = one_or_several(status) if status else ()
    return Selection(
        statuses=tuple(chosen("a status", name, Status).value for name in statuses),
        flow=flow and checked_name("a flow's name", as_printed(flow)),
        session=None if session is None else checked_name("a session", session),
        labels=checked_labels(labels),
        modes=() if mode is None else (chosen("a mode", mode, Mode).value,),
        since_us=None if since is None else microseconds("since", since),
        until_us=None if until is None else microseconds("until", until),
    )


@frozen
class FoldedRun:
    """A run's state as folded from the store, and the path of the flow in it that is meant."""

    record: Record
    live: bool
    flow: str = ROOT


def folded(stored: sm.Stored, flow_id: str | None = None) -> FoldedRun:
    """Fold a run's entries, or refuse if their chain is broken. `flow_id` names a child flow."""
    first = stored.entries[0]
    fold = fold_run(first.tenant, first.run_id, read_events(stored.entries))
    if flow_id is None:
        return FoldedRun(fold.freeze(), stored.live)
    for path in fold.flows:
        if path and child_id(first.run_id, path) == flow_id:
            undos = UndoRecord(undone=fold.undos.undone if fold.undos else {})
            return FoldedRun(evolve(fold.freeze(path), undos=undos), stored.live, path)
    raise unknown_run(flow_id, first.tenant)


def lost_payload(ref: Ref) -> Refusal:
    return Refusal("payload.corrupt", f"Payload {ref} is missing or corrupt. Audit the store.")


class Reader:
    """One tenant's view of the store. All that it gives is durable."""

    __slots__ = ("_system", "tenant")

    def __init__(self, system: System, tenant: str) -> None:
        self._system = system
        self.tenant = tenant

    def checked_id(self, run_id: str) -> str:
        """The id, unless it is of a kind that no run can have."""
        if not (isinstance(run_id, str) and run_id.isprintable()):
            raise unknown_run(run_id, self.tenant)
        return str.__str__(run_id)  # Not an enum's member, which prints as another text.

    async def stored_runs(self, run_ids: Sequence[str]) -> tuple[sm.Stored, ...]:
        """The entries of each run, which are none for an unknown one."""
        return await self._system.ask_store(lambda r: sm.Read(self.tenant, tuple(run_ids), r))

    async def still_stored(self, run_ids: Sequence[str]) -> list[sm.Stored]:
        """The entries of runs that were listed or cited, less those dropped to an archive since."""
        return [stored for stored in await self.stored_runs(run_ids) if stored.entries]

    async def stored_run(self, run_id: str) -> sm.Stored:
        """A run's entries, or a refusal if it is unknown or archived."""
        if not (stored := (await self.stored_runs([self.checked_id(run_id)]))[0]).entries:
            raise archived_run(run_id) if stored.dropped else unknown_run(run_id, self.tenant)
        return stored

    async def record(self, run_id: str) -> Record:
        return folded(await self.stored_run(run_id)).record

    async def find(self, run_id: str) -> FoldedRun:
        """A run, or a child flow within one."""
        run_id = self.checked_id(run_id if isinstance(run_id, str) else str(run_id))
        owner, mark, _ = run_id.partition(CHILD_MARK)
        return folded(await self.stored_run(owner), run_id if mark else None)

    async def watch(self, run_id: str, after_seq: int) -> sm.Stored:
        """Wait for a run's entries after `after_seq`, or for it to stop running."""
        return await self._system.ask_store(lambda r: sm.Watch(self.tenant, run_id, after_seq, r))

    async def payloads(
        self, refs: Iterable[Ref], *, from_disk: bool = False
    ) -> Mapping[Ref, bytes]:
        """With `from_disk`, skip the cache, and leave out what is lost instead of refusing."""
        wanted = frozenset(refs)
        if not wanted:
            return {}
        return await self._system.ask_store(
            lambda r: sm.Fetch(self.tenant, wanted, r, from_disk, mark_erased=True),
        )

    async def checked_payloads(self, refs: Collection[Ref]) -> Mapping[Ref, bytes]:
        """Payloads as they are on disk now, or a refusal if one is lost."""
        payloads = await self.payloads(refs, from_disk=True)
        if lost := set(refs) - payloads.keys():
            raise lost_payload(min(lost))
        return payloads

    async def lost_and_erased(self, refs: Iterable[Ref]) -> tuple[list[Ref], list[Ref]]:
        """The payloads that are missing or corrupt, and the erased. It reads few at a time."""
        wanted, lost, erased = list(dict.fromkeys(refs)), [], []
        remaining, count = iter(wanted), _PAYLOAD_PAGE
        while page := list(islice(remaining, count)):
            found = await self.payloads(page, from_disk=True)
            are_small = sum(map(len, found.values())) < _SMALL_BYTES * len(page)
            count = _PAYLOAD_PAGE * (5 if are_small else 1)
            lost += [ref for ref in page if ref not in found]
            erased += [ref for ref in page if found.get(ref) == ERASED]
        return lost, erased

    def gaps(self, run_id: str) -> Sequence[str]:
        """What a replay of the run needs, and a copy of it came without. A store lacks nothing."""
        return ()

    async def check_payloads(self, record: Record) -> None:
        """Refuse to report a stored run as accepted if one of its payloads is lost."""
        if record.status is Status.ACCEPTED and (
            lost := (await self.lost_and_erased(refs_of_trace(record)))[0]
        ):
            raise lost_payload(lost[0])

    async def citing_runs(self, artifact_ids: Iterable[str]) -> list[str]:
        return list(await self._system.query(Queries.citing_runs, self.tenant, tuple(artifact_ids)))

    async def run(self, run_id: str, flow: Flow | None) -> Run:
        found = await self.find(run_id)
        if not found.flow:
            await self.check_payloads(found.record)
        return await self.summary(found, checked_flow(flow).program() if flow else None)

    async def trace(self, run_id: str) -> Trace:
        found = await self.find(run_id)
        payloads = await self.payloads(refs_to_show(found.record, found.flow))
        trace = partial(trace_of, found.record, payloads, flow=found.flow, live=found.live)
        return await offload(are_large(payloads.values()), trace)

    async def full_id(self, text: str) -> str:
        """The id that `text` stands for: itself, the only one that it begins, or `last`."""
        if CHILD_MARK in self.checked_id(text):
            return text
        if (stored := (await self.stored_runs([text]))[0]).entries or stored.dropped:
            return text
        if text == "last":
            matches = await self.ids(Selection(), limit=1)
        else:
            begun = Selection(prefix=text, modes=tuple(mode.value for mode in Mode))
            matches = await self.ids(begun, limit=6) if text else ()
        if not matches:
            missing = "no runs yet" if text == "last" else f"no run whose id begins with {text!r}"
            raise Refusal("run.unknown", f"Tenant {self.tenant!r} has {missing}.")
        if len(matches) > 1:
            listed = ", ".join(matches[:5]) + (" and more" if len(matches) > 5 else "")
            raise Refusal(
                "run.ambiguous", f"{text!r} begins several ids: {listed}. Give more of it."
            )
        return matches[0]

    async def summary(
        self,
        found: FoldedRun,
        program: Program | None = None,
        at_hand: Mapping[Ref, bytes] | None = None,
    ) -> Run:
        record, flow = found.record, found.flow
        refs = refs_of_run(record, flow)
        payloads = at_hand if at_hand and refs <= at_hand.keys() else await self.payloads(refs)
        types = program.types if program else None
        run = partial(run_of, record, payloads, flow=flow, types=types, live=found.live)
        return await offload(are_large(payloads.values()), run)

    async def current_run(
        self,
        record: Record,
        program: Program | None = None,
        at_hand: Mapping[Ref, bytes] | None = None,
    ) -> Run:
        """The `Run` of a record that the planner has just given: if it says running, it is.

        `at_hand` are the payloads that came with it.
        """
        return await self.summary(FoldedRun(record, live=True), program, at_hand)

    async def runs(self, run_ids: Sequence[str]) -> list[Run]:
        """A run that was tampered with is listed as such, and doesn't hide the others."""
        runs = []
        for start in range(0, len(run_ids), _PAGE):
            listed = await self.still_stored(run_ids[start : start + _PAGE])
            page = [(stored, _intact(stored)) for stored in listed]
            payloads = await self._listed([f.record for _, f in page if isinstance(f, FoldedRun)])
            for stored, found in page:
                if isinstance(found, Refusal):
                    runs.append(untrusted_run(stored.entries[0], found))
                elif lost := refs_of_run(found.record) - payloads.keys():
                    runs.append(untrusted_run(stored.entries[0], lost_payload(min(lost))))
                else:
                    runs.append(run_of(found.record, payloads, live=found.live))
        return runs

    async def _listed(self, records: Sequence[Record]) -> dict[Ref, bytes]:
        """The payloads for a listing, with long texts cut. A very long one isn't read at all."""
        refs = {ref for record in records for ref in refs_of_run(record)}
        texts = refs & text_refs(records)
        wanted = self.tenant, tuple(texts), LARGEST_LISTED_BYTES
        large = dict(await self._system.query(Queries.larger_than, *wanted)) if texts else {}
        payloads = dict(await self.payloads(refs - large.keys(), from_disk=True))
        payloads |= {ref: listed_text(payloads[ref]) for ref in texts & payloads.keys()}
        return payloads | {ref: unread_text(size) for ref, size in large.items()}

    async def ids(
        self, selection: Selection, *, before: str | None = None, limit: int | None = None
    ) -> tuple[str, ...]:
        ask = partial(sm.ListRuns, tenant=self.tenant, selection=selection)
        return await self._system.ask_store(
            lambda reply: ask(reply=reply, before=before, limit=limit)
        )

    async def replay_ids(self, run_id: str) -> tuple[str, ...]:
        return await self._system.query(Queries.replay_ids, self.tenant, run_id)

    async def activity(self, selection: Selection) -> Activity:
        ask = partial(sm.CountRuns, self.tenant, selection=selection)
        return activity_of(await self._system.ask_store(ask))

    async def names(self) -> Names:
        return await self._system.query(Queries.names, self.tenant)


def _intact(stored: sm.Stored) -> FoldedRun | Refusal:
    try:
        return folded(stored)
    except Refusal as refusal:
        return refusal
