"""The event loops that a process can run on, each with a clock that the simulator moves.

A loop tells its process of each task step and each wait, and can be abandoned when it hangs.
"""

import asyncio
import gc
import selectors
import time
from contextlib import suppress
from unittest.mock import patch

import trio
import trio.testing
from trio._core import _run as trio_scheduler

_IDLE_REAL_SECONDS = 0.001
_TICK_SECONDS = 0.02
_MOST_ROUNDS_TO_UNWIND = 1000


class TrioLoop(trio.abc.Instrument):
    def __init__(self, process):
        self._process = process
        self._tasks = []
        self._rounds_abandoned = 0
        self._clock = trio.testing.MockClock(autojump_threshold=0)

    def seconds(self):
        return self._clock.current_time()

    def jump(self, seconds):
        self._clock.jump(seconds)

    def run(self, main, seed):
        trio_scheduler._r.seed(seed)
        with patch.object(trio_scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True):
            try:
                trio.run(main, clock=self._clock, instruments=[self])
            except trio.TrioInternalError:
                if self._rounds_abandoned <= _MOST_ROUNDS_TO_UNWIND:
                    raise
                self._discard_tasks()

    def _discard_tasks(self):
        """Left to the collector, they would unwind in the middle of a later seed's loop."""
        while self._tasks:
            with suppress(BaseException):
                self._tasks.pop().coro.close()
        gc.collect()

    def abandon(self):
        """Stuck tasks may be shielded from a cancellation, so every shield is taken away."""
        self._rounds_abandoned += 1
        if self._rounds_abandoned > _MOST_ROUNDS_TO_UNWIND:
            self._clock.current_time = self._break_down
            return
        for task in self._tasks:
            status = task._cancel_status
            while status is not None:
                status._scope.shield = False
                status = status.parent

    def _break_down(self):
        """The only way out of a loop whose task swallows every cancellation."""
        del self._clock.current_time
        raise RuntimeError("a task would not unwind")

    def task_spawned(self, task):
        self._tasks.append(task)

    def task_exited(self, task):
        self._tasks.remove(task)

    def before_task_step(self, task):
        self._process.reach("scheduler")

    def before_io_wait(self, timeout):
        self._process.before_wait()


class ThreadedLoop(TrioLoop):
    """A thread may be at work while the loop is idle, so time passes only a tick at a time."""

    def __init__(self, process):
        super().__init__(process)
        self._clock = _TickingClock()
        self._wait_began = 0.0

    def before_io_wait(self, timeout):
        if timeout == 0:
            super().before_io_wait(timeout)
        else:
            self._process.check_for_hang()
        self._wait_began = time.monotonic()

    def after_io_wait(self, timeout):
        if 0 < timeout <= time.monotonic() - self._wait_began:
            self._clock.tick()


class _TickingClock(trio.abc.Clock):
    def __init__(self):
        self._seconds = self._deadline = 0.0

    def start_clock(self):
        pass

    def current_time(self):
        return self._seconds

    def deadline_to_sleep_time(self, deadline):
        self._deadline = deadline
        return _IDLE_REAL_SECONDS if deadline > self._seconds else 0

    def jump(self, seconds):
        self._seconds += seconds

    def tick(self):
        self._seconds = max(self._seconds, min(self._deadline, self._seconds + _TICK_SECONDS))


class AsyncioLoop(selectors.SelectSelector):
    """Stands in for the loop's selector, and moves the clock where that would wait."""

    def __init__(self, process):
        super().__init__()
        self._process = process
        self._seconds = 0.0
        self._loop = None

    def seconds(self):
        return self._seconds

    def jump(self, seconds):
        self._seconds += seconds

    def run(self, main, seed):
        self._loop = loop = asyncio.SelectorEventLoop(self)
        loop.time = self.seconds
        # The simulated code leaves tasks behind on purpose, and never asks how they ended.
        loop.set_exception_handler(lambda *_: None)
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(main())
        except RuntimeError:
            if not self._process.hang:
                raise

    def abandon(self):
        self._loop.stop()

    def select(self, timeout=None):
        for _ in range(max(1, len(self._loop._ready))):
            self._process.reach("scheduler")
        due = self._seconds + (60 if timeout is None else timeout)
        self._process.before_wait()
        events = super().select(0)
        if not (events or self._loop._ready):
            self._seconds = max(self._seconds, due)
        return events


LOOPS = {"trio": TrioLoop, "asyncio": AsyncioLoop, "threads": ThreadedLoop}
