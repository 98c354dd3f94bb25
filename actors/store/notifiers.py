"""Which of the runtimes with `notify` may send a tenant's notices: one at a time, in turn."""

from collections.abc import Callable

from affidavit.storage.notices import Tenants


class Notifiers:
    """A peer's turn lasts from when it is given a batch until it asks for the next, or is gone."""

    def __init__(self, tell: Callable[[int], None]) -> None:
        """`tell` has a peer ask again."""
        self._tell = tell
        self._sending: dict[int, Tenants] = {}
        self._idle: set[int] = set()
        self._refused: set[int] = set()

    def may_take(self, peer: int, tenants: Tenants) -> bool:
        had_a_turn = peer in self._sending
        self._sending.pop(peer, None)
        self._refused.discard(peer)
        self._idle.add(peer)
        is_taken = any(_overlap(tenants, theirs) for theirs in self._sending.values())
        gives_way = had_a_turn and bool(self._refused)
        if gives_way:
            self._tell_all(self._refused)
        if is_taken or gives_way:
            self._refused.add(peer)
        return peer not in self._refused

    def took(self, peer: int, tenants: Tenants, *, any_owed: bool) -> None:
        if any_owed:
            self._sending[peer] = tenants
            self._idle.discard(peer)
        else:
            self._tell_all(self._refused)

    def more_is_owed(self) -> None:
        self._tell_all(self._idle)

    def detach(self, peer: int) -> None:
        """The others take over its batch, and its retries."""
        self._sending.pop(peer, None)
        self._tell_all(self._idle)

    def _tell_all(self, peers: set[int]) -> None:
        for peer in sorted(peers):
            self._idle.discard(peer)
            self._refused.discard(peer)
            self._tell(peer)


def _overlap(ours: Tenants, theirs: Tenants) -> bool:
    return ours is None or theirs is None or not set(ours).isdisjoint(theirs)
