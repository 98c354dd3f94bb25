"""The runtimes that share a store: which runs each is running, and the notices between them."""

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.store.notifiers import Notifiers
from affidavit.actors.store.quota_news import QuotaNews
from affidavit.actors.store.turns import Turns
from affidavit.contracts.names import RunKey
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.indexes import AT_ONCE, OPEN_RUNS, earliest_due_us
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import loads
from affidavit.storage.notices import NOTICE_KINDS
from affidavit.storage.protocols import (
    Due,
    Lost,
    NewSecret,
    Notification,
    Notifications,
    Owing,
    QuotaTenants,
    RunLocks,
    Store,
    Undelivered,
)

LIVE_AFTER = {
    e.RunStarted.kind: True,
    e.RunResumed.kind: True,
    e.RunPaused.kind: False,
    e.RunSealed.kind: False,
}
"""Whether a run is running after each kind of event that changes that."""
NOTED_KINDS = frozenset(
    {*LIVE_AFTER, *OPEN_RUNS.kinds, *NOTICE_KINDS, e.SecretUsed.kind, e.SessionSignalled.kind}
)
"""The kinds of event that `Peers.note` must be shown."""
RECONNECTING = -1
"""The peer number of any runtime that was a client of the last holder, until it connects."""
_MOST_FENCES = 50_000


