"""The store actor: the only code that touches the store. It commits in groups."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox, Reply
from affidavit.actors.store import queries
from affidavit.actors.store.ownership import Receive
from affidavit.actors.store.peers import AWAITED, Peers, surviving_runs
from affidavit.actors.store.thread import StoreThread
from affidavit.actors.store_access import RecentPayloads
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.storage.failures import DISK_CODES
from affidavit.storage.local.sharing import owned_among
from affidavit.storage.local.store import FolderStore
from affidavit.storage.protocols import ERASED

T = TypeVar("T")

TICK_SECONDS = 0.04
"""What no one waits for is synced at the next tick."""
_IDLE_TICKS = 25
_MAX_UNWRITTEN_ENTRIES = 4096
_MAX_UNWRITTEN_BYTES = 4 * 2**20
_CACHE_BYTES = 32 * 2**20


class StoreActor:
    def __init__(
        self, inbox: Inbox[sm.ToStore], store: FolderStore, folder: Path, thread: StoreThread
    ) -> None:
        self._folder = folder
        self._inbox = inbox
        self._store = store
        self._thread = thread
        self._call = thread.call
        self._recent = RecentPayloads(_CACHE_BYTES)
        self._entries: list[Entry] = []
        self._payloads: list[tuple[str, Payload]] = []
        self._payload_bytes = 0
        self._acks: list[sm.Ack] = []
        self._unsynced = False
        self._ticking = False
        self._quiet_ticks = 0
        self._peers = Peers()
        self._watchers: dict[RunKey, list[sm.Watch]] = {}
        self._stirred: set[RunKey] = set()
        self._awaiting = False

    async def serve(self, batch: list[sm.Request], receive: Receive) -> None:
        """`batch` is what this runtime had sent to an earlier holder."""
        if self._thread.blocking:
            await self._await_survivors()
        async with anyio.create_task_group() as tasks:
            while True:
                for message in batch:
                    await self._handle(message)
                if (
                    self._acks
                    or len(self._entries) > _MAX_UNWRITTEN_ENTRIES
                    or self._payload_bytes > _MAX_UNWRITTEN_BYTES
                ):
                    await self._write()
                self._keep_ticking(tasks)
                batch = await receive()

    async def _await_survivors(self) -> None:
        """Their owners will come, and until then no reader may take them for interrupted."""
        with suppress(Refusal):  # What can't be read is refused to whoever asks for it.
            survivors = await self._call(partial(surviving_runs, self._store, self._folder))
            self._peers.attach(sm.Attach(survivors, AWAITED))
            self._awaiting = bool(survivors)

    async def _give_up_on_the_dead(self) -> None:
        awaited = self._peers.awaited()
        owned = await self._call(partial(owned_among, self._folder, awaited))
        for key in set(awaited) - owned:
            del self._peers.live[key]
            self._stirred.add(key)
        self._awaiting = bool(owned)

    async def _handle(self, message: sm.Request) -> None:
        match message:
            case sm.Commit():
                await self._take(message)
            case sm.Attach():
                self._peers.attach(message)
            case sm.Detach():
                self._stirred.update(self._peers.detach(message.peer))
            case sm.Listen():
                self._peers.listen(message)
            case sm.Forward():
                self._peers.relay(message)
            case sm.Handled():
                self._peers.done(message)
            case sm.Fetch():
                await self._fetch(message)
            case sm.Tick():
                await self._tick()
            case sm.Watch():
                await self._watch(message)
            case sm.Erase():
                await self._erase(message)
            case sm.Load():
                self._peers.fence(message.key, message.peer)
                self._stirred.update(self._watchers.keys() & {message.key})
                await self._query(message)
            case _:
                await self._query(message)

    def _add(self, tenant: str, payload: Payload) -> None:
        if self._recent.get(tenant, payload.ref) is None:
            self._recent.add(tenant, payload.ref, payload.data)
            self._payloads.append((tenant, payload))
            self._payload_bytes += len(payload.data)

    async def _take(self, commit: sm.Commit) -> None:
        if self._peers.is_fenced(commit):
            for ack in commit.acks:
                ack.reply.fail(
                    Refusal("run.busy", "Another runtime has taken over a run of this one.")
                )
            return
        if not (commit.again and commit.entries and await self._has(commit.entries[0])):
            self._entries += commit.entries
        self._acks += commit.acks
        self._quiet_ticks = 0
        for tenant, payload in commit.payloads:
            self._add(tenant, payload)
        for entry in commit.entries:
            if (key := (entry.tenant, entry.run_id)) in self._watchers:
                self._stirred.add(key)
            self._peers.note(entry, commit.peer)

    async def _has(self, entry: Entry) -> bool:
        await self._write(sync=True)
        read = partial(self._store.entries, entry.tenant, entry.run_id, after_seq=entry.seq - 1)
        return bool(await self._call(read))

    async def _write(self, *, sync: bool = False) -> None:
        entries, payloads, acks = self._entries, self._payloads, self._acks
        self._entries, self._payloads, self._acks, self._payload_bytes = [], [], [], 0
        sync = sync or any(ack.durability is sm.Durability.SYNCED for ack in acks)
        if entries or payloads:
            self._unsynced = True
            if self._store.is_quick(entries, payloads):
                self._store.write(entries, payloads, sync=False)
            else:
                write = partial(self._store.write, entries, payloads, sync=False)
                await self._thread.call_at_length(write)
        for ack in acks:
            if ack.durability is sm.Durability.WRITTEN:
                ack.reply.send(ack.value)
        if sync and self._unsynced:
            await self._thread.call_briefly(self._store.sync)
            self._unsynced = False
        for ack in acks:
            if ack.durability is sm.Durability.SYNCED:
                ack.reply.send(ack.value)

    def _keep_ticking(self, tasks: TaskGroup) -> None:
        busy = self._entries or self._payloads or self._unsynced or self._stirred
        if not self._ticking and (busy or self._awaiting or self._store.unflushed_rows):
            self._ticking = True
            tasks.start_soon(self._send_tick)

    async def _send_tick(self) -> None:
        await anyio.sleep(TICK_SECONDS)
        await self._inbox.send(sm.Tick())

    async def _tick(self) -> None:
        self._ticking = False
        self._quiet_ticks += 1
        await self._write(sync=True)
        if self._awaiting:
            await self._give_up_on_the_dead()
        stirred, self._stirred = self._stirred, set()
        for key in stirred:
            for watch in self._watchers.pop(key, ()):
                await self._watch(watch)
        if self._quiet_ticks >= _IDLE_TICKS:
            await self._call(self._store.flush_journal)

    async def _answer(self, reply: Reply[Any], work: Callable[[], T]) -> T | None:
        """What `work` reads, or `None` once `reply` has been given its refusal."""
        await self._write(sync=True)
        try:
            return await self._call(work)
        except Refusal as refusal:
            if refusal.code in DISK_CODES and not self._store.unwritable:
                raise
            reply.fail(refusal)
            return None

    async def _query(self, query: sm.Query) -> None:
        reply: Reply[Any] = query.reply
        work = partial(queries.answer, query, self._store, self._peers)
        if (value := await self._answer(reply, work)) is not None:
            reply.send(value)

    async def _fetch(self, message: sm.Fetch) -> None:
        tenant = message.tenant
        if message.secured and self._store.spools:
            secure = partial(self._store.secure, tenant)
            if not await self._answer(message.reply, secure):
                return
        found: dict[Ref, bytes] = {}
        if not message.from_disk:
            cached = ((ref, self._recent.get(tenant, ref)) for ref in message.refs)
            found = {ref: data for ref, data in cached if data is not None}
        if wanted := message.refs - found.keys():
            work = partial(
                self._store.payloads,
                tenant,
                wanted,
                missing_ok=message.from_disk,
                mark_erased=message.mark_erased,
            )
            read: Mapping[Ref, bytes] | None = await self._answer(message.reply, work)
            if read is None:
                return
            found.update(read)
            for ref, data in read.items():
                # What is in the cache counts as stored, and the same bytes may come again.
                if data != ERASED:
                    self._recent.add(tenant, ref, data)
        message.reply.send(MappingProxyType(found))

    async def _erase(self, message: sm.Erase) -> None:
        running = self._peers.running(message.erasure.tenant)
        work = partial(self._store.erase, message.erasure, running=running)
        if (report := await self._answer(message.reply, work)) is not None:
            self._recent = RecentPayloads(_CACHE_BYTES)
            message.reply.send(report)

    async def _watch(self, watch: sm.Watch) -> None:
        work = partial(self._store.entries, watch.tenant, watch.run_id, after_seq=watch.after_seq)
        entries = await self._answer(watch.reply, work)
        live = (watch.tenant, watch.run_id) in self._peers.live
        if entries == [] and live:
            self._watchers.setdefault((watch.tenant, watch.run_id), []).append(watch)
        elif entries is not None:
            watch.reply.send(sm.Stored(tuple(entries), live))
