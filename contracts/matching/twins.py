"""Identical writes on one path that are open at the same time."""

from affidavit.contracts.matching.receivers import base_label
from affidavit.contracts.matching.tickets import Ticket


class Twins:
    """The second may be the retry of a first that its caller only stopped looking at."""

    def __init__(self) -> None:
        self._open: dict[tuple[object, ...], list[Ticket]] = {}

    def add(self, ticket: Ticket) -> None:
        if not ticket.repeatable:
            same = self._open.setdefault(_sameness(ticket), [])
            ticket.twin = next((other for other in same if other.key != ticket.key), None)
            same.append(ticket)

    def remove(self, ticket: Ticket) -> None:
        """If it didn't happen, the next in line takes its place."""
        same = self._open.get(_sameness(ticket), [])
        if ticket not in same:
            return
        same.remove(ticket)
        if not same:
            del self._open[_sameness(ticket)]
        elif not ticket.happened:
            for other in same:
                if other.twin is ticket:
                    other.twin = ticket.twin or (None if other is same[0] else same[0])


def _sameness(ticket: Ticket) -> tuple[object, ...]:
    label = base_label(ticket.call.receiver) if ticket.call else ""
    return ticket.path, ticket.tool, ticket.digest, label
