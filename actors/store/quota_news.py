"""Which runtimes have heard which tenants have quotas.

The store decides on every write and paid call, but on a free read only if its planner asks. A
runtime listens again by way of its planner, so by then that has heard all that it was sent.
"""

from affidavit.actors.mail.channels import Reply

_PATIENCE_TICKS = 50
"""A runtime whose loop is stuck must not keep anyone from setting a quota."""


class QuotaNews:
    def __init__(self) -> None:
        self.tenants: tuple[str, ...] = ()
        self._peers: set[int] = set()
        self._behind: dict[int, bool] = {}
        """Those that may not have heard, each with whether it has been sent the news."""
        self._replies: list[Reply[None]] = []
        self._ticks = 0

    @property
    def is_awaited(self) -> bool:
        return bool(self._replies)

    def changed(self, tenants: tuple[str, ...]) -> bool:
        """If so, the caller tells every peer."""
        if tenants == self.tenants:
            return False
        self.tenants, self._behind, self._ticks = tenants, dict.fromkeys(self._peers, False), 0
        return True

    def listens(self, peer: int) -> bool:
        """Whether it is new, and must be told."""
        if self._behind.get(peer):
            del self._behind[peer]
            self._answer()
        is_new = peer not in self._peers
        self._peers.add(peer)
        return is_new and bool(self.tenants)

    def was_sent_all(self, peer: int) -> None:
        if peer in self._behind:
            self._behind[peer] = True

    def detach(self, peer: int) -> None:
        self._peers.discard(peer)
        self._behind.pop(peer, None)
        self._answer()

    def once_all_have_heard(self, reply: Reply[None]) -> None:
        self._replies.append(reply)
        self._answer()

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks > _PATIENCE_TICKS:
            self._behind.clear()
            self._answer()

    def _answer(self) -> None:
        while self._replies and not self._behind:
            self._replies.pop().send(None)
