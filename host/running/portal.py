"""An event loop in a thread of its own, and calls to it from any other."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import TypeVar

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from affidavit.contracts.refusals import Refusal, closed_runtime

T = TypeVar("T")

BACKENDS = ("trio", "asyncio")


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
    def __init__(self, portal: BlockingPortal, backend: str) -> None:
        self._portal = portal
        self._backend = backend
        self._process = os.getpid()
        self._thread = portal.call(threading.get_ident)
        # A call handed to a loop that is stopping would never be answered. The lock is
        # re-entrant because the garbage collector can close an iterator while it is held.
        self._door = threading.RLock()
        self._open = True

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """`work` sees the caller's context variables, and Ctrl-C cancels it."""
        self._check_caller()
        with self._door:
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
        """Once the block is left, no more calls are taken."""
        wrapped = self._portal.wrap_async_context_manager(manager)
        value = wrapped.__enter__()
        try:
            yield value
        finally:
            with self._door:
                self._open = False
            # The caller's exception stays here: a KeyboardInterrupt would stop an asyncio loop.
            wrapped.__exit__(None, None, None)

    def _check_caller(self) -> None:
        if os.getpid() != self._process:
            raise Refusal(
                "runtime.closed",
                "This runtime was opened before the process forked, and its thread was left "
                "behind. Open one in each worker, after the fork.",
            )
        if self._open and threading.get_ident() == self._thread:
            raise Refusal(
                "call.on_loop",
                "A blocking call from an async step or tool would stop the runtime that it waits "
                "for. Use `ctx.run` for a child flow, or make the step a plain `def`.",
            )
        _check_not_nested(self._backend)


def _check_not_nested(backend: str) -> None:
    if backend == running_backend() == "trio":
        raise Refusal(
            "call.on_loop",
            "trio doesn't let one of its loops block on another. Use `async with "
            "af.open_runtime(...) as runtime` here.",
        )


@contextmanager
def open_portal(backend: str) -> Iterator[Portal]:
    """However the block ends, the thread has ended too."""
    _check_not_nested(checked_backend(backend))
    with start_blocking_portal(backend, name="affidavit") as portal:
        yield Portal(portal, backend)


def run_to_end(work: Callable[[], Awaitable[T]], backend: str | None = None) -> T:
    """By default on trio, but on asyncio where a loop is running already, as in a notebook."""
    if running_backend() is None:
        return anyio.run(work, backend=checked_backend("trio" if backend is None else backend))
    with open_portal("asyncio" if backend is None else backend) as portal:
        return portal.call(work)