class Peers:
    """A peer is one runtime's connection to the holder. The holder's own runtime is `HOLDER`."""

    def __init__(self, notifications: Notifications) -> None:
        self.live: dict[RunKey, int] = {}
        """The peer of each run that is running now."""
        self.turns = Turns()
        self.quota_news = QuotaNews()
        self.on_stopped: Callable[[RunKey], None] = lambda _: None
        self._loaded_by: OrderedDict[RunKey, int] = OrderedDict()
        self._claimed_us: dict[RunKey, int] = {}
        self._fenced: set[int] = set()
        self._notifications = notifications
        self.notifiers = Notifiers(self._tell_notifier)
        self._listening: dict[int, Reply[tuple[Notification, ...]]] = {}
        self._secrets: set[str] = set()
        self._forwarded: dict[int, dict[int, Reply[bool]]] = {}
        """The requests that each peer has yet to report on, by their numbers."""
        # A late report on a request that the last holder forwarded must match none here.
        self._numbers = itertools.count(secrets.randbits(52))

    def has_heard_of(self, secret_used: Entry) -> bool:
        return loads(secret_used.body)["name"] in self._secrets

    def running(self, tenant: str) -> list[str]:
        return [run_id for its_tenant, run_id in self.live if its_tenant == tenant]

    def reconnecting(self) -> list[RunKey]:
        return [key for key, peer in self.live.items() if peer == RECONNECTING]

    def stopped(self, key: RunKey) -> None:
        self.on_stopped(key)
        self.live.pop(key, None)
        if self.turns.leave(key):
            self._tell_of_due(AT_ONCE)

    def abandoned(self, keys: Iterable[RunKey]) -> None:
        """Their owner has gone without pausing them, so other runtimes may take them over."""
        for key in keys:
            self.stopped(key)
        self._tell_of_due(AT_ONCE)

    def reset(self, live: Mapping[RunKey, int], queued: Iterable[tuple[RunKey, str]]) -> None:
        """Take a shared database's word for which runs are running, and how they have queued."""
        self.turns.rearrange(queued)
        for key in self.live.keys() - live.keys():
            self.on_stopped(key)
            del self.live[key]
        self.live.update(live)
        self.notifiers.more_is_owed()
        self._tell_of_due(AT_ONCE)

    def tell(self, notice: Lost | Undelivered) -> None:
        """To this store actor's own runtime."""
        self._notifications.send(sm.HOLDER, notice)
        self._deliver()

    def unblocked(self) -> None:
        """Something has changed that parked runs may be waiting for."""
        self._tell_of_due(AT_ONCE)

    def tell_of_quotas(self, tenants: tuple[str, ...]) -> None:
        if self.quota_news.changed(tenants):
            self._notifications.broadcast(QuotaTenants(tenants))
            self._deliver()

    def _tell_of_due(self, at_us: int) -> None:
        self._notifications.broadcast(Due(at_us))
        self._deliver()

    def attach(self, message: sm.Attach) -> None:
        for key in message.live:
            if self._loaded_by.get(key, message.peer) == message.peer:
                self.live[key] = message.peer

    def detach(self, peer: int) -> list[RunKey]:
        """Gives the runs that this leaves interrupted."""
        left = [key for key, owner in self.live.items() if owner == peer]
        self._notifications.unsubscribe(peer)
        self._listening.pop(peer, None)
        self.abandoned(left)
        self.notifiers.detach(peer)
        self.quota_news.detach(peer)
        self.give_up_on(peer)
        return left

    def give_up_on(self, peer: int) -> None:
        """It will never report on the requests that were forwarded to it."""
        for reply in self._forwarded.pop(peer, {}).values():
            reply.send(False)

    def fence(self, key: RunKey, peer: int, claimed_us: int) -> None:
        """Take commits for the run only from its new owner.

        A former owner that died may have left commits in its socket that are yet to be read.
        It may have left its `Load` there too, which must not take the run from a later owner.
        """
        if claimed_us < self._claimed_us.get(key, 0):
            return
        self._claimed_us[key] = claimed_us
        if key in self.live:  # The claim has come before word of its owner's death.
            self.abandoned([key])
        else:
            self.stopped(key)
        self._loaded_by[key] = peer
        self._loaded_by.move_to_end(key)
        if len(self._loaded_by) > _MOST_FENCES:
            del self._claimed_us[self._loaded_by.popitem(last=False)[0]]

    def without_taken_runs(self, commit: sm.Commit) -> sm.Commit:
        """For one that is stored already. Its sender may have let go of a run once it was written.

        The last holder then died before it had synced it, and another peer has loaded the run.
        """
        owners, peer = self._loaded_by, commit.peer
        own = [entry for entry in commit.entries if owners.get(entry[:2], peer) == peer]
        return evolve(commit, entries=tuple(own))

    def is_fenced(self, commit: sm.Commit) -> bool:
        """Whether to refuse it, because another peer has taken over one of its runs.

        All later commits of that peer are refused too, or its other runs would have gaps.
        """
        owners, peer = self._loaded_by, commit.peer
        for entry in commit.entries if owners else ():
            if owners.get(entry[:2], peer) != peer:
                self._fenced.add(peer)
        return peer in self._fenced

    def note(self, entry: Entry, peer: int, *, is_stored: bool) -> None:
        """Follow an entry that is being committed, and tell all peers if it concerns them.

        The turns were read from the record, so one that the last holder stored must not move them.
        """
        key = entry.tenant, entry.run_id
        if LIVE_AFTER.get(entry.kind):
            self.live[key] = peer
        elif entry.kind in LIVE_AFTER and is_stored:
            self.live.pop(key, None)
        elif entry.kind in LIVE_AFTER:
            self.stopped(key)
        elif entry.kind == e.SessionQueued.kind and not is_stored:
            self.turns.join(key, loads(entry.body)["session"])
        elif entry.kind == e.SessionSignalled.kind:
            self.turns.signalled(entry.tenant, loads(entry.body)["session"])
            self._tell_of_due(AT_ONCE)
        elif entry.kind == e.SecretUsed.kind:
            name = loads(entry.body)["name"]
            if name not in self._secrets:
                self._secrets.add(name)
                self._notifications.broadcast(NewSecret(name))
                self._deliver()
        if entry.kind in NOTICE_KINDS:
            self.notifiers.more_is_owed()
        if key not in self.live and (at_us := earliest_due_us(entry)) is not None:
            self._tell_of_due(at_us)

    def listen(self, message: sm.Listen) -> None:
        self._notifications.subscribe(message.peer)
        if self.quota_news.listens(message.peer):
            self._notifications.send(message.peer, QuotaTenants(self.quota_news.tenants))
        self._listening[message.peer] = message.reply
        self._deliver()

    def forward(self, message: sm.Forward) -> None:
        request = evolve(message.request, number=next(self._numbers))
        owner = self.live.get((request.tenant, request.run_id))
        if owner is None or not self._notifications.send(owner, request):
            return message.reply.send(False)
        self._forwarded.setdefault(owner, {})[request.number] = message.reply
        self._deliver()

    def handled(self, message: sm.Handled) -> None:
        if reply := self._forwarded.get(message.peer, {}).pop(message.number, None):
            if message.refusal is None:
                reply.send(True)
            else:
                reply.fail(Refusal(*message.refusal))

    def _tell_notifier(self, peer: int) -> None:
        self._notifications.send(peer, Owing())
        self._deliver()

    def _deliver(self) -> None:
        for peer in list(self._listening):
            if notices := self._notifications.take(peer):
                self.quota_news.was_sent_all(peer)
                self._listening.pop(peer).send(notices)


def runs_still_running(store: Store, locks: RunLocks) -> tuple[RunKey, ...]:
    """The runs that the record shows as running, and whose lock some runtime still has."""
    if store.unwritable or not locks.in_use():
        return ()
    unpaused = store.unpaused_runs()
    locked = locks.locked_among(unpaused)
    return tuple(key for key in unpaused if key in locked)
