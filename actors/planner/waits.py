"""The waits of a run's passes: releasing the one that was met first, and waking parked steps."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

from attrs import define, field

from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.planner.inherited_signals import InheritedSignals, top_step
from affidavit.actors.planner.signals import take_from_session
from affidavit.actors.planner.state import ActivePass, ActiveRun, Authority
from affidavit.contracts.names import ROOT, within
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls, is_unreleased
from affidavit.contracts.record.waits import EXPIRY, Met, earliest, when_met
from affidavit.contracts.vocabulary import CallStatus, RequestKind, StepStatus, Withdrawal


@define
class _PassWaits:
    """One pass's open waits, each by the id of its call."""

    since_us: dict[str, float] = field(factory=dict)
    """Only a wait that is met after this makes the step due. A pass that was stopped by something
    else while it had a met wait would otherwise be entered for ever."""
    sleeps_until_us: dict[str, int] = field(factory=dict)
    released: set[str] = field(factory=set)
    """Those that a person answered, and that may now go through the gate."""


class Waits:
    def __init__(self, run: ActiveRun, wake: Callable[[str], None]) -> None:
        self._run, self._log, self._fold, self._wake = run, run.log, run.fold, wake
        self._running: dict[str, _PassWaits] = {}
        self._parked: dict[str, _PassWaits] = {}
        """Both are by step."""
        self._offered: dict[str, str] = {}
        """By a call's id, the signal that is on its way to it, which no other call may have."""
        self._alarm: loop.CancelScope | None = None
        self._inherited = InheritedSignals(run)

    # A pass in flight

    def hold(self, by: ActivePass, call: e.Call) -> m.Waiting:
        self._of(by).since_us[call.id] = self._log.now_us()
        self._of(by).released.discard(call.id)
        return m.Waiting()

    def note_sleep(self, by: ActivePass, call: e.Call, until_us: int) -> None:
        self.hold(by, call)
        self._of(by).sleeps_until_us[call.id] = until_us

    def awaits_release(self, by: ActivePass, call: e.Call) -> bool:
        """Whether a person has answered it, and its turn among the step's waits is yet to come."""
        asked = self._fold.request_for(call.id)
        is_answered = bool(asked and asked.answer) and is_unreleased(self._fold.calls[call.id])
        return is_answered and call.id not in self._of(by).released

    def is_raced(self, sleep: e.Call) -> bool:
        """Whether code inside or around the sleep's has waited for a request since it began."""
        began_us = self._fold.calls[sleep.id].started_us
        calls = (state.request.call for state in self._fold.requests.values())
        return any(
            (within(call.step, sleep.step) or within(sleep.step, call.step))
            and (call.step, enclosing_calls(call.path)) != (sleep.step, enclosing_calls(sleep.path))
            and self._is_rival_since(call.id, began_us)
            for call in filter(None, calls)
        )

    def _is_rival_since(self, call: str, since_us: int) -> bool:
        """One that was released counts too: a crash may have cut its code before it could win."""
        if (asked := self._fold.request_for(call)) is None:
            return False
        if is_unreleased(state := self._fold.calls[call]):
            return asked.withdrawn is None
        return state.status is CallStatus.SENT or state.ended_us >= since_us

    def release(self, by: ActivePass, at_rest: m.AtRest) -> m.Released | m.Parked:
        """The code that has these waits is at rest. Release the one that was met first."""
        passes, open_waits = self._run.passes, at_rest.waits
        self._inherited.note_rest(by.token.step, is_busy=at_rest.is_busy)
        of = {w.call: (w, self._of(passes[w.token])) for w in open_waits if w.token in passes}
        met = earliest(self._when_met(waits, call) for call, (_, waits) in of.items())
        if met and met.by_deadline and self._gets_signal_once_parked(of[met.call][1]):
            met = None
        if by.authority is Authority.NOTHING or met is None or met.at_us > self._log.now_us():
            for call, (_, waits) in of.items():
                waits.since_us[call] = -math.inf
            return m.Parked()
        first, waits = of[met.call]
        if not first.may_end or passes[first.token].authority is Authority.NOTHING:
            return m.Parked()
        waits.since_us.pop(met.call, None)
        asked = self._fold.request_for(met.call)
        if met.signal is not None:
            self._offered[met.call] = met.signal.id
        elif asked and asked.answer:
            waits.released.add(met.call)
        elif asked and asked.request.request_kind is RequestKind.APPROVAL:
            self._log.withdraw(asked.request.id, Withdrawal.EXPIRED)
            self._log.emit(e.CallDenied(self._fold.calls[met.call].call, EXPIRY))
        return m.Released(met.call, met.signal, met.by_deadline)

    def close(self, by: ActivePass, closed: m.WaitClosed) -> None:
        """The step has been handed a signal, a time or a timeout, or has stopped waiting."""
        waits, outcome, asked = self._of(by), closed.outcome, self._fold.request_for(closed.call)
        waits.since_us.pop(closed.call, None)
        waits.released.discard(closed.call)
        was_offered = self._offered.pop(closed.call, None) is not None
        why = Withdrawal.GIVEN_UP
        if outcome is not None:
            why = Withdrawal.MET if isinstance(outcome, e.CallReceipt) else Withdrawal.EXPIRED
        if asked is not None:
            self._log.withdraw(asked.request.id, why)
        if isinstance(outcome, e.CallReceipt) and outcome.signal is not None:
            take_from_session(self._log, outcome.signal)
        if outcome is not None:
            self._log.emit(e.CallIntent(self._fold.calls[closed.call].call))
            self._log.emit(outcome)
        elif was_offered:
            self.wake_due()

    def rejoin(self, child: str) -> None:
        """A child flow is asked for again. It was given none of its met waits meanwhile."""
        for step, waits in (*self._running.items(), *self._parked.items()):
            if within(step, child):
                waits.since_us = dict.fromkeys(waits.since_us, -math.inf)
        self.wake_due()

    def pass_ended(self, by: ActivePass) -> bool:
        """Whether its step has a met wait already. If not, it is woken once it has."""
        step, is_due = by.token.step, False
        self._parked.pop(step, None)
        if self._fold.inherited and by.work in by.frame.suspended:
            self._note_parked(by)
        if (waits := self._running.pop(step, None)) is not None:
            for call in [c for c in self._offered if self._fold.calls[c].call.step == step]:
                del self._offered[call]
            if by.work in by.frame.suspended and waits.since_us:
                met = self._next_met(waits)
                is_due = met is not None and met.at_us <= self._log.now_us()
                if not is_due:
                    self._parked[step] = waits
        if self._parked:
            self.wake_due()
        return is_due

    # Parked steps

    def wake_due(self) -> None:
        """Enter again each parked step that has a met wait, and set the alarm for the next."""
        now_us, times = self._log.now_us(), dict(self._due_times())
        self.stop_alarm()
        if later := [at_us for at_us in times.values() if at_us > now_us]:
            seconds = (min(later) - now_us) / 10**6
            self._alarm = self._log.outbox.set_alarm(self._fold.key, seconds)
        for step, at_us in times.items():
            if at_us <= now_us and self._parked.pop(step, None) is not None:
                self._wake(step)

    def due_us(self) -> int | None:
        return min((at_us for _, at_us in self._due_times()), default=None)

    def stop_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None

    def _due_times(self) -> Iterator[tuple[str, int]]:
        for step, waits in self._parked.items():
            if self._fold.steps[step].status is StepStatus.SUSPENDED and (
                met := self._next_met(waits)
            ):
                yield step, met.at_us

    def _next_met(self, waits: _PassWaits) -> Met | None:
        each = (self._when_met(waits, call) for call in waits.since_us)
        met = earliest(met for met in each if met and met.at_us > waits.since_us[met.call])
        return None if met and met.by_deadline and self._gets_signal_once_parked(waits) else met

    def _of(self, by: ActivePass) -> _PassWaits:
        if by.token.step not in self._running:
            self._running[by.token.step] = _PassWaits()
        return self._running[by.token.step]

    def _when_met(self, waits: _PassWaits, call: str) -> Met | None:
        if call in waits.sleeps_until_us:
            has_ended = self._fold.calls[call].status is CallStatus.RETURNED
            return None if has_ended else Met(call, waits.sleeps_until_us[call], by_deadline=True)
        if (asked := self._fold.request_for(call)) is None:
            return None
        return when_met(call, asked, self._next_signal(asked.request))

    def _next_signal(
        self, request: e.RequestOpened, *, once_parked: bool = False
    ) -> e.SignalSent | None:
        """The run's own and its session's, which are each in order, take turns by their times."""
        if (name := request.signal) is None:
            return None
        kept: Iterable[e.SignalSent] = self._fold.unreceived.get(name, {}).values()
        if self._log.session_signals:
            taken = self._fold.signals
            shared = (s for s in self._log.session_signals if s.name == name and s.id not in taken)
            kept = heapq.merge(kept, shared, key=lambda signal: signal.sent_us)
        for signal in kept:
            if signal.id not in self._offered.values() and not self._inherited.is_kept_from(
                request.step or ROOT, signal, once_parked=once_parked
            ):
                return signal
        return None

    # In a fork

    def is_taken(self, signal: str | None) -> bool:
        """Whether a call has received it in this run, or is about to."""
        if (sent := self._fold.signals.get(signal or "")) is None:
            return False
        return sent.id not in self._fold.unreceived[sent.name] or sent.id in self._offered.values()

    def _gets_signal_once_parked(self, waits: _PassWaits) -> bool:
        """If so, no deadline of the pass may end before then, since the signal came first."""
        return bool(self._fold.inherited) and any(
            self._next_signal(request, once_parked=True) != self._next_signal(request)
            for request in self._receives(waits)
        )

    def _note_parked(self, by: ActivePass) -> None:
        top = top_step(by.token.step)
        others = (each for each in self._run.passes.values() if each is not by)
        if not any(within(each.token.step, top) for each in others):
            inner = (waits for step, waits in self._parked.items() if within(step, top))
            for waits in filter(None, (self._running.get(by.token.step), *inner)):
                for request in self._receives(waits):
                    self._inherited.parked_on(top, request.signal or "")

    def _receives(self, waits: _PassWaits) -> Iterator[e.RequestOpened]:
        each = map(self._fold.request_for, waits.since_us)
        return (asked.request for asked in each if asked and asked.request.signal is not None)
