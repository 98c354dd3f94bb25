"""The calls that are held, each under the one thing that it waits for."""

from collections.abc import Hashable, Iterable, Iterator

from affidavit.contracts.matching.tickets import Ticket


class Holds:
    def __init__(self) -> None:
        self._held: dict[Hashable, dict[Ticket, None]] = {}

    def __contains__(self, reason: Hashable) -> bool:
        return reason in self._held

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, ticket: Ticket, reason: Hashable) -> None:
        ticket.held_by = reason
        self._held.setdefault(reason, {})[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        if (held := self._held.get(ticket.held_by)) is not None:
            held.pop(ticket, None)
            if not held:
                del self._held[ticket.held_by]
        ticket.held_by = None

    def release(self, reason: Hashable) -> Iterable[Ticket]:
        return self._held.pop(reason, ())

    def waiting_on_code(self) -> Iterator[Ticket]:
        """Those that wait for what the body may never do, and not for a twin to return."""
        for reason, tickets in self._held.items():
            if not isinstance(reason, Ticket):
                yield from tickets
