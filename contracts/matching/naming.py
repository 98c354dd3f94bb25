"""Giving a call the name that the same call has on every pass."""

from affidavit.contracts.matching.receivers import Doubt, Receivers
from affidavit.contracts.matching.tickets import Ticket
from affidavit.contracts.names import join
from affidavit.contracts.record.calls import call_id
from affidavit.contracts.record.events import Call


def name(ticket: Ticket, step: str, receivers: Receivers, *, waited: bool) -> Doubt | None:
    """Sets the ticket's `key` and `call`, unless it can't be told which object the call is on."""
    label = ""
    if ticket.receiver is not None:
        found = receivers.label(ticket, ticket.receiver, waited=waited)
        if isinstance(found, Doubt):
            return found
        label = found
    path, tool, digest = ticket.path, ticket.tool, ticket.digest
    number = ticket.counts.take(tool, digest + label)
    ticket.counted = digest + label, number
    if ticket.effect is None:
        ticket.key = join(path, f"{tool}{digest}#{number}")
        return None
    if ticket.receiver is not None:
        number = receivers.occurrence(ticket, label, number)
    key = ticket.key = call_id(path, tool, digest, number)
    ticket.call = Call(
        *(key, step, path, tool, ticket.effect, digest, ticket.arguments, number),
        bound=ticket.bound,
        receiver=label,
        returns=ticket.returns,
    )
    return None
