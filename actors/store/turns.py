"""Which run of each session may execute: of those that are running, the first to have queued.

That follows from the record alone, so a new holder of the store comes to the same answer.
"""

from attrs import define

from affidavit.actors.mail.channels import Reply
from affidavit.contracts.names import RunKey


@define
class _Place:
    session: str
    awaiting_turn: Reply[bool] | None = None
    awaiting_signal: Reply[bool] | None = None
    has_news: bool = False
    """A signal may have come that the run hasn't been told of."""
    was_signalled: bool = False
    """One may have come since it queued."""


class Turns:
    def __init__(self) -> None:
        self._places: dict[RunKey, _Place] = {}
        self._queues: dict[tuple[str, str], dict[RunKey, _Place]] = {}
        """By tenant and session, each run in order."""
        self.due: list[Reply[bool]] = []
        """To be sent `True` once the commits so far are written."""

    def join(self, key: RunKey, session: str, *, from_last_holder: bool = False) -> None:
        if key not in self._places:
            place = _Place(session, has_news=from_last_holder, was_signalled=from_last_holder)
            self._places[key] = self._queues.setdefault((key[0], session), {})[key] = place

    def await_turn(self, key: RunKey, reply: Reply[bool], *, wait: bool) -> None:
        place = self._places.get(key)
        if place and key == next(iter(self._queues[key[0], place.session])):
            self.due.append(reply)
        elif place and wait:
            place.awaiting_turn = reply
        else:
            reply.send(False)

    def await_signal(self, key: RunKey, reply: Reply[bool]) -> None:
        if (place := self._places.get(key)) is None:
            reply.send(False)
        elif place.has_news:
            place.has_news = False
            reply.send(True)
        else:
            place.awaiting_signal = reply

    def signalled(self, tenant: str, session: str) -> None:
        """Only the first run is told. The others read the signals when their turns come."""
        if place := next(iter(self._queues.get((tenant, session), {}).values()), None):
            reply, place.awaiting_signal = place.awaiting_signal, None
            place.has_news, place.was_signalled = reply is None, True
            if reply is not None:
                reply.send(True)

    def leave(self, key: RunKey) -> bool:
        """The run is no longer running. True if it may have stopped before it heard of a signal."""
        if (place := self._places.pop(key, None)) is None:
            return False
        for reply in filter(None, (place.awaiting_turn, place.awaiting_signal)):
            reply.send(False)
        queue = self._queues[key[0], place.session]
        del queue[key]
        if not queue:
            del self._queues[key[0], place.session]
        elif (first := next(iter(queue.values()))).awaiting_turn is not None:
            self.due.append(first.awaiting_turn)
            first.awaiting_turn = None
        return place.was_signalled
