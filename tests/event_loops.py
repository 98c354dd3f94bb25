"""Choosing a test's event loop, and running either loop in virtual time.

A virtual clock jumps to the next deadline once every task is idle. A sleep then costs nothing, and
ends only after all that could happen sooner has happened, however slow the machine is. The clock
stands still while a task awaits a thread, such as the store's.

Virtual time doesn't suit a test in which a thread waits for time to pass, or a task for a socket
or a process.
"""

import asyncio
import selectors
from functools import wraps

import anyio.to_thread
import pytest

from affidavit.actors.store.thread import StoreThread

EPOCH_SECONDS = 1_800_000_000
STUCK_THREAD_SECONDS = 30
"""After so long in real time the clock jumps anyway, so that a timeout can end a stuck test."""
WAYS_TO_AWAIT_A_THREAD = (
    (StoreThread, "call"),
    (StoreThread, "finish"),
    (anyio.to_thread, "run_sync"),
    (asyncio, "to_thread"),
)

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"], indirect=True)


def in_virtual_time(test):
    return pytest.mark.anyio(pytest.mark.usefixtures("virtual_time")(test))


class AsyncioClock(selectors.DefaultSelector):
    """What trio's `MockClock` is to trio: as the loop's selector, it jumps in place of waiting."""

    autojump_threshold = 0
    _seconds = 0.0

    def new_loop(self):
        loop = asyncio.SelectorEventLoop(self)
        loop.time = self.current_time
        return loop

    def current_time(self):
        return self._seconds

    def jump(self, seconds):
        self._seconds += seconds

    def select(self, timeout=None):
        if not timeout:
            return super().select(timeout)
        if not (events := super().select(self.autojump_threshold)):
            self.jump(timeout)
        return events


def hold_while_threads_work(clock, monkeypatch):
    awaited = 0

    def count(change):
        nonlocal awaited
        awaited += change
        clock.autojump_threshold = STUCK_THREAD_SECONDS if awaited else 0

    def holding(await_thread):
        @wraps(await_thread)
        async def held(*args, **kwargs):
            count(+1)
            try:
                return await await_thread(*args, **kwargs)
            finally:
                count(-1)

        return held

    for owner, name in WAYS_TO_AWAIT_A_THREAD:
        monkeypatch.setattr(owner, name, holding(getattr(owner, name)))


def drive_wall_clock(clock, monkeypatch):
    """The times in a run's record then agree with the loop's."""
    monkeypatch.setattr(
        "time.time_ns", lambda: EPOCH_SECONDS * 10**9 + round(clock.current_time() * 10**6) * 1000
    )
