"""One life of the host's process: its clock, its scheduler, and the fault that may end it."""

import errno
from collections import Counter
from unittest.mock import patch

import trio
import trio.testing
from trio._core import _run as trio_scheduler

_MOST_TASK_STEPS = 100_000
_MOST_SECONDS = 3600


class Process(trio.abc.Instrument):
    """Once dead it is unwound, but can no longer reach the disk, the world or the person."""

    def __init__(self, fault, random, started_us, longest_stall_seconds):
        self.alive = True
        self.fault = fault
        self.struck = False
        self.disk_error = None
        self.hang = None
        self.stalled_seconds = 0.0
        self._random = random
        self._started_us = started_us
        self._longest_stall_seconds = longest_stall_seconds
        self._counts = Counter()
        self._tasks = []
        self._clock = trio.testing.MockClock(autojump_threshold=0)
        self._host = trio.CancelScope()

    def now_us(self):
        return self._started_us + round(self._clock.current_time() * 10**6)

    def run(self, host):
        """Returns even if `host` is stuck or never stops, and then sets `hang`."""

        async def main():
            async with trio.open_nursery() as tasks:
                tasks.start_soon(trio.sleep, _MOST_SECONDS)  # So that a deadlock moves the clock.
                with self._host:
                    await host()
                tasks.cancel_scope.cancel()

        trio_scheduler._r.seed(self._random.random())
        with patch.object(trio_scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True):
            trio.run(main, clock=self._clock, instruments=[self])

    def task_spawned(self, task):
        self._tasks.append(task)

    def task_exited(self, task):
        self._tasks.remove(task)

    def before_task_step(self, task):
        self.reach("scheduler")

    def before_io_wait(self, timeout):
        # With no time between messages, no deadline would ever fall among them.
        if self._random.random() < 0.02:
            self._stall()
        if self._counts["scheduler"] > _MOST_TASK_STEPS:
            self._abandon(f"still busy after {_MOST_TASK_STEPS} task steps")
        elif self._clock.current_time() >= _MOST_SECONDS:
            self._abandon(f"no end after {_MOST_SECONDS} virtual seconds")

    def reach(self, place):
        """Count a point at which the fault could strike, and let it if its turn has come."""
        self._counts[place] += 1
        fault = self.fault
        if fault is None or (fault.place, fault.count) != (place, self._counts[place]):
            return
        self.struck = True
        match fault.kind:
            case "kill" | "power cut":
                self.alive = False
                self._host.cancel()
            case "close":
                self._host.cancel()
            case "full disk":
                self.disk_error = errno.ENOSPC
            case "failed sync":
                self.disk_error = errno.EIO

    def at_disk(self, operation):
        failed_before = self.disk_error
        self.reach("disk")
        if operation == "sync":
            self.reach("sync")
            if self._random.random() < 0.2:
                self._stall()
        if not self.alive:
            return errno.EIO
        if self.disk_error == errno.ENOSPC:
            return None if operation == "remove" else errno.ENOSPC
        # A sync fails only once, so that a store which carried on would be believed.
        return None if failed_before else self.disk_error

    def _stall(self):
        seconds = self._longest_stall_seconds * self._random.random() ** 4
        self.stalled_seconds += seconds
        self._clock.jump(seconds)

    def _abandon(self, why):
        """Stuck tasks may be shielded from a cancellation, so every shield is taken away."""
        self.hang = self.hang or why
        self.alive = False
        self._host.cancel()
        for task in self._tasks:
            status = task._cancel_status
            while status is not None:
                status._scope.shield = False
                status = status.parent
