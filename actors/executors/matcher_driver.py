"""Connects the matcher of a step or tool to the event loop: its actions, and its one timer."""

from typing import Protocol

import anyio

from affidavit.actors.executors.outcomes import RecordedPayloads
from affidavit.actors.executors.step_pass import StepPass
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.contracts.matching.history import History, MatchPolicy
from affidavit.contracts.matching.incoming import Action, IncomingCall
from affidavit.contracts.matching.matcher import Matcher
from affidavit.contracts.record.events import CallsOrdered

_LATE_SECONDS = 0.02
_SLACK_SECONDS = 0.1
"""What one pass may spend on threads that are slower than they were in the run."""
_UNSEEN = object()


class Watcher(Protocol):
    """Looks after the code's open waits."""

    def changed(self) -> None: ...

    def close(self) -> None: ...


class Caller(Protocol):
    @property
    def is_in_flight(self) -> bool: ...

    @property
    def is_on_another_loop(self) -> bool: ...

    def carry_out(self, action: Action) -> None: ...

    def wake(self) -> None: ...


class MatcherDriver:
    """After any input to `matcher`, call `act` to carry out what it has decided."""

    __slots__ = (
        "_awaits_yield",
        "_began",
        "_closed",
        "_history",
        "_main_task",
        "_main_tasks_wait",
        "_now",
        "_payloads",
        "_progress",
        "_running_thread",
        "_step_pass",
        "_timer",
        "_waited_in_vain",
        "_waiting_since",
        "_was_given_more_time",
        "callers",
        "canceller",
        "has_winner",
        "matcher",
        "paced_seconds",
        "parked_children",
        "path",
        "policy",
        "watcher",
        "wins",
    )  # fmt: skip

    def __init__(
        self,
        step_pass: StepPass,
        path: str,
        canceller: Canceller,
        policy: MatchPolicy,
        history: History,
        outer: "MatcherDriver | None",
        began: float,
    ) -> None:
        self.path = path
        self.canceller = canceller
        self.policy = policy
        self.matcher: Matcher = Matcher(
            step_pass.token.step,
            path,
            policy,
            history,
            step_pass.moved_writes,
            outer.matcher if outer else None,
        )
        self.callers: dict[IncomingCall, Caller] = {}
        self.paced_seconds = 0.0
        """How long a replay has held its answers back."""
        self.watcher: Watcher | None = None
        self.has_winner = False
        """A wait has ended beside other calls, which its code may be about to give up."""
        self.wins = 0
        """How many waits have."""
        self.parked_children: tuple[tuple[str, int], ...] = ()
        """The path of each child flow that was parked, and `wins` when it was asked for."""
        self._step_pass = step_pass
        self._history = history
        self._payloads: RecordedPayloads | None = None
        self._now = step_pass.services.now
        self._began = began
        self._progress = 0
        self._main_task: object = None
        self._main_tasks_wait = _UNSEEN
        self._waiting_since: float | None = None
        self._timer: loop.CancelScope | None = None
        self._running_thread: tuple[int, loop.CancelScope] | None = None
        """The thread that got the last answer, and the wait for it to yield."""
        self._waited_in_vain = 0.0
        self._awaits_yield = self._was_given_more_time = self._closed = False
        canceller.on_cancel = self._wake_callers
        step_pass.on_close[self.close] = None
        if outer is None:
            step_pass.on_ending = self._stop_noting

    @property
    def payloads(self) -> RecordedPayloads:
        if self._payloads is None:
            store, key = self._step_pass.services.store, self._step_pass.token.key
            self._payloads = RecordedPayloads(store, key, self._history)
        return self._payloads

    def elapsed_us(self) -> int:
        return round((self._now() - self._began) * 10**6)

    def lost_children(self) -> tuple[str, ...]:
        """Once the code has ended, the parked child flows beside which a wait ended."""
        return tuple(path for path, wins in self.parked_children if wins < self.wins)

    def watch(self, main_task: object) -> None:
        """Note what the code's own task waits on, for `has_moved_on`. `None` stops that."""
        self._main_task, self._main_tasks_wait = main_task, _UNSEEN
        if main_task is not None and self.callers and not self._closed:
            self._step_pass.services.tasks.start_soon(self._note_owners_wait)

    def has_moved_on(self) -> bool:
        """Whether that task has got further since the last turn by itself, as by a timeout."""
        wait = self._main_tasks_wait
        return wait is not _UNSEEN and wait != loop.wait_of(self._main_task)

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

    def act(self, *, is_change: bool = True) -> None:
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
        if is_change and self.watcher is not None:
            self.watcher.changed()
        if (
            matcher.cannot_go_on
            and step_pass.ending is None
            and not (self.watcher and matcher.only_children_parked)
        ):
            step_pass.end_with(m.Suspended())
        if (due := self._due()) is not None:
            self._set_timer(due)

    def note_turns(self, *, ended: bool = False) -> None:
        """Queue the turns for the record, ahead of anything that depends on them."""
        if taken := self.matcher.take_turns(ended=ended):
            self._step_pass.unsent_events.append(
                CallsOrdered(self.path, self.policy.attempt, *taken)
            )

    def code_ended(self) -> None:
        """The step's or tool's code has ended."""
        self.matcher.end()
        if self.policy.trial:
            self._step_pass.unsent_events.append(self.matcher.matched())
        self.act()
        self._stop_timer()
        self._wake_callers()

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
        self._timer, progress = None, self.matcher.progress
        if (due := self._due()) is not None and due <= max(self._now(), timer.deadline):
            # While the loop was blocked, the code had no chance to go on. It gets one more.
            self._waiting_since = None
            self._was_given_more_time = (
                not self._was_given_more_time and self._now() - due > _LATE_SECONDS
            )
            if not self._was_given_more_time:
                self.matcher.stall()
        # The watcher waits as long as this timer does, and begins again at each change.
        self.act(is_change=bool(self.matcher.actions) or self.matcher.progress != progress)

    def _stop_timer(self) -> None:
        self._closed = True
        self.watch(None)
        if self.watcher is not None:
            self.watcher.close()
            self.watcher = None
        if self._running_thread is not None:
            self._running_thread[1].cancel()
        if self._timer is not None:
            self._timer.cancel()
