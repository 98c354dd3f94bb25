"""Which run of each session may execute: of those that are running, the first to have queued.

That follows from the record alone, so a new holder of the store comes to the same answer.
"""

from affidavit.actors.mail.channels import Reply
from affidavit.contracts.names import RunKey


class Turns:
    def __init__(self) -> None:
        self._sessions: dict[RunKey, str] = {}
        self._queues: dict[tuple[str, str], dict[RunKey, list[Reply[bool]]]] = {}
        """By tenant and session, each run in order with those who wait for its turn."""
        self.due: list[Reply[bool]] = []
        """To be sent `True` once the commits so far are written."""

    def join(self, key: RunKey, session: str) -> None:
        self._sessions[key] = session
        self._queues.setdefault((key[0], session), {}).setdefault(key, [])

    def ask(self, key: RunKey, reply: Reply[bool], *, wait: bool) -> None:
        queue = self._queues.get((key[0], self._sessions.get(key, "")), {})
        if key == next(iter(queue), None):
            self.due.append(reply)
        elif wait and key in queue:
            queue[key].append(reply)
        else:
            reply.send(False)

    def leave(self, key: RunKey) -> None:
        """The run is no longer running."""
        if (session := self._sessions.pop(key, None)) is None:
            return
        queue = self._queues[key[0], session]
        for reply in queue.pop(key):
            reply.send(False)
        if not queue:
            del self._queues[key[0], session]
        elif waiting := queue[first := next(iter(queue))]:
            self.due += waiting
            queue[first] = []
