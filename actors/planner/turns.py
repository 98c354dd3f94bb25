"""A run's turn in its session: waiting for it, and following the session's signals during it.

The store actor says whose turn it is. Only that run can receive the session's signals, so no two
runs get the same one.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.log import Outbox
from affidavit.actors.planner.run import OwnedRun
from affidavit.contracts.names import RunKey
from affidavit.contracts.record.events import RunIdle, Warned
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.sessions import as_sent
from affidavit.storage.protocols import Queries


class Turns:
    """A run that is told to wait gives up its room under `max_runs`, and spends no `seconds`."""

    def __init__(
        self,
        outbox: Outbox,
        tell: Callable[[m.TurnNews], Awaitable[None]],
        start_soon: Callable[..., None],
    ) -> None:
        self._outbox, self._tell, self._start_soon = outbox, tell, start_soon
        self._tickets: dict[RunKey, int] = {}
        """For each run that is queued or has its turn, the number of its `session.queued`."""
        self.without_room: dict[RunKey, OwnedRun] = {}
        self._due: dict[RunKey, OwnedRun] = {}
        """Those of them whose turn has come."""

    def follow(self, run: OwnedRun) -> None:
        """Call it for a run of a session, whenever that may have changed."""
        key = run.fold.key
        if run.queued is None:
            self._take_room(key)
            if run.scheduler is None:
                self._tickets.pop(key, None)
        elif self._tickets.get(key) != run.queued.seq:
            self._take_room(key)
            self._tickets[key] = run.queued.seq
            run.log.session_signals = ()
            self._outbox.stalls.note(key, self._ask(key, partial(sm.AwaitTurn, key, False)))
        elif key in self.without_room and not run.fold.idle:
            run.log.emit(RunIdle())

    def answered(self, run: OwnedRun, message: m.TurnNews) -> None:
        key, news = message.key, message.news
        if self._tickets.get(key) != message.seq or not (run.queued or run.scheduler):
            return
        if news is True:  # Its turn has come, or a signal has.
            arguments = key[0], run.fold.started.session
            reply = self._ask(
                key, partial(sm.Query, Queries.unreceived_signals.__name__, arguments)
            )
            if run.queued is not None and key not in self.without_room:
                self._outbox.stalls.note(key, reply)
        elif news is False:
            if run.queued is not None and key not in self.without_room:
                self.without_room[key] = run
                self._ask(key, partial(sm.AwaitTurn, key, True))
        else:
            if isinstance(news, Warned):
                run.log.note([news])
            else:
                run.log.session_signals = tuple(map(as_sent, news))
            self._ask(key, partial(sm.AwaitSignal, key))
            if run.scheduler is not None:
                run.scheduler.wake_due()
            elif key in self.without_room:
                self._due[key] = run
            else:
                run.take_turn()

    def start_next(self) -> RunKey | None:
        """There is room for one more run, which goes first to one whose turn has come."""
        if not self._due:
            return None
        run = self._due[key := next(iter(self._due))]
        self._take_room(key)
        run.log.emit(RunIdle())  # Deadlines are counted from the last event.
        run.take_turn()
        return key

    def _take_room(self, key: RunKey) -> None:
        self.without_room.pop(key, None)
        self._due.pop(key, None)

    def _ask(self, key: RunKey, request_for: Callable[[Reply[Any]], sm.Request]) -> Reply[Any]:
        reply: Reply[Any] = Reply()
        self._outbox.recorder.append(request_for(reply))
        self._start_soon(self._pass_on, key, self._tickets[key], reply)
        return reply

    async def _pass_on(self, key: RunKey, seq: int, reply: Reply[Any]) -> None:
        try:
            news = await reply.wait()
        except Refusal as refusal:
            news = Warned(refusal.code, "The signals of this run's session could not be read.")
        await self._tell(m.TurnNews(key, seq, news))
