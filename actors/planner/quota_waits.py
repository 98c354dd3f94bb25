"""What a run does about the calls that a quota has withheld: it fails, parks or waits in line."""

import math
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from attrs import evolve

from affidavit.actors.mail import loop
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.log import RunLog
from affidavit.actors.planner.state import ActivePass, FlowControl
from affidavit.contracts.names import ROOT
from affidavit.contracts.quotas.rules import explained
from affidavit.contracts.record import events as e
from affidavit.contracts.record.quota_lines import Line, need_of
from affidavit.contracts.record.requests import request_id
from affidavit.contracts.vocabulary import Lack, Mode, RequestKind, Status, Withdrawal

T = TypeVar("T")

_PAST_THE_END_SECONDS = 0.001
"""A timer may fire a little early."""


class QuotaWaits(Generic[T]):
    def __init__(self, log: RunLog, control: FlowControl, retry: Callable[[T], None]) -> None:
        self._log, self._fold, self._control, self._retry = log, log.fold, control, retry
        self._in_line: dict[Reply[None], T] = {}
        """The proposals that wait for reservations in flight."""
        self._watches: dict[Reply[None], tuple[loop.CancelScope, Callable[[], None]]] = {}

    def wait_in_line(self, proposal: T, shortage: e.Shortage) -> None:
        reply: Reply[None] = Reply()
        self._in_line[reply] = proposal
        self._watch(
            reply, shortage, need_of(shortage), lambda: self._retry(self._in_line.pop(reply))
        )

    def keep_only(self, wanted: Callable[[T], bool]) -> None:
        for reply, proposal in list(self._in_line.items()):
            if not wanted(proposal):
                del self._in_line[reply]
                self._watches.pop(reply)[0].cancel()

    def exhaust(self, by: ActivePass, call: e.Call, shortage: e.Shortage, key: str | None) -> None:
        """The call has been parked. Open a request for it, or stop the run."""
        summary = explained(shortage, call.tool)
        if self._fold.started.mode is Mode.REPLAY:  # It can't wait, and shows nothing of the run.
            by.doubt = summary
        elif self._fold.started.mode is Mode.EXPERIMENT:  # It goes on when its experiment does.
            self._control.interrupt(
                e.Stop(Status.INTERRUPTED, "quota.exhausted", summary, call.step)
            )
        elif shortage.lack is Lack.PARKED:
            self._ask(call, shortage, key)
        else:
            stop = e.Stop(
                Status.FAILED, "quota.exhausted", summary, call.step, quota=shortage.quota
            )
            self._control.stop(ROOT, stop)

    def heard(self, reply: Reply[None]) -> None:
        """The store has answered, or the period has ended."""
        if watch := self._watches.pop(reply, None):
            watch[1]()

    def close(self) -> None:
        """The run is idle. If it is parked, the store has it woken from here on."""
        while self._watches:
            self._watches.popitem()[1][0].cancel()

    def _ask(self, call: e.Call, shortage: e.Shortage, key: str | None) -> None:
        """One request stands for all of a step's calls that wait for the same quota."""
        fold = self._fold
        others = (other.shortage for other in fold.pending() if other.step == call.step)
        if any(other and other.revision == shortage.revision for other in others):
            return
        request = request_id(fold.run_id, len(fold.requests))
        opened = e.RequestOpened(request, RequestKind.QUOTA, call.step, call, shortage=shortage)
        self._log.emit(evolve(opened, expires_us=shortage.until_us, once_key=key))
        need = 0 if Line.of(shortage, call).is_nested else need_of(shortage)
        self._watch(Reply(), shortage, need, partial(self._wake, request, call.step))

    def _wake(self, request: str, step: str) -> None:
        self._log.withdraw(request, Withdrawal.MET)
        self._control.wake(step)

    def _watch(
        self, reply: Reply[None], shortage: e.Shortage, need: int, then: Callable[[], None]
    ) -> None:
        now_us, until_us = self._log.now_us(), shortage.until_us
        seconds = math.inf if until_us is None else (until_us - now_us) / 10**6
        at_us = now_us if until_us is None else until_us - 1
        asked = sm.AwaitRoom(self._fold.key, shortage, at_us, need, reply)
        scope = self._log.outbox.await_room(asked, seconds + _PAST_THE_END_SECONDS)
        self._watches[reply] = scope, then
