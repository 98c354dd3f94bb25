"""Which run of each session may execute: of those that are running, the first to have queued.

That follows from the record alone, so a new holder of the store comes to the same answer.
"""

from collections.abc import Iterable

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

    def dismiss(self) -> None:
        for reply in filter(None, (self.awaiting_turn, self.awaiting_signal)):
            reply.send(False)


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

    def rearrange(self, queued: Iterable[tuple[RunKey, str]]) -> None:
        """These are now all the runs that have queued, in order, each with its session."""
        before, self._places, self._queues = self._places, {}, {}
        for key, session in queued:
            place = self._places[key] = before.pop(key, _Place(session))
            self._queues.setdefault((key[0], session), {})[key] = place
        for place in before.values():
            place.dismiss()
        for queue in self._queues.values():
            self._call_first(queue)

    def holds_up_another(self, key: RunKey) -> bool:
        """Whether the run has its session's turn, for which one of this store actor's waits."""
        queue = (
            self._queues.get((key[0], place.session), {})
            if (place := self._places.get(key))
            else {}
        )
        return key == next(iter(queue), None) and any(each.awaiting_turn for each in queue.values())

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
        place.dismiss()
        queue = self._queues[key[0], place.session]
        del queue[key]
        if queue:
            self._call_first(queue)
        else:
            del self._queues[key[0], place.session]
        return place.was_signalled

    def _call_first(self, queue: dict[RunKey, _Place]) -> None:
        if (first := next(iter(queue.values()))).awaiting_turn is not None:
            self.due.append(first.awaiting_turn)
            first.awaiting_turn = None
