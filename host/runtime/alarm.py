"""Sleeping until a time on the system's clock, which may jump while the loop's own doesn't."""

import math
from collections.abc import Callable

import anyio

_FIRST_NAP_SECONDS = 1.0
_LONGEST_NAP_SECONDS = 60.0
"""A jump forward, as after a suspend, is noticed within this long."""


class Alarm:
    """One task waits for it."""

    def __init__(self, now_us: Callable[[], int]) -> None:
        self._now_us = now_us
        self._at_us: float = math.inf
        self._moved = anyio.Event()

    def set(self, at_us: int) -> None:
        """Have it ring then, unless it is set for an earlier time."""
        if at_us < self._at_us:
            self._at_us = at_us
            self._moved.set()

    async def wait(self) -> None:
        """Return once it rings. It is then not set."""
        nap = _FIRST_NAP_SECONDS
        while (seconds := (self._at_us - self._now_us()) / 10**6) > 0:
            self._moved = anyio.Event()
            with anyio.move_on_after(None if seconds == math.inf else min(seconds, nap)):
                await self._moved.wait()
            nap = _FIRST_NAP_SECONDS if self._moved.is_set() else min(2 * nap, _LONGEST_NAP_SECONDS)
        self._at_us = math.inf
