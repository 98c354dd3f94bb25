"""Where callers wait while `max_runs` others are being served, before their inputs are copied."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio


class Door:
    """The planner keeps the limit itself. This only keeps the queue before it from growing."""

    def __init__(self, max_runs: int) -> None:
        self._places = anyio.Semaphore(max_runs, fast_acquire=True)
        self._inside: Counter[str | None] = Counter()

    @asynccontextmanager
    async def entered(self, run_id: str | None) -> AsyncIterator[None]:
        """A caller who only joins another's run doesn't wait."""
        if run_id is not None and run_id in self._inside:
            yield
            return
        async with self._places:
            self._inside[run_id] += 1
            try:
                yield
            finally:
                self._inside[run_id] -= 1
                if not self._inside[run_id]:
                    del self._inside[run_id]
