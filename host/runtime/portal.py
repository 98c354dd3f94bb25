"""Running an event loop for code that doesn't await, in a thread of its own or in this one."""

import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from affidavit.actors.system import HostLoop
from affidavit.contracts.refusals import Refusal, closed_runtime
from affidavit.defaults import BACKENDS

T = TypeVar("T")
_NEEDED_AS_THEY_ARE = ("threading", "queue", "select", "selectors", "socket")


def check_unpatched() -> None:
    """Refuse a process that gevent has patched.

    trio can't start there, and every greenlet would seem to be running asyncio's loop.
    """
    monkey = sys.modules.get("gevent.monkey")
    if monkey and (patched := list(filter(monkey.is_module_patched, _NEEDED_AS_THEY_ARE))):
        raise Refusal(
            "backend.mismatch",
            f"gevent has patched this process ({', '.join(patched)}), and a runtime needs real "
            "threads for its store and its event loop. Run flows in a process that is not "
            "patched, such as a worker of `gunicorn -k gthread` or `celery -P threads`.",
        )


def running_backend() -> str | None:
    """The library of the event loop that is running in this thread, if one is."""
    try:
        cancelled = anyio.get_cancelled_exc_class()
    except anyio.NoEventLoopError:
        return None
    return cancelled.__module__.partition(".")[0]


def checked_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise Refusal(
            "option.invalid", f'backend={backend!r:.80} is not valid. Give "trio" or "asyncio".'
        )
    return backend


class Portal:
    """Makes blocking calls into an event loop that runs in another thread."""

    def __init__(self, portal: BlockingPortal, loop: HostLoop) -> None:
        self._portal = portal
        self._loop = loop
        # A call handed to a loop that is stopping would never be answered. The lock is
        # re-entrant because the garbage collector can close an iterator while it is held.
        self._lock = threading.RLock()
        self._open = True

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """`work` sees the caller's context variables, and Ctrl-C cancels it."""
        self._loop.check_blocking()
        _check_not_nested(self._loop.backend)
        with self._lock:
            if not self._open:
                raise closed_runtime()
            future = self._portal.start_task_soon(work)
        try:
            return future.result()
        except CancelledError:
            raise closed_runtime() from None
        finally:
            future.cancel()

    @contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Enter `manager` on the loop. Once the block is left, no more calls are taken."""
        wrapped = self._portal.wrap_async_context_manager(manager)
        value = wrapped.__enter__()
        try:
            yield value
        finally:
            if self._loop.is_in_this_process():
                with self._lock:
                    self._open = False
                # The caller's exception stays here: a KeyboardInterrupt would stop an asyncio loop.
                wrapped.__exit__(None, None, None)

    def stop(self) -> None:
        """Stop the loop. A forked child does nothing, since the loop's thread is the parent's."""
        if self._loop.is_in_this_process():
            with suppress(RuntimeError):  # It has stopped by itself.
                self._portal.call(self._portal.stop, True)


def _check_not_nested(backend: str) -> None:
    if backend == running_backend() == "trio":
        raise Refusal(
            "call.on_loop",
            "trio doesn't let one of its loops block on another. Use `async with "
            "af.open_runtime(...) as runtime` here.",
        )


@contextmanager
def open_portal(backend: str) -> Iterator[Portal]:
    """Start an event loop in a new thread. However the block ends, the thread has ended too."""
    check_unpatched()
    _check_not_nested(checked_backend(backend))
    opened: Future[Portal] = Future()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            opened.set_result(Portal(portal, HostLoop()))
            await portal.sleep_until_stopped()

    def run() -> None:
        try:
            anyio.run(serve, backend=backend)
        except BaseException as error:
            if not opened.done():
                opened.set_exception(error)

    # Not anyio's `start_blocking_portal`, which a forked child would wait for ever to leave.
    thread = threading.Thread(target=run, name="affidavit", daemon=True)
    thread.start()
    try:
        yield opened.result()
    finally:
        if opened.exception() is None:
            opened.result().stop()
        thread.join()


def run_to_end(work: Callable[[], Awaitable[T]], backend: str) -> T:
    """Run `work` in this thread, or in another if a loop runs here, as in a notebook."""
    check_unpatched()
    if running_backend() is None:
        return anyio.run(work, backend=checked_backend(backend))
    with open_portal(backend) as portal:
        return portal.call(work)
