"""One life of the host's process: its clock, its scheduler, and the fault that may end it."""

import errno
from collections import Counter

import anyio

from tests.simulation.loops import LOOPS

_MOST_TASK_STEPS = 100_000
_MOST_SECONDS = 3600


class Process:
    """Once dead it is unwound, but can no longer reach the disk, the world or the person."""

    def __init__(self, fault, random, started_us, longest_stall_seconds, backend="trio"):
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
        self._loop = LOOPS[backend](self)
        self._host = None
        self._ended = False

    def now_us(self):
        return self._started_us + round(self._loop.seconds() * 10**6)

    def unstalled_seconds(self):
        return self._loop.seconds() - self.stalled_seconds

    def stall(self, seconds):
        self.stalled_seconds += seconds
        self._loop.jump(seconds)

    def run(self, host):
        """Returns even if `host` is stuck or never stops, and then sets `hang`."""

        async def main():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(anyio.sleep, _MOST_SECONDS)  # So that a deadlock moves the clock.
                with anyio.CancelScope() as self._host:
                    if self._ended:
                        self._host.cancel()
                    await host()
                tasks.cancel_scope.cancel()

        self._loop.run(main, self._random.random())

    def before_wait(self):
        # With no time between messages, no deadline would ever fall among them.
        if self._random.random() < 0.02:
            self._stall()
        self.check_for_hang()

    def check_for_hang(self):
        if self._counts["scheduler"] > _MOST_TASK_STEPS:
            self._abandon(f"still busy after {_MOST_TASK_STEPS} task steps")
        elif self._loop.seconds() >= _MOST_SECONDS:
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
                self._end_host()
            case "close":
                self._end_host()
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
        self.stall(self._longest_stall_seconds * self._random.random() ** 4)

    def _end_host(self):
        self._ended = True
        if self._host is not None:
            self._host.cancel()

    def _abandon(self, why):
        self.hang = self.hang or why
        self.alive = False
        self._end_host()
        self._loop.abandon()
