"""Holding calls to their tenants' quotas, as the store actor gathers their intents."""

from collections.abc import Awaitable, Callable, Collection, Container, Sequence
from functools import partial
from typing import Any

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.store.quota_lines import QuotaLines, gauges
from affidavit.actors.store.quota_queue import QuotaQueue
from affidavit.contracts.names import RunKey
from affidavit.contracts.quotas.rules import gravest, period_around, room_left, shortage_in
from affidavit.contracts.quotas.tally import KINDS, NOTHING, Intent, Meter, Tally
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.storage.fleet import Ceilings
from affidavit.storage.protocols import ParkedSelection, Quotas

MOST_KEPT = 20_000
"""Meters, and runs, beyond those of the calls in flight."""
_INTENT, _STARTED, _SEALED = e.CallIntent.kind, e.RunStarted.kind, e.RunSealed.kind
_OTHER_KINDS = KINDS - {_INTENT, _STARTED}


class QuotaKeeper:
    """A tally of the meters that were touched since the store's own was last brought up to date.

    The store has every other meter right, so a miss is one look-up, and waits for no flush.
    """

    def __init__(
        self,
        store: Quotas,
        live: Container[RunKey],
        call: Callable[[Callable[[], Any]], Awaitable[Any]],
        write: Callable[[], Awaitable[None]],
    ) -> None:
        """`call` runs work on the store's thread, and `write` writes what was gathered."""
        self._store, self._live, self._call, self._write = store, live, call, write
        self.tally = Tally()
        self.needs_tick = False
        self._queue = QuotaQueue()
        self._lines = QuotaLines()
        self._was_loaded = False
        self._must_advance = False
        self._most_kept = MOST_KEPT
        self._intents: dict[tuple[str, str, int], Intent] = {}
        """Those of the commit that was last prepared."""

    async def load(self) -> None:
        await self._read_state(set())
        self._start_anew()

    async def _read_state(self, meters: set[Meter]) -> None:
        await self._write()
        before, tally = self.tally, Tally(*await self._call(self._store.quota_state))
        self.tally = tally
        charges = [charge for of_run in tally.charges.values() for charge in of_run.values()]
        charged = {meter for each in charges for meter in tally.meters_of(each)}
        await self._load_meters(charged | meters if tally.quotas == before.quotas else charged)
        self._most_kept = MOST_KEPT + len(tally.use)
        self._abandon_stopped()
        self._must_advance = True

    def _abandon_stopped(self) -> None:
        for key in self.tally.charges:
            if key not in self._live:
                self.tally.abandon(key)

    def _start_anew(self) -> None:
        self._queue.follow_change(self.tally)
        self._lines.forget_meters()
        self._was_loaded = bool(self.tally.quotas)

    async def prepare(self, entries: Sequence[Entry]) -> None:
        """Read what `note` will need for a commit's entries, so that it needn't wait."""
        if max(len(self.tally.use), len(self.tally.runs)) > self._most_kept:
            await self.load()
        tally, missing = self.tally, set[Meter]()
        intents = self._intents = {}
        for entry in entries:
            if entry.kind == _STARTED and entry.tenant in tally.quotas:
                tally.note(entry)
            elif entry.kind == _INTENT and entry.tenant in tally.quotas:
                if entry[:2] not in tally.runs:
                    await self._load_runs(entries)
                if intent := tally.intent_of(entry):
                    intents[entry[:3]] = intent
                    missing.update([meter for meter in intent.meters if meter not in tally.use])
        if missing:
            await self._load_meters(missing)

    def note(self, entry: Entry) -> e.Shortage | None:
        """Count an entry. For an intent that must be withheld, this says why."""
        if entry.kind != _INTENT:
            if entry.kind in _OTHER_KINDS:
                self._must_advance = True
                self._lines.may_settle(self.tally, entry[:2])
                self.tally.note(entry)
                if entry.kind == _SEALED:
                    self._lines.came(entry[:2])
            return None
        if (intent := self._intents.get(entry[:3])) is None:
            return None
        shortage = self._shortage(intent) if intent.can_be_withheld else None
        self.tally.reserve(intent)
        self._lines.came(intent.key)
        return shortage

    def await_room(self, asked: sm.AwaitRoom) -> None:
        if asked.key not in self._live:
            return asked.reply.send(None)
        self._must_advance = True
        return self._queue.add(asked, self.tally)

    async def share_room(self, wanted: ParkedSelection) -> tuple[tuple[RunKey, ...], int | None]:
        """All that was gathered must have been written."""
        lines = await self._call(partial(self._store.quota_lines, wanted))
        tally, now_us = self.tally, wanted.now_us
        gauged = gauges(tally, (line[0] for line in lines), now_us)
        await self._load_meters({gauge.place[0] for gauge in gauged.values()} - tally.use.keys())
        heads = self._lines.heads(tally, lines, gauged, now_us)
        read = partial(self._store.first_in_lines, wanted, heads)
        parked = await self._call(read) if heads else ()
        chosen, has_more = self._lines.choose(tally, parked, gauged, now_us)
        self._most_kept = max(self._most_kept, MOST_KEPT + len(gauged))
        return chosen, now_us if has_more else self._lines.next_us(gauged)

    def has_room_for_parked(self) -> bool:
        """Whether the wakers should ask again."""
        was_loaded, self._was_loaded = self._was_loaded, False
        return self._lines.has_news(self.tally) or was_loaded

    def stopped(self, key: RunKey) -> None:
        self._must_advance = True
        self._queue.dismiss(key)
        self.tally.abandon(key)

    def advance(self, *, at_tick: bool = False) -> None:
        """Tell the calls that wait for reservations of what has settled."""
        if self._must_advance or at_tick:
            self._must_advance = False
            self.needs_tick = self._queue.has_lines and self._queue.advance(self.tally)

    def _shortage(self, intent: Intent) -> e.Shortage | None:
        found = []
        for allowance, meter in zip(intent.drawn_on, intent.meters, strict=True):
            used, in_flight = self.tally.use[meter][:3], self.tally.in_flight.get(meter, NOTHING)
            if shortage := shortage_in(allowance, intent.demand, used, in_flight):
                found.append(shortage)
        return gravest(found) if found else None

    async def _load_runs(self, entries: Sequence[Entry]) -> None:
        tally = self.tally
        calling = {e[:2] for e in entries if e.kind == _INTENT and e.tenant in tally.quotas}
        new = {entry[:2] for entry in entries if entry.seq == 1}
        await self._write()
        unknown = {key for key in calling - new if key not in tally.runs}
        for start in await self._call(partial(self._store.run_starts, unknown)):
            tally.note(start)

    async def _load_meters(self, meters: Collection[Meter]) -> None:
        unused = {meter for meter in meters if not self._store.may_have_use(*meter[:2])}
        self.tally.use.update({meter: [0, 0, 0, 0] for meter in unused})
        if not (meters := [meter for meter in meters if meter not in unused]):
            return
        periods = {
            quota.id: quota.terms.period
            for of_tenant in self.tally.quotas.values()
            for quota in of_tenant.values()
        }
        wanted = [(*meter[:2], *period_around(periods[meter[0]], meter[2])) for meter in meters]
        found = await self._call(partial(self._store.quota_use, wanted))
        for meter, counts in zip(meters, found, strict=True):
            self.tally.use[meter] = [*counts, 0]


