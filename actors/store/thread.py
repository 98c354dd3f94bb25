"""The store's own thread, so that users' threads can't starve it and its calls can't overlap."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio

from affidavit.actors.mail import loop

T = TypeVar("T")

_BRIEF_SECONDS = 0.001
_WEIGHT = 1 / 8
"""Of the latest duration in the moving average."""


class StoreThread:
    def __init__(self, *, blocking: bool) -> None:
        """A disk that never blocks gets no thread."""
        self.blocking = blocking
        self._thread = ThreadPoolExecutor(1, "affidavit-store")
        self._average_seconds = 2 * _BRIEF_SECONDS  # The disk has yet to show that it is fast.

    async def call(self, work: Callable[[], T]) -> T:
        """If cancelled, `work` still runs to its end, so that no commit is torn."""
        if not self.blocking:
            return work()
        done = self._submit(work)
        await loop.until_done(done)
        return done.result()

    async def call_inline_if_fast(self, work: Callable[[], None]) -> None:
        """As `call`, for work that is often over sooner than a thread can wake and answer.

        While it is so on average, it is done on the loop. Even a fast disk is slow now and then.
        """
        if self._average_seconds < _BRIEF_SECONDS:
            seconds = _seconds_taken(work)
        else:
            seconds = await self.call(partial(_seconds_taken, work))
        self._average_seconds += (seconds - self._average_seconds) * _WEIGHT

    async def finish(self, work: Callable[[], T], if_abandoned: Callable[[T], object]) -> T:
        """As `call`, but a cancellation waits for `work`, and its result goes to `if_abandoned`."""
        if not self.blocking:
            return work()
        done = self._submit(work)
        try:
            with anyio.CancelScope(shield=True):
                await _ended_whatever_cancels(done)
        except BaseException:
            if done.exception() is None:
                if_abandoned(done.result())
            raise
        return done.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, work: Callable[[], T]) -> "Future[T]":
        return self._thread.submit(contextvars.copy_context().run, work)


def _seconds_taken(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


async def _ended_whatever_cancels(done: "Future[T]") -> None:
    try:
        await loop.until_done(done)
    except asyncio.CancelledError:
        while not done.done():
            with suppress(asyncio.CancelledError):
                await loop.until_done(done)
        raise
