"""The calls that are held, each under the one thing that it waits for."""

from collections.abc import Hashable, Iterable, Iterator

from affidavit.contracts.matching.receivers import base_label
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


class Twins:
    """The first is still open, as when its caller only stopped looking at it. Or its caller
    cancelled it in an earlier pass, and may ask again without having seen that it has an answer."""

    def __init__(self) -> None:
        self._open: dict[tuple[object, ...], list[Ticket]] = {}
        self._given_up: dict[tuple[object, ...], Ticket] = {}

    def add(self, ticket: Ticket) -> None:
        if not ticket.repeatable:
            same = self._open.setdefault(_sameness(ticket), [])
            given_up = self._given_up.pop(_sameness(ticket), None)
            others = (other for other in (*same[:2], given_up) if other is not None)
            ticket.twin = next((other for other in others if other.key != ticket.key), None)
            same.append(ticket)

    def remove(self, ticket: Ticket) -> None:
        """If it didn't happen, the next in line takes its place."""
        same = self._open.get(_sameness(ticket), [])
        if ticket not in same:
            return
        same.remove(ticket)
        if ticket.happened and ticket.recorded and ticket.recorded.state.given_up:
            self._given_up[_sameness(ticket)] = ticket
        if not same:
            del self._open[_sameness(ticket)]
        elif not ticket.happened:
            for other in same:
                if other.twin is ticket:
                    other.twin = ticket.twin or (None if other is same[0] else same[0])


def _sameness(ticket: Ticket) -> tuple[object, ...]:
    label = base_label(ticket.call.receiver) if ticket.call else ""
    return ticket.path, ticket.tool, ticket.digest, label
