"""The bound on steps in flight, across all runs."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable


class Pool:
    def __init__(self, size: int) -> None:
        self._free = size
        self._unbounded: deque[Callable[[], bool]] = deque()
        self._queue: deque[Callable[[], bool]] = deque()
        self._alarms: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    @property
    def next_alarm(self) -> float:
        return self._alarms[0][0] if self._alarms else math.inf

    def submit(self, start: Callable[[], bool], *, first: bool = False) -> None:
        """`start` is called when a slot is free, and says whether it took it."""
        if first:
            self._queue.appendleft(start)
        else:
            self._queue.append(start)

    def submit_unbounded(self, start: Callable[[], bool]) -> None:
        """For work that runs in a slot which is already taken."""
        self._unbounded.append(start)

    def set_alarm(self, at: float, ring: Callable[[], None]) -> None:
        """For work whose time can run out in the queue. It may not ring once the queue is empty."""
        if at < math.inf:
            heapq.heappush(self._alarms, (at, next(self._numbers), ring))

    def ring_alarms(self, now: float) -> None:
        while self.next_alarm <= now:
            heapq.heappop(self._alarms)[2]()

    def release(self) -> None:
        self._free += 1

    def fill(self) -> None:
        while self._unbounded or (self._free and self._queue):
            if self._unbounded:
                self._unbounded.popleft()()
            elif self._queue.popleft()():
                self._free -= 1
        if not self._queue:
            self._alarms.clear()
