"""Steps and runs that only sleep, which give up their room under `max_steps` and `max_runs`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from attrs import define, field

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.planner.run import OwnedRun
from affidavit.actors.planner.scheduler import Scheduler
from affidavit.actors.planner.state import ActivePass, ActiveRun, Authority
from affidavit.contracts.names import RunKey
from affidavit.contracts.record.calls import SLEEP
from affidavit.contracts.vocabulary import CallStatus

_Message = m.FromStep | m.AboutCalls


@define(eq=False)
class _Sleeper:
    held: list[_Message] = field(factory=list)
    """What it has sent since it fell asleep."""
    has_queued: bool = False


@define(eq=False)
class _Watched:
    """A run that has asked for a sleep since it was started or resumed."""

    scheduler: Scheduler
    asleep: dict[ActivePass, _Sleeper] = field(factory=dict)
    calls: dict[str, tuple[str, Reply[Any] | None]] = field(factory=dict)
    """Those that may be in flight, each with its step and the reply to its proposal."""
    has_earlier_calls: bool = False


class Sleepers:
    """A pass is asleep while its only calls in flight are sleeps, and a run while all its are.

    What a sleeping pass sends next, such as the end of its sleep, is held until its run has room
    again and it has a slot. So it makes no call, and starts no other step, beyond either limit.
    Likewise a parked step of its run is entered only once that has room.
    """

    def __init__(self, handle: Callable[[_Message], None], count: Callable[[int], None]) -> None:
        """`count` is told how many runs are `without_room`, whenever that changes."""
        self._handle, self._count = handle, count
        self.watched: dict[RunKey, _Watched] = {}
        self.without_room: set[RunKey] = set()
        self._due: dict[RunKey, None] = {}
        """Those of them that have woken, oldest first."""

    def holds(self, run: OwnedRun, token: m.Token, message: _Message) -> bool:
        """Whether a pass's message has to wait. If so, it is handled later."""
        if (watched := self.watched.get(token.key)) is None:
            if run.scheduler is None:
                return False
            watched = self.watched[token.key] = _Watched(run.scheduler)
        by = watched.scheduler.run.passes.get(token)
        if by in watched.asleep and isinstance(message, m.Revoke):
            self._wake(watched, by)
        elif by in watched.asleep and _can_wait(watched.scheduler.run, message):
            watched.asleep[by].held.append(message)
            return True
        _note(watched, message)
        return False

    def follow(self, runs: Iterable[OwnedRun]) -> bool:
        """Call it for the runs that have changed. Says whether slots were freed or asked for."""
        before, moved = len(self.without_room), False
        for run in [run for run in runs if run.fold.key in self.watched]:
            key = run.fold.key
            if run.scheduler is self.watched[key].scheduler:
                moved |= self._follow(key, self.watched[key])
            else:
                del self.watched[key]
                self._take_room(key)
        if len(self.without_room) != before:
            self._count(len(self.without_room))
        return moved

    def start_next(self) -> RunKey | None:
        """There is room for one more run, which goes to one that has woken before a new one."""
        if (key := next(iter(self._due), None)) is not None:
            self._take_room(key)
            _release_wakes(self.watched[key])
            self._count(len(self.without_room))
        return key

    def _take_room(self, key: RunKey) -> None:
        self.without_room.discard(key)
        self._due.pop(key, None)

    def _follow(self, key: RunKey, watched: _Watched) -> bool:
        run, asleep = watched.scheduler.run, watched.asleep
        if stopping := [by for by in asleep if by.authority is not Authority.FULL]:
            for by in stopping:  # It needs no slot to stop.
                self._wake(watched, by)
            return True
        moved = False
        sleeping, busy = _steps_with_calls(watched)
        for by in run.passes.values() if sleeping else ():
            step = by.token.step
            if step in sleeping and step not in busy and by.authority is Authority.FULL:
                asleep.setdefault(by, _Sleeper())
                moved |= by.holds_slot
                run.release_slot(by)
        woken = {by: sleeper for by, sleeper in asleep.items() if sleeper.held}
        if not (asleep and not busy and _is_quiet(watched)):
            self._take_room(key)
            moved |= _release_wakes(watched)
        elif not woken:
            self.without_room.add(key)
        if key in self.without_room:
            run.held_wakes = run.held_wakes or {}
            self._due |= {key: None} if woken or run.held_wakes else {}
            return moved
        for by, sleeper in woken.items():
            if not sleeper.has_queued:
                sleeper.has_queued = moved = True
                needs_slot = by.frame.takes_slots and not (by.children or by.holds_slot)
                submit = run.slots.submit if needs_slot else run.slots.submit_unbounded
                submit(partial(self._go_on, watched, by, needs_slot))
        return moved

    def _go_on(self, watched: _Watched, by: ActivePass, needs_slot: bool) -> bool:
        """Says whether it took a slot."""
        if by not in watched.asleep:
            return False
        takes = needs_slot and not by.holds_slot
        by.holds_slot |= takes
        self._wake(watched, by)
        return takes

    def _wake(self, watched: _Watched, by: ActivePass) -> None:
        _release_wakes(watched)  # Its messages may end the run's last pass.
        for message in watched.asleep.pop(by).held:
            _note(watched, message)
            self._handle(message)


def _release_wakes(watched: _Watched) -> bool:
    """Says whether there were any."""
    run = watched.scheduler.run
    steps, run.held_wakes = run.held_wakes or {}, None
    for step in steps:
        watched.scheduler.wake(step)
    return bool(steps)


def is_sleep(message: _Message) -> bool:
    return type(message) is m.ProposeCall and message.call.tool == SLEEP


def _can_wait(run: ActiveRun, message: _Message) -> bool:
    """What became of a tool's call is recorded at once."""
    if isinstance(message, m.CallEnded):
        return run.fold.calls[message.outcome.id].call.tool == SLEEP
    return not isinstance(message, m.AboutCalls)


def _note(watched: _Watched, message: _Message) -> None:
    if isinstance(message, m.ProposeCall):
        watched.calls[message.call.id] = message.call.step, message.reply


def _steps_with_calls(watched: _Watched) -> tuple[set[str], set[str]]:
    """The steps that have a sleep in flight, and those that have any other call."""
    states, sleeping, busy = watched.scheduler.fold.calls, set[str](), set[str]()
    if not watched.has_earlier_calls:
        if watched.scheduler.gate.is_guarding:  # That call isn't on record yet.
            return sleeping, busy
        watched.has_earlier_calls = True
        watched.calls = {i: (s.call.step, None) for i, s in states.items()} | watched.calls
    in_flight = {}
    for call, (step, reply) in watched.calls.items():
        is_sent = call in states and states[call].status is CallStatus.SENT
        if is_sent or (reply and not reply.answered):
            in_flight[call] = step, reply
            (sleeping if is_sent and states[call].call.tool == SLEEP else busy).add(step)
    watched.calls = in_flight
    return sleeping, busy


def _is_quiet(watched: _Watched) -> bool:
    """Whether each pass is asleep or waits for a child flow, and nothing else is under way."""
    run = watched.scheduler.run
    return all(by in watched.asleep or by.children for by in run.passes.values()) and not any(
        frame.queued or frame.checks or frame.closed for frame in run.frames.values()
    )
