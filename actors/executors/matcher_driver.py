"""Connects the matcher of a step or tool to the event loop: its actions, and its one timer."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

import anyio

from affidavit.actors.executors.outcomes import RecordedPayloads
from affidavit.actors.executors.step_pass import StepPass
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.contracts.matching.history import NO_HISTORY, History, MatchPolicy
from affidavit.contracts.matching.incoming import Action, IncomingCall
from affidavit.contracts.matching.matcher import Matcher
from affidavit.contracts.record.events import CallsOrdered

_LATE_SECONDS = 0.02
_SLACK_SECONDS = 0.1
"""What one pass may spend on threads that are slower than they were in the run."""
_UNSEEN = object()


class Caller(Protocol):
    def carry_out(self, action: Action) -> None: ...

    def wake(self) -> None: ...


class MatcherDriver:
    """After any input to `matcher`, call `act` to carry out what it has decided."""

    def __init__(
        self,
        step_pass: StepPass,
        path: str,
        canceller: Canceller,
        policy: MatchPolicy,
        history: History,
        outer: "MatcherDriver | None" = None,
    ) -> None:
        self.path = path
        self.canceller = canceller
        self.policy = policy
        self.callers: dict[IncomingCall, Caller] = {}
        self.asked: list[str] = []
        """The name of each tool, wait, map or child flow that the code has asked for."""
        self.locals: dict[object, Any] = {}
        """What integrations keep for as long as the code runs."""
        self.paced_seconds = 0.0
        """How long a replay has held its answers back."""
        self._step_pass = step_pass
        self._history = history
        self._outer = outer
        self._now = step_pass.services.now
        self._began = self._now()
        self.is_used = False
        """Whether it has a `matcher` yet."""
        self._progress = 0
        self._main_task: object = None
        self._main_tasks_wait = _UNSEEN
        self._waiting_since: float | None = None
        self._timer: loop.CancelScope | None = None
        self._running_thread: tuple[int, loop.CancelScope] | None = None
        """The thread that got the last answer, and the wait for it to yield."""
        self._waited_in_vain = 0.0
        self._awaits_yield = self._was_given_more_time = self._closed = False

    @cached_property
    def matcher(self) -> Matcher:
        """Made at the first call, so that code which makes none pays for none."""
        step_pass, outer = self._step_pass, self._outer.matcher if self._outer else None
        self.is_used = True
        self.canceller.on_cancel = self._wake_callers
        step_pass.on_close[self.close] = None
        if outer is None:
            step_pass.on_ending = self._stop_noting
        return Matcher(
            step_pass.token.step,
            self.path,
            self.policy,
            self._history,
            step_pass.moved_writes,
            outer,
        )

    @cached_property
    def payloads(self) -> RecordedPayloads:
        step_pass = self._step_pass
        return RecordedPayloads(step_pass.services.store, step_pass.token.key, self._history)

    def elapsed_us(self) -> int:
        return round((self._now() - self._began) * 10**6)

    def watch(self, main_task: object) -> None:
        """Note what the code's own task waits on, for `has_moved_on`. `None` stops that."""
        self._main_task, self._main_tasks_wait = main_task, _UNSEEN
        if main_task is not None and self.callers and not self._closed:
            self._step_pass.services.tasks.start_soon(self._note_owners_wait)

    def has_moved_on(self) -> bool:
        """Whether that task has got further since the last turn by itself, as by a timeout."""
        wait = self._main_tasks_wait
        return wait is not _UNSEEN and wait != loop.wait_of(self._main_task)

    @property
    def has_record(self) -> bool:
        return self._history is not NO_HISTORY

    def follow(self, thread: int, incoming: IncomingCall) -> None:
        """A thread got an answer. Hold the next until it yields, or for as long as in the run.

        A thread may never be seen to yield, so all such waits share one `divergence_seconds`.
        """
        if (gap_us := self.matcher.gap_us(incoming)) is not None:
            left = self._step_pass.services.settings.divergence_seconds - self._waited_in_vain
            slack = max(0.0, _SLACK_SECONDS - self._waited_in_vain)
            seconds = min(gap_us / 10**6 + slack / 2, left / 2)
            self._running_thread = thread, loop.cancel_scope(self._now() + seconds)

    def thread_yielded(self, thread: int) -> None:
        """It has made its next call, or its work has ended."""
        if self._running_thread is not None and self._running_thread[0] == thread:
            self._running_thread[1].cancel()

    def end_notice(self, thread: int) -> Callable[[], None]:
        """A function by which any thread can call `thread_yielded`. It keeps no pass alive."""
        weak = weakref.ref(self)

        def tell() -> None:
            if (driver := weak()) is not None and not driver._closed:
                with suppress(RuntimeError):  # The runtime's loop has closed.
                    driver._step_pass.services.soon(lambda: driver.thread_yielded(thread))

        return tell

    def act(self) -> None:
        matcher, step_pass = self.matcher, self._step_pass
        while matcher.actions:
            action, incoming = matcher.actions.pop(0)
            if caller := self.callers.get(incoming):
                caller.carry_out(action)
        if self._closed:
            return
        if not matcher.caller_is_running:
            self._running_thread = None
        elif not self._awaits_yield:
            self._awaits_yield = True
            step_pass.services.tasks.start_soon(self._wait_for_yield)
        if matcher.cannot_go_on and step_pass.ending is None:
            step_pass.end_with(m.Suspended())
        if (due := self._due()) is not None:
            self._set_timer(due)

    def note_turns(self, *, ended: bool = False) -> None:
        """Queue the turns for the record, ahead of anything that depends on them."""
        if self.is_used and (taken := self.matcher.take_turns(ended=ended)):
            self._step_pass.unsent_events.append(
                CallsOrdered(self.path, self.policy.attempt, *taken)
            )

    def code_ended(self) -> None:
        """The step's or tool's code has ended."""
        if self.is_used:
            self.matcher.end()
            self.act()
        self._stop_timer()
        self._wake_callers()

    def tool_ended(self) -> None:
        """As `code_ended`, for a tool. Its turns are recorded in case it is sent again."""
        if self.is_used:
            self.code_ended()
            self.note_turns()

    def close(self) -> None:
        self._step_pass.on_close.pop(self.close, None)
        self._stop_timer()
        self._wake_callers()

    def _stop_noting(self, ending: m.Ending) -> None:
        self.matcher.stop(thrown_away=isinstance(ending, m.Suspended) and ending.again)

    def _wake_callers(self) -> None:
        for caller in list(self.callers.values()):
            caller.wake()

    async def _note_owners_wait(self) -> None:
        """An answer passes through the tasks that wait on its caller first, as in `gather`."""
        await loop.let_others_run(4 if loop.on_trio() else 10)
        self._main_tasks_wait = loop.wait_of(self._main_task)

    async def _wait_for_yield(self) -> None:
        if self._running_thread is not None:
            began = self._now()
            with self._running_thread[1] as wait:
                await anyio.sleep_forever()
            self._running_thread = None
            if self._now() >= wait.deadline:
                self._waited_in_vain += wait.deadline - began
        await self._note_owners_wait()
        self._awaits_yield = False
        self.matcher.caller_yielded(self.elapsed_us())
        self.act()

    def _due(self) -> float | None:
        """When the matcher stalls. It counts from the last progress, so no retry loop resets it."""
        matcher = self.matcher
        if matcher.progress != self._progress:
            self._progress, self._waiting_since = matcher.progress, None
        if self._closed or self._step_pass.canceller.cancelled or not matcher.is_waiting:
            return None
        if self._waiting_since is None:
            self._waiting_since = self._now()
        patience = self._step_pass.services.settings.divergence_seconds
        return self._waiting_since + patience + matcher.extra_patience_us / 10**6

    def _set_timer(self, due: float) -> None:
        if self._timer is None:
            self._timer = loop.cancel_scope(due)
            self._step_pass.services.tasks.start_soon(self._time_out, self._timer)
        elif due < self._timer.deadline:
            self._timer.deadline = due

    async def _time_out(self, timer: loop.CancelScope) -> None:
        with timer:
            await anyio.sleep_forever()
        self._timer = None
        if (due := self._due()) is not None and due <= max(self._now(), timer.deadline):
            # While the loop was blocked, the code had no chance to go on. It gets one more.
            self._waiting_since = None
            self._was_given_more_time = (
                not self._was_given_more_time and self._now() - due > _LATE_SECONDS
            )
            if not self._was_given_more_time:
                self.matcher.stall()
        self.act()

    def _stop_timer(self) -> None:
        self._closed = True
        self.watch(None)
        if self._running_thread is not None:
            self._running_thread[1].cancel()
        if self._timer is not None:
            self._timer.cancel()
