"""The store actor's loop: the only code that calls the store.

It gathers commits and writes them as one when someone waits for an acknowledgement, or at the next
tick. Before it reads anything, it writes and syncs all that it has gathered.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar, assert_never

import anyio
from anyio.abc import TaskGroup

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.actors.store.decisions import (
    amended,
    concerns_quotas,
    stored_refusals,
    unrecorded_refusals,
    with_refusals,
)
from affidavit.actors.store.key_waiters import KeyWaiters
from affidavit.actors.store.ownership import Receive
from affidavit.actors.store.peers import NOTED_KINDS, RECONNECTING, Peers, runs_still_running
from affidavit.actors.store.quotas import QuotaKeeper
from affidavit.actors.store.thread import StoreThread
from affidavit.actors.store_access import RecentPayloads
from affidavit.contracts.names import RunKey, checked_name
from affidavit.contracts.once.table import Lookup
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.quotas.rules import QUOTA_CHAIN, is_news
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry, next_entry
from affidavit.contracts.refusals import Refusal, archived_run
from affidavit.contracts.summaries.listings import Counted, RunnableRun
from affidavit.storage.failures import DISK_CODES
from affidavit.storage.notices import OwedBatch
from affidavit.storage.protocols import ERASED, Notifications, ParkedSelection, RunLocks, Store

T = TypeVar("T")

TICK_SECONDS = 0.04
"""What no one waits for is synced at the next tick."""
_IDLE_TICKS = 25
_MAX_UNWRITTEN_ENTRIES = 4096
_MAX_UNWRITTEN_BYTES = 4 * 2**20
CACHE_BYTES = 32 * 2**20
_KEY_CHANGED = e.KeyChanged.kind
_WRITTEN = sm.Durability.WRITTEN


class StoreActor:
    def __init__(
        self,
        inbox: Inbox[sm.ToStore],
        store: Store,
        locks: RunLocks | None,
        notifications: Notifications,
        thread: StoreThread,
    ) -> None:
        self._inbox = inbox
        self._store = store
        self._locks = locks
        self._peers = Peers(notifications)
        self._key_waiters = KeyWaiters()
        self._thread = thread
        self._call = thread.call
        self._quotas = QuotaKeeper(store, self._peers.live, thread.call, self._write)
        self._peers.on_stopped = self._quotas.stopped
        self._recent = RecentPayloads(CACHE_BYTES)
        self._entries: list[Entry] = []
        self._payloads: list[tuple[str, Payload]] = []
        self._payload_bytes = 0
        self._acks: list[sm.Ack] = []
        self._unsynced = False
        self._ticking = False
        self._quiet_ticks = 0
        self._watchers: dict[RunKey, list[sm.Watch]] = {}
        self._changed: set[RunKey] = set()
        """The runs whose watchers are to be answered at the next tick."""
        self._expects_peers = False
        self._put_off: list[sm.Request] = []
        """Queries that would have to wait for the store, and would hold up commits meanwhile."""

    async def serve(self, batch: list[sm.Request], receive: Receive) -> None:
        """`batch` is what this runtime had sent to an earlier holder, and got no answer to."""
        await self._expect_peers()
        if not self._store.unwritable:
            await self._load_quotas()
        async with anyio.create_task_group() as tasks:
            while True:
                for message in batch:
                    if isinstance(message, sm.Commit) and not (
                        message.again or concerns_quotas(self._quotas, message)
                    ):
                        self._gather(message)
                    else:
                        await self._handle(message)
                self._quotas.advance()
                if self._quotas.has_room_for_parked():
                    self._peers.unblocked()
                while due := self._peers.turns.due:
                    self._acks.append(sm.Ack(_WRITTEN, due.pop(), True))
                if (
                    self._acks
                    or len(self._entries) > _MAX_UNWRITTEN_ENTRIES
                    or self._payload_bytes > _MAX_UNWRITTEN_BYTES
                ):
                    await self._write()
                if not self._ticking:
                    self._keep_ticking(tasks)
                batch = await receive()

    async def _handle(self, message: sm.Request) -> None:
        match message:
            case sm.Commit():
                await self._decide(message)
            case sm.Fetch():
                await self._fetch(message)
            case sm.Tick():
                await self._tick()
            case sm.Nudge():
                await self._settle()
            case sm.CheckLease():
                message.reply.send(await self._lease_end(message.key))
            case sm.Load():
                await self._hand_over(message)
            case sm.Read():
                await self._answer(message.reply, partial(self._read, message))
            case sm.ListRuns() | sm.CountRuns() | sm.FindAbandoned() | sm.Query() if (
                self._store.is_busy
            ):
                self._put_off.append(message)
            case sm.ListRuns():
                await self._answer(message.reply, partial(self._list_runs, message))
            case sm.CountRuns():
                await self._answer(message.reply, partial(self._count_runs, message))
            case sm.FindAbandoned():
                await self._answer(message.reply, partial(self._find_abandoned, message))
            case sm.Query():
                method = getattr(self._store, sm.QUERIES[message.method].__name__)
                await self._answer(message.reply, partial(method, *message.arguments))
            case sm.Watch():
                await self._watch(message)
            case sm.FindKey():
                await self._find_key(message)
            case sm.AwaitTurn():
                self._peers.turns.await_turn(message.key, message.reply, wait=message.wait)
            case sm.AwaitSignal():
                self._peers.turns.await_signal(message.key, message.reply)
            case sm.SignalSession():
                await self._keep_signal(message)
            case sm.AwaitRoom():
                self._quotas.await_room(message)
            case sm.ShareRoom() if self._store.is_busy:
                self._put_off.append(message)
            case sm.ShareRoom():
                await self._share_room(message)
            case sm.ChangeQuota():
                await self._change_quota(message)
            case sm.Erase():
                await self._erase(message)
            case sm.Attach():
                self._peers.attach(message)
            case sm.Detach():
                self._key_waiters.release_all()
                self._changed.update(self._peers.detach(message.peer))
            case sm.Listen():
                self._peers.listen(message)
            case sm.TakeNotices():
                await self._take_notices(message)
            case sm.Forward():
                self._peers.forward(message)
            case sm.Handled():
                self._peers.handled(message)
            case _:
                assert_never(message)

    def _gather(self, commit: sm.Commit, *, is_stored: bool = False) -> None:
        if self._peers.is_fenced(commit):
            for ack in commit.acks:
                ack.reply.fail(
                    Refusal("run.busy", "Another runtime has taken over a run of this one.")
                )
            return
        if not is_stored:
            self._entries += commit.entries
        self._acks += commit.acks
        self._quiet_ticks = 0
        for tenant, payload in commit.payloads:
            if self._recent.get(tenant, payload.ref) is None:
                self._recent.add(tenant, payload.ref, payload.data)
                self._payloads.append((tenant, payload))
                self._payload_bytes += len(payload.data)
        if self._watchers:
            self._changed |= self._watchers.keys() & {entry[:2] for entry in commit.entries}
        for entry in commit.entries:
            if entry.kind in NOTED_KINDS:
                self._peers.note(entry, commit.peer, is_stored=is_stored)
            elif entry.kind == _KEY_CHANGED:
                self._key_waiters.note(entry)

    async def _decide(self, commit: sm.Commit) -> None:
        """One that an earlier holder stored gets that holder's decisions."""
        if is_stored := commit.again and await self._is_stored(commit):
            refusals = await self._call(partial(stored_refusals, self._store, commit.entries))
            commit = self._peers.without_taken_runs(with_refusals(commit, refusals))
        elif concerns_quotas(self._quotas, commit) and not self._peers.is_fenced(commit):
            commit = await amended(self._quotas, commit)
        self._gather(commit, is_stored=is_stored)

    async def _is_stored(self, commit: sm.Commit) -> bool:
        if not commit.entries:
            return False
        await self._settle()
        tenant, run_id, seq = commit.entries[0][:3]
        read = partial(self._store.entries, tenant, run_id, after_seq=seq - 1)
        return bool(await self._call(read))

    async def _write(self, *, sync: bool = False) -> None:
        """Write what was gathered, and send each acknowledgement as soon as it is true."""
        entries, payloads, acks = self._entries, self._payloads, self._acks
        self._entries, self._payloads, self._acks, self._payload_bytes = [], [], [], 0
        if entries or payloads:
            self._unsynced = True
            if not self._store.write_nowait(entries, payloads):
                await self._call(partial(self._store.write, entries, payloads))
        after_sync = []
        for ack in acks:
            if ack.durability is _WRITTEN:
                ack.reply.send(ack.value)
            else:
                after_sync.append(ack)
        if (sync or after_sync) and self._unsynced:
            call = self._call if self._store.is_busy else self._thread.call_inline_if_fast
            await call(self._store.sync)
            self._unsynced = False
        for ack in after_sync:
            ack.reply.send(ack.value)

    async def _settle(self, *, sync: bool = True) -> None:
        """Before a read, so that it sees every commit that was sent before it."""
        await self._write(sync=sync)

    async def _add(self, entry: Entry, *payloads: Payload) -> bool:
        """Commit an entry of the store's own. False if what it was made from has changed."""
        self._gather(sm.Commit((entry,), (), tuple((entry.tenant, each) for each in payloads)))
        await self._settle()
        return True

    async def _lease_end(self, key: RunKey) -> float | None:
        return math.inf

    def _keep_ticking(self, tasks: TaskGroup) -> None:
        busy = self._entries or self._payloads or self._unsynced or self._changed or self._put_off
        for_quotas = self._quotas.needs_tick or self._peers.quota_news.is_awaited
        for_limits = for_quotas or self._key_waiters.changed
        if busy or for_limits or self._expects_peers or self._store.has_idle_work:
            self._ticking = True
            tasks.start_soon(self._send_tick)

    async def _send_tick(self) -> None:
        await anyio.sleep(TICK_SECONDS)
        await self._inbox.send(sm.Tick())

    async def _tick(self) -> None:
        self._ticking = False
        self._quiet_ticks += 1
        await self._settle()
        if self._expects_peers:
            await self._forget_dead_peers()
        self._quotas.advance(at_tick=True)
        self._peers.quota_news.tick()
        if self._key_waiters.changed:
            await self._wake_parked_on_keys()
        changed, self._changed = self._changed, set()
        for key in changed:
            for watch in self._watchers.pop(key, ()):
                await self._watch(watch)
        put_off, self._put_off = self._put_off, []
        for query in put_off:
            await self._handle(query)
        if self._quiet_ticks >= _IDLE_TICKS and not self._store.is_busy:
            await self._call(self._store.do_idle_work)

    async def _expect_peers(self) -> None:
        """Count as running the runs of the last holder's clients, which are about to connect."""
        if self._locks is not None:
            with suppress(Refusal):  # What can't be read is refused to whoever asks for it.
                running = await self._call(partial(runs_still_running, self._store, self._locks))
                self._peers.attach(sm.Attach(running, RECONNECTING))
                self._expects_peers = bool(running)
                queued = (
                    await self._call(partial(self._store.queued, {*running})) if running else ()
                )
                for tenant, run_id, session in queued:
                    self._peers.turns.join((tenant, run_id), session, from_last_holder=True)

    async def _forget_dead_peers(self) -> None:
        """A run whose lock came free before its runtime connected is interrupted."""
        assert self._locks is not None
        expected = self._peers.reconnecting()
        locked = await self._call(partial(self._locks.locked_among, expected))
        if left := set(expected) - locked:
            self._peers.abandoned(left)
            self._changed |= left
            self._key_waiters.release_all()
        self._expects_peers = bool(locked)

    @contextmanager
    def _refusals_to(self, reply: Reply[Any]) -> Iterator[None]:
        """A refusal is the asker's, unless the disk has just failed. That stops the runtime."""
        try:
            yield
        except Refusal as refusal:
            if refusal.code in DISK_CODES and not self._store.unwritable:
                raise
            reply.fail(refusal)

    async def _answer(self, reply: Reply[T], work: Callable[[], T]) -> None:
        """`work` runs on the store's thread, while this loop waits and changes nothing."""
        await self._settle()
        with self._refusals_to(reply):
            reply.send(await self._call(work))

    async def _hand_over(self, asked: sm.Load) -> None:
        self._peers.fence(asked.key, asked.peer, asked.claimed_us)
        self._changed.update(self._watchers.keys() & {asked.key})
        await self._answer(asked.reply, partial(self._load, *asked.key))

    def _load(self, tenant: str, run_id: str) -> sm.Stored:
        entries = tuple(self._store.entries(tenant, run_id))
        if not entries and self._store.has_dropped(tenant, run_id):
            raise archived_run(run_id)
        if entries and entries[-1].kind != e.RunSealed.kind and self._store.has_gap():
            message = "Events in this store were moved or deleted, so no run can go on. Audit it."
            raise Refusal("record.tampered", message)
        backed_up = self._store.backed_up(tenant, [run_id]).get(run_id, 0)
        withheld = unrecorded_refusals(self._store, entries)
        return sm.Stored(entries, live=False, backed_up=backed_up, withheld=withheld)

    def _read(self, message: sm.Read) -> tuple[sm.Stored, ...]:
        tenant, run_ids = message.tenant, message.run_ids
        found = self._store.entries_of(tenant, run_ids)
        backed_up = self._store.backed_up(tenant, run_ids)
        return tuple(
            sm.Stored(
                tuple(found[run_id]),
                live=(tenant, run_id) in self._peers.live,
                dropped=not found[run_id] and self._store.has_dropped(tenant, run_id),
                backed_up=backed_up.get(run_id, 0),
                withheld=()
                if (tenant, run_id) in self._peers.live
                else unrecorded_refusals(self._store, found[run_id]),
            )
            for run_id in run_ids
        )

    def _list_runs(self, message: sm.ListRuns) -> tuple[str, ...]:
        tenant, selection = message.tenant, message.selection
        running = self._peers.running(tenant) if selection.statuses else ()
        return self._store.run_ids(
            tenant, selection, running=running, before=message.before, limit=message.limit
        )

    def _count_runs(self, message: sm.CountRuns) -> Counted:
        running = self._peers.running(message.tenant)
        return self._store.count(message.tenant, message.selection, running=running)

    def _find_abandoned(self, asked: sm.FindAbandoned) -> tuple[int, tuple[RunnableRun, ...]]:
        end, runs = self._store.runnable_runs(asked.tenants, asked.flows, asked.seen_position)
        # One that is paused is given only once, so it is given whatever its owner is doing.
        return end, tuple(run for run in runs if run[3] or run[:2] not in self._peers.live)

    async def _fetch(self, message: sm.Fetch) -> None:
        found: dict[Ref, bytes] = {}
        if not message.from_disk:
            cached = ((ref, self._recent.get(message.tenant, ref)) for ref in message.refs)
            found = {ref: data for ref, data in cached if data is not None}
        wanted = message.refs - found.keys()
        must_deliver = message.require_delivered and self._store.defers_payloads
        if message.cached_only or not (wanted or must_deliver):
            return message.reply.send(MappingProxyType(found))
        await self._settle()
        with self._refusals_to(message.reply):
            if must_deliver:
                await self._call(partial(self._store.deliver_payloads, message.tenant))
            if wanted:
                found.update(await self._read_payloads(message, wanted))
            message.reply.send(MappingProxyType(found))

    async def _read_payloads(self, fetch: sm.Fetch, refs: frozenset[Ref]) -> Mapping[Ref, bytes]:
        read = partial(
            self._store.payloads,
            fetch.tenant,
            refs,
            missing_ok=fetch.from_disk,
            mark_erased=fetch.mark_erased,
        )
        found = await self._call(read)
        for ref, data in found.items():
            # What is in the cache counts as stored, and erased bytes may be committed again.
            if data != ERASED:
                self._recent.add(fetch.tenant, ref, data)
        return found

    async def _take_notices(self, message: sm.TakeNotices) -> None:
        notifiers, peer, tenants = self._peers.notifiers, message.peer, message.tenants
        if not notifiers.may_take(peer, tenants):
            return message.reply.send(OwedBatch())
        await self._settle()
        with self._refusals_to(message.reply):
            batch = await self._call(partial(self._store.owed_notices, tenants, message.now_us))
            notifiers.took(peer, tenants, any_owed=bool(batch.owed))
            message.reply.send(batch)

    async def _keep_signal(self, message: sm.SignalSession) -> None:
        await self._settle()
        with self._refusals_to(message.reply):
            tenant = checked_name("a tenant", message.tenant)
            make = partial(self._store.signal_entry, tenant, message.signal, message.at_us)
            while (entry := await self._call(make)) and not await self._add(entry, message.value):
                pass
            message.reply.send(None)

    async def _change_quota(self, message: sm.ChangeQuota) -> None:
        await self._settle()
        with self._refusals_to(message.reply):
            tenant = checked_name("a tenant", message.tenant)
            chain = QUOTA_CHAIN + checked_name("an id", message.id)
            while not await self._call(partial(self._store.entries, tenant, chain)) and is_news(
                self._quotas.tally.quotas.get(tenant, {}), message.change
            ):
                if await self._add(
                    next_entry(None, tenant, chain, message.change, message.at_us, ())
                ):
                    await self._load_quotas()
                    self._peers.unblocked()
                    break
            self._peers.quota_news.once_all_have_heard(message.reply)

    async def _share_room(self, asked: sm.ShareRoom) -> None:
        await self._settle()
        with self._refusals_to(asked.reply):
            wanted = ParkedSelection(asked.tenants, asked.flows, asked.now_us)
            asked.reply.send(await self._quotas.share_room(wanted))

    async def _load_quotas(self) -> None:
        await self._quotas.load()
        self._peers.tell_of_quotas(tuple(sorted(self._quotas.tally.quotas)))

    async def _find_key(self, asked: sm.FindKey) -> None:
        await self._settle(sync=False)
        with self._refusals_to(asked.reply):
            found = await self._call(partial(self._look_up_key, asked))
            if asked.unlike is None:
                asked.reply.send(found)
            elif found.live and found.holder == asked.unlike:
                self._key_waiters.add(asked)
            else:
                asked.reply.send(None)

    def _look_up_key(self, asked: sm.FindKey) -> Lookup:
        tenant, key = asked.tenant, asked.key
        holder = self._store.holders([(tenant, key)])[tenant, key]
        erased = holder.result is not None and self._store.is_erased(tenant, holder.writer)
        live = (tenant, holder.run_id) in self._peers.live
        reusers = self._store.reusers(tenant, key) if asked.for_undo and holder.reused else ()
        return Lookup(holder, live, erased, self._store.is_restored(tenant), reusers)

    async def _wake_parked_on_keys(self) -> None:
        changed, self._key_waiters.changed = self._key_waiters.changed, set()
        holders = await self._call(partial(self._store.holders, changed))
        if any(holder.awaited and not holder.is_busy for holder in holders.values()):
            self._peers.unblocked()

    async def _erase(self, message: sm.Erase) -> None:
        running = self._peers.running(message.erasure.tenant)
        await self._settle()
        with self._refusals_to(message.reply):
            report = await self._call(partial(self._store.erase, message.erasure, running=running))
            self._recent = RecentPayloads(CACHE_BYTES)
            message.reply.send(report)

    async def _watch(self, watch: sm.Watch) -> None:
        key = watch.tenant, watch.run_id
        await self._settle()
        with self._refusals_to(watch.reply):
            entries = await self._call(
                partial(self._store.entries, *key, after_seq=watch.after_seq)
            )
            live = key in self._peers.live
            if live and not entries:
                self._watchers.setdefault(key, []).append(watch)
            else:
                watch.reply.send(sm.Stored(tuple(entries), live))
