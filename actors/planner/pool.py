"""The bound on steps in flight, across all runs."""

from collections import deque
from collections.abc import Callable


class Pool:
    def __init__(self, size: int) -> None:
        self._free = size
        self._unbounded: deque[Callable[[], bool]] = deque()
        self._queue: deque[Callable[[], bool]] = deque()

    def submit(self, start: Callable[[], bool], *, first: bool = False) -> None:
        """`start` is called when a slot is free, and says whether it took it."""
        if first:
            self._queue.appendleft(start)
        else:
            self._queue.append(start)

    def submit_unbounded(self, start: Callable[[], bool]) -> None:
        """For work that runs in a slot which is already taken."""
        self._unbounded.append(start)

    def release(self) -> None:
        self._free += 1

    def fill(self) -> None:
        while self._unbounded or (self._free and self._queue):
            if self._unbounded:
                self._unbounded.popleft()()
            elif self._queue.popleft()():
                self._free -= 1
