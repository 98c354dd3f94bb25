"""The notices that a store actor keeps for its runtimes."""

from affidavit.contracts.record.indexes import AT_ONCE
from affidavit.storage.protocols import Direct, Due, NewSecret, Notification, Owing, QuotaTenants


class Mailboxes:
    """`Notifications` in memory. A holder's clients fetch theirs over the socket."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Notification]] = {}

    def subscribe(self, peer: int) -> None:
        self._waiting.setdefault(peer, [Due(AT_ONCE), Owing()])

    def unsubscribe(self, peer: int) -> None:
        self._waiting.pop(peer, None)

    def broadcast(self, notice: Due | NewSecret | QuotaTenants) -> None:
        for notices in self._waiting.values():
            if isinstance(notice, Due) and notices and isinstance(last := notices[-1], Due):
                notices[-1] = Due(min(last.at_us, notice.at_us))
            else:
                notices.append(notice)

    def send(self, peer: int, request: Direct) -> bool:
        if peer in self._waiting:
            self._waiting[peer].append(request)
        return peer in self._waiting

    def take(self, peer: int) -> tuple[Notification, ...]:
        notices, self._waiting[peer] = self._waiting[peer], []
        return tuple(notices)
