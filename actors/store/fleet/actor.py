"""The store actor of one host among many that write to the same database.

It keeps what the holder of a folder does: who is running, sessions' turns, quotas and waiters. But
the database gives the order of commits, so it learns of each one, its own too, from the store.
"""

from functools import partial

from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Inbox
from affidavit.actors.store.actor import CACHE_BYTES, StoreActor
from affidavit.actors.store.decisions import amended, concerns_quotas
from affidavit.actors.store.fleet import lost_runs
from affidavit.actors.store.fleet.letters import Letters
from affidavit.actors.store.ownership import Receive, Releasing
from affidavit.actors.store.peers import NOTED_KINDS
from affidavit.actors.store.quotas import SharedQuotaKeeper
from affidavit.actors.store.thread import StoreThread
from affidavit.actors.store_access import RecentPayloads
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.storage.fleet import Draft, Fleet, Roster
from affidavit.storage.protocols import Lost

FOLLOWED_KINDS = NOTED_KINDS | {e.KeyChanged.kind}


class FleetActor(StoreActor):
    _quotas: SharedQuotaKeeper

    def __init__(self, inbox: Inbox[sm.ToStore], fleet: Fleet, thread: StoreThread) -> None:
        self._letters = Letters()
        super().__init__(inbox, fleet, None, self._letters, thread)
        self._fleet = fleet
        # It is consulted only by `_write`, when nothing else has been gathered.
        self._quotas = SharedQuotaKeeper(fleet, self._peers.live, thread.call, _nothing)
        self._peers.on_stopped = self._quotas.stopped
        fleet.watch(self._watchers)
        self._letters.subscribe(sm.HOLDER)
        self._stranded: set[RunKey] = set()
        """The runs that have queued in a session, on a host whose lease has lapsed."""
        self._has_news = False

    async def serve(self, batch: list[sm.Request], receive: Receive) -> None:
        await super().serve(batch, partial(self._next_batch, receive))

    async def _next_batch(self, receive: Receive) -> list[sm.Request]:
        """What was learnt in the last commit is acted on without waiting for a message."""
        await self._follow_up()
        has_news, self._has_news = self._has_news, False
        return [] if has_news else await receive()

    async def _handle(self, message: sm.Request) -> None:
        if isinstance(message, sm.AwaitTurn | sm.AwaitSignal | sm.AwaitRoom | sm.Forward):
            await self._settle()
        await super()._handle(message)

    async def _follow_up(self) -> None:
        if self._letters.outgoing:
            letters, self._letters.outgoing = self._letters.outgoing, []
            await self._call(partial(self._fleet.post, letters))
        # Its host may come back, so it must have lost the run before the next one goes on.
        for key in list(filter(self._peers.turns.holds_up_another, self._stranded)):
            self._stranded.remove(key)
            await self._call(partial(self._fleet.evict, key))

    def _gather(self, commit: sm.Commit, *, is_stored: bool = False) -> None:
        self._entries += commit.entries
        self._payloads += commit.payloads
        self._acks += commit.acks
        self._quiet_ticks = 0
        for tenant, payload in commit.payloads:
            self._recent.add(tenant, payload.ref, payload.data)
            self._payload_bytes += len(payload.data)

    async def _decide(self, commit: sm.Commit) -> None:
        self._gather(commit)

    async def _write(self, *, sync: bool = False) -> None:
        """Every commit is synced. It is decided anew for as long as the store turns it down."""
        fleet, acks = self._fleet, []
        for ack in self._acks:
            if isinstance(ack.reply, Releasing):
                ack.reply.send(None)  # So that it is a part of this commit.
            else:
                acks.append(ack)
        batch = sm.Commit(tuple(self._entries), tuple(acks), tuple(self._payloads))
        self._entries, self._payloads, self._acks, self._payload_bytes = [], [], [], 0
        while True:
            await self._take_news()
            if concerns_quotas(self._quotas, batch) and any(ack.intent for ack in acks):
                await self._catch_up()
            leased_until = fleet.leased_until
            if fleet.has_lost_runs:
                for late in lost_runs.late_receipts(batch, fleet.is_lost, self._recent):
                    self._peers.tell(late)
                batch = lost_runs.without_lost(batch, fleet.is_lost)
            decided, ceilings = batch, {}
            if concerns_quotas(self._quotas, batch):
                decided, ceilings = await amended(self._quotas, batch), self._quotas.ceilings
                self._has_news = True  # A call that has settled may have made room for another.
            draft = Draft(decided.entries, decided.payloads, ceilings)
            if not draft.entries or await self._commit(draft):
                break
        used = (entry for entry in draft.entries if entry.kind == e.SecretUsed.kind)
        if not all(map(self._peers.has_heard_of, used)):  # So that the others mask it from now on.
            await self._call(fleet.await_followers)
        for ack in decided.acks:
            lost_runs.acknowledge(ack, fleet.is_lost, leased_until)
        if self._watchers:
            self._changed |= self._watchers.keys() & {entry[:2] for entry in draft.entries}
        if fleet.has_releases:
            await self._call(fleet.let_go)
        await self._take_news()

    async def _commit(self, draft: Draft) -> bool:
        fleet = self._fleet
        return fleet.commit_briefly(draft) or await self._call(partial(fleet.commit, draft))

    async def _settle(self, *, sync: bool = True) -> None:
        await self._write()
        await self._catch_up()

    async def _add(self, entry: Entry, *payloads: Payload) -> bool:
        draft = Draft((entry,), [(entry.tenant, payload) for payload in payloads], {})
        is_made = await self._commit(draft)
        await self._catch_up()
        return is_made

    async def _lease_end(self, key: RunKey) -> float | None:
        await self._write()
        await self._call(self._fleet.renew)
        leased_until = self._fleet.leased_until
        await self._catch_up()
        return None if self._fleet.is_lost(key) else leased_until

    async def _hand_over(self, asked: sm.Load) -> None:
        await self._write()
        with self._refusals_to(asked.reply):
            was_taken = await self._call(partial(self._fleet.claim, asked.key))
            await self._catch_up()
            if was_taken is None or self._fleet.is_lost(asked.key):
                raise sm.OwnedElsewhere(
                    "run.busy",
                    f"Another host owns run {asked.key[1]} and isn't running it: one of its writes "
                    "may still be executing there. Try again once that has ended, or the host's "
                    "lease has lapsed.",
                )
            stored = await self._call(partial(self._load, *asked.key))
            asked.reply.send(evolve(stored, was_taken=was_taken))

    async def _catch_up(self) -> None:
        await self._call(self._fleet.follow)
        await self._take_news()

    async def _take_news(self) -> None:
        if (news := self._fleet.take_news()) is None:
            return
        peers, own, self._has_news = self._peers, self._fleet.host, True
        for host, entry in news.entries:
            if entry.kind == e.KeyChanged.kind:
                self._key_waiters.note(entry)
                continue
            peers.note(entry, sm.HOLDER if host == own else host, is_stored=False)
            if host != own and entry.kind in (e.RunPaused.kind, e.RunSealed.kind):
                self._quotas.ended_elsewhere(entry[:2])
        if news.changed:
            self._changed.update(key for key in self._watchers if key[1] in news.changed)
        if news.roster is not None:
            self._take_roster(news.roster)
        for key in news.lost:
            peers.tell(Lost(key))
        for letter in news.letters:
            self._letters.read(letter, peers)
        if news.was_erased:
            self._recent = RecentPayloads(CACHE_BYTES)
        if news.quotas_changed or (news.roster and self._quotas.tally.quotas):
            await self._quotas.follow()
            peers.tell_of_quotas(tuple(sorted(self._quotas.tally.quotas)))

    def _take_roster(self, roster: Roster) -> None:
        peers = {host: host for host in roster.hosts} | {self._fleet.host: sm.HOLDER}
        live = {run.key: peers[run.host] for run in roster.running if run.host in peers}
        queued = [(run.key, run.session) for run in roster.running if run.session is not None]
        self._stranded = {key for key, _ in queued if key not in live}
        before, self._letters.hosts = self._letters.hosts, roster.hosts
        self._peers.reset(live, queued)
        # Letters to this host were dropped while its own lease had lapsed.
        has_lapsed = roster.hosts.get(self._fleet.host) != before.get(self._fleet.host)
        for host, life in before.items():
            if has_lapsed or roster.hosts.get(host) != life:
                self._peers.give_up_on(host)
        self._key_waiters.release_all()
        self._changed.update(key for key in self._watchers if key not in live)


async def _nothing() -> None:
    pass
