"""Seeing the end of the work that a thread makes its calls for."""

import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType

_local = threading.local()


class _Watch:
    """Each thread has one, and drops it on exit."""

    def __init__(self) -> None:
        self.on_end: Callable[[], None] = lambda: None
        self.job: Callable[[], object] = lambda: None

    def __del__(self) -> None:
        self.on_end()


def at_end_of_work(on_end: Callable[[], None]) -> None:
    """Call `on_end` when this thread exits, or has told whoever waits for its job that it is done.

    Only the jobs of a `ThreadPoolExecutor` can be seen, which include `asyncio.to_thread`'s.
    """
    if (watch := getattr(_local, "watch", None)) is None:
        watch = _local.watch = _Watch()
    watch.on_end = on_end
    if (job := _job()) is not None and job is not watch.job():
        watch.job = weakref.ref(job)
        job.add_done_callback(lambda _: on_end())


def _job() -> "Future[object] | None":
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        in_pool = frame.f_globals.get("__name__") == "concurrent.futures.thread"
        job = getattr(frame.f_locals.get("self"), "future", None) if in_pool else None
        if isinstance(job, Future):
            return job
        frame = frame.f_back
    return None
