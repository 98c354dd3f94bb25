"""Making a call on the runtime's loop for a `def` step, from its thread or a loop of its own."""

import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from types import FrameType
from typing import Any, TypeVar

import anyio

from affidavit.actors.executors.call_site import CallSite, acting_for
from affidavit.actors.mail import loop
from affidavit.actors.usercode.cancellation import Canceller, Unwound, cancel_again
from affidavit.actors.usercode.containment import Error, Value

T = TypeVar("T")
_local = threading.local()


async def on_runtime_loop(site: CallSite, work: Callable[[], Awaitable[T]]) -> T:
    """Await `work` there from any loop. A cancellation counts only if it stops `work`."""
    if site.step_pass.services.on_loop():
        return await work()
    done, soon = loop.new_event(), loop.from_thread()
    forwarded = _ForwardedCall(site, work, loop.current_task(), lambda: soon(done.set))
    cancellation = None
    while not done.is_set():
        try:
            with anyio.CancelScope(shield=cancellation is not None):
                await done.wait()
        except anyio.get_cancelled_exc_class() as raised:
            cancellation = raised
            forwarded.cancel()
    if cancellation is not None:
        if forwarded.outcome is None:
            raise cancellation
        cancel_again(cancellation)
    result: T = forwarded.result()
    return result


def from_thread(site: CallSite, work: Callable[[], Awaitable[Any]]) -> Any:
    """Block this thread until `work` has run on the runtime's loop."""
    done, thread = threading.Event(), threading.get_ident()
    if site.execution.has_record:
        at_end_of_work(site.execution.end_notice(thread))
    forwarded = _ForwardedCall(site, work, thread, done.set)
    done.wait()
    return forwarded.result()


class _ForwardedCall:
    """`work`, in a task of the runtime's loop, for a caller in another thread."""

    def __init__(
        self,
        site: CallSite,
        work: Callable[[], Awaitable[Any]],
        caller: Hashable,
        on_done: Callable[[], object],
    ) -> None:
        self.outcome: Value | Error | None = None
        self._step_pass = step_pass = site.step_pass
        self._work, self._caller, self._on_done = work, caller, on_done
        self._canceller = Canceller()
        self._context = copy_context()
        step_pass.on_close[self._finish] = None
        if step_pass.closed:
            raise site.refusal() or Unwound
        self._soon(self._start)

    def cancel(self) -> None:
        self._soon(self._canceller.cancel)

    def result(self) -> Any:
        if isinstance(self.outcome, Value):
            return self.outcome.value
        raise self.outcome.error if self.outcome else Unwound

    def _soon(self, act: Callable[[], object]) -> None:
        try:
            self._step_pass.services.soon(act)
        except RuntimeError:  # The runtime's loop has closed.
            self._finish()

    def _start(self) -> None:
        if not self._step_pass.closed:
            self._context.run(self._step_pass.services.tasks.start_soon, self._run)

    async def _run(self) -> None:
        try:
            with self._canceller.scope(), suppress(Unwound):
                acting_for.set((loop.current_task(), self._caller))
                self.outcome = Value(await self._work())
        except Exception as error:
            self.outcome = Error(error)
        finally:
            self._finish()

    def _finish(self) -> None:
        self._step_pass.on_close.pop(self._finish, None)
        with suppress(RuntimeError):  # The caller's loop has closed.
            self._on_done()


class _Watch:
    """A thread-local, whose deletion tells that its thread has exited."""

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
