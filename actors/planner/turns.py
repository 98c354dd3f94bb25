"""The runs that wait for their turn in a session. The store actor says whose turn it is."""

from collections.abc import Awaitable, Callable

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.log import Outbox
from affidavit.actors.planner.run import OwnedRun
from affidavit.contracts.names import RunKey
from affidavit.contracts.record.events import RunIdle


class Turns:
    """A run that is told to wait gives up its room under `max_runs`, and spends no `seconds`."""

    def __init__(
        self,
        outbox: Outbox,
        tell: Callable[[m.TurnAnswered], Awaitable[None]],
        start_soon: Callable[..., None],
    ) -> None:
        self._outbox, self._tell, self._start_soon = outbox, tell, start_soon
        self._asked: dict[RunKey, int] = {}
        """For each queued run, the number of the event with which it queued."""
        self.without_room: dict[RunKey, OwnedRun] = {}
        self._due: dict[RunKey, OwnedRun] = {}
        """Those of them whose turn has come."""

    def follow(self, run: OwnedRun) -> None:
        """Call it for a run of a session, whenever that may have changed."""
        key, ticket = run.fold.key, run.queued.seq if run.queued else None
        if self._asked.get(key) != ticket:
            self._forget(key)
            if ticket is not None:
                self._asked[key] = ticket
                self._ask(key, wait=False)
        elif key in self.without_room and not run.fold.idle:
            run.log.emit(RunIdle())

    def answered(self, run: OwnedRun, message: m.TurnAnswered) -> None:
        key = message.key
        if run.queued is None or run.queued.seq != message.seq:
            return
        if key in self.without_room:
            if message.is_turn:
                self._due[key] = run
        elif message.is_turn:
            self._forget(key)
            run.take_turn()
        else:
            self.without_room[key] = run
            self._ask(key, wait=True)

    def start_next(self) -> RunKey | None:
        """There is room for one more run, which goes first to one whose turn has come."""
        if not self._due:
            return None
        run = self._due[key := next(iter(self._due))]
        self._forget(key)
        run.log.emit(RunIdle())  # Deadlines are counted from the last event.
        run.take_turn()
        return key

    def _forget(self, key: RunKey) -> None:
        for known in (self._asked, self.without_room, self._due):
            known.pop(key, None)

    def _ask(self, key: RunKey, *, wait: bool) -> None:
        reply: Reply[bool] = Reply()
        self._outbox.recorder.append(sm.AwaitTurn(key, wait, reply))
        self._start_soon(self._pass_on, key, self._asked[key], reply)

    async def _pass_on(self, key: RunKey, seq: int, reply: Reply[bool]) -> None:
        await self._tell(m.TurnAnswered(key, seq, await reply.wait()))
