"""Which runtime is running which run, and the notices that pass between runtimes."""

import itertools
import secrets
from collections import OrderedDict, deque
from pathlib import Path

from attrs import define, evolve, field

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.store.sharing.wire import refusal_of
from affidavit.contracts.names import RunKey
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Mode, Status
from affidavit.storage.local import sharing
from affidavit.storage.local.store import FolderStore

LIVE_AFTER = {
    e.RunStarted.kind: True,
    e.RunResumed.kind: True,
    e.RunPaused.kind: False,
    e.RunSealed.kind: False,
}
AWAITED = -1
"""Stands for the owner of a run while that runtime has yet to find the new holder."""
_MOST_FENCES = 50_000
_MOST_NOTICES = 10_000


@define
class _Listener:
    notices: deque[sm.Notice] = field(factory=deque)
    waiting: Reply[tuple[sm.Notice, ...]] | None = None
    forwardeds: dict[int, Reply[bool]] = field(factory=dict)

    def tell(self, *notices: sm.Notice) -> None:
        self.notices += notices
        if self.notices and self.waiting is not None:
            self.waiting.send(tuple(self.notices))
            self.waiting = None
            self.notices.clear()


class Peers:
    """A peer is one runtime's connection. The holder's own runtime is `HOLDER`."""

    def __init__(self) -> None:
        self.live: dict[RunKey, int] = {}
        """The peer of each run that is running now."""
        self._loaded_by: OrderedDict[RunKey, int] = OrderedDict()
        self._listeners: dict[int, _Listener] = {}
        self._secrets: set[str] = set()
        self._cut_off: set[int] = set()
        # A late report on a request that the last holder forwarded must match none here.
        self._forwarded_numbers = itertools.count(secrets.randbits(52))

    def running(self, tenant: str) -> list[str]:
        return [run_id for owner, run_id in self.live if owner == tenant]

    def note(self, entry: Entry, peer: int) -> None:
        key = entry.tenant, entry.run_id
        if LIVE_AFTER.get(entry.kind):
            self.live[key] = peer
        elif entry.kind in LIVE_AFTER:
            self.live.pop(key, None)
        elif entry.kind == e.RequestAnswered.kind and key not in self.live:
            self._tell_all(sm.Answered(entry.tenant, entry.run_id))
        elif entry.kind == e.SecretUsed.kind:
            self._note_secret(loads(entry.body)["name"])

    def _note_secret(self, name: str) -> None:
        if name not in self._secrets:
            self._secrets.add(name)
            self._tell_all(sm.NewSecret(name))

    def _tell_all(self, notice: sm.Notice) -> None:
        for listener in self._listeners.values():
            if len(listener.notices) < _MOST_NOTICES:
                listener.tell(notice)

    def fence(self, key: RunKey, peer: int) -> None:
        """A run has a new owner, so what a dead one left unread in its socket must not follow."""
        self.live.pop(key, None)
        self._loaded_by[key] = peer
        self._loaded_by.move_to_end(key)
        if len(self._loaded_by) > _MOST_FENCES:
            self._loaded_by.popitem(last=False)

    def is_fenced(self, commit: sm.Commit) -> bool:
        """Once one is, so are all its peer's later ones, or its other runs would have gaps."""
        sharing, peer = self._loaded_by, commit.peer
        if sharing and any(sharing.get(entry[:2], peer) != peer for entry in commit.entries):
            self._cut_off.add(peer)
        return peer in self._cut_off

    def awaited(self) -> list[RunKey]:
        return [key for key, owner in self.live.items() if owner == AWAITED]

    def attach(self, message: sm.Attach) -> None:
        for key in message.live:
            if self._loaded_by.get(key, message.peer) == message.peer:
                self.live[key] = message.peer

    def detach(self, peer: int) -> list[RunKey]:
        """Gives the runs that this leaves interrupted."""
        left = [key for key, owner in self.live.items() if owner == peer]
        for key in left:
            del self.live[key]
        for reply in self._listeners.pop(peer, _Listener()).forwardeds.values():
            reply.send(False)
        return left

    def listen(self, message: sm.Listen) -> None:
        if message.peer not in self._listeners:
            # Answers may have come while it wasn't listening.
            self._listeners[message.peer] = _Listener(deque([sm.Answered(None, None)]))
        listener = self._listeners[message.peer]
        listener.waiting = message.reply
        listener.tell()

    def relay(self, message: sm.Forward) -> None:
        forwarded = message.forwarded
        owner = self.live.get((forwarded.tenant, forwarded.run_id))
        listener = None if owner is None else self._listeners.get(owner)
        if listener is None:
            return message.reply.send(False)
        number = next(self._forwarded_numbers)
        listener.forwardeds[number] = message.reply
        listener.tell(evolve(forwarded, number=number))

    def done(self, message: sm.Handled) -> None:
        listener = self._listeners.get(message.peer)
        if reply := listener and listener.forwardeds.pop(message.number, None):
            if message.refusal is None:
                reply.send(True)
            else:
                reply.fail(refusal_of(*message.refusal))


def surviving_runs(store: FolderStore, folder: Path) -> tuple[RunKey, ...]:
    """Those that are on record as running and that still have an owner."""
    if store.unwritable or not sharing.is_in_use(folder):
        return ()
    found = []
    for tenant in store.tenants():
        unended = store.run_ids(
            tenant, Selection(statuses=(Status.INTERRUPTED,), modes=tuple(Mode))
        )
        owned = [
            run_id for _, run_id in sharing.owned_among(folder, [(tenant, r) for r in unended])
        ]
        for run_id, entries in store.entries_of(tenant, owned).items() if owned else ():
            if [LIVE_AFTER[entry.kind] for entry in entries if entry.kind in LIVE_AFTER][-1]:
                found.append((tenant, run_id))
    return tuple(found)