class SharedQuotaKeeper(QuotaKeeper):
    """For a store to which other hosts commit too, so that its counts may be out of date.

    A refusal holds, since the counts were read after the call was proposed. A grant holds only if
    its commit finds the counts within `ceilings`.
    """

    ceilings: Ceilings
    """For the commit that was last prepared."""

    async def follow(self) -> None:
        """Read what other hosts have done to the counts, or forget a commit that wasn't made."""
        before = self.tally
        await self._read_state(self._queue.meters | self._lines.meters)
        if self.tally.quotas == before.quotas:
            self.tally.runs = before.runs
            self._lines.may_have_settled()
        else:
            self._start_anew()
            self._was_loaded = True

    async def prepare(self, entries: Sequence[Entry]) -> None:
        await super().prepare(entries)
        meters = {meter for intent in self._intents.values() for meter in intent.meters}
        self._stored = {meter: self.tally.use[meter][:3] for meter in meters}
        self.ceilings = {}

    def _abandon_stopped(self) -> None:
        """The store has done that. It may know of runs that this host has yet to hear of."""

    def ended_elsewhere(self, key: RunKey) -> None:
        """The run has paused or ended. This host never saw the call that it kept room for."""
        self._lines.came(key)

    def _shortage(self, intent: Intent) -> e.Shortage | None:
        if shortage := super()._shortage(intent):
            return shortage
        for allowance, meter in zip(intent.drawn_on, intent.meters, strict=True):
            rooms = room_left(allowance, intent.demand, self.tally.use[meter][:3])
            for dimension, room in enumerate(rooms):
                if room is not None:
                    most = self._stored[meter][dimension] + room
                    place = meter, dimension
                    self.ceilings[place] = min(most, self.ceilings.get(place, most))
        return None
