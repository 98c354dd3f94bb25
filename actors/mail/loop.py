"""The running event loop's primitives: trio's own on trio, and asyncio's own on asyncio.

anyio would serve for both, but its wrappers add a quarter to the cost of a pure step on trio, and
more on asyncio. They all mix freely, and code that isn't on every step's path uses anyio directly.

trio is imported only once it is running, since it takes a sixth of the package's import time.
"""

import asyncio
import math
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import anyio
import sniffio

if TYPE_CHECKING:
    import trio

Event: TypeAlias = "trio.Event | _AsyncioEvent"
CancelScope: TypeAlias = "trio.CancelScope | anyio.CancelScope"


_CANCEL_AGAIN_SECONDS = 0.05
_thread = sniffio.thread_local

_MOST_ROUNDS = 100


class TaskGroup(Protocol):
    def start_soon(self, work: Callable[..., Any], /, *arguments: Any) -> object: ...


class _AsyncioEvent:
    """As `asyncio.Event`, whose deque would add half to what a caller waiting for a place holds."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] | None = []

    def is_set(self) -> bool:
        return self._waiters is None

    def set(self) -> None:
        waiters, self._waiters = self._waiters, None
        for waiter in waiters or ():
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self) -> None:
        if (waiters := self._waiters) is not None:
            while waiters and waiters[-1].cancelled():
                waiters.pop()
            waiters.append(asyncio.get_running_loop().create_future())
            await waiters[-1]


def on_trio() -> bool:
    return _thread.name == "trio"


def backend() -> str:
    """Raises if no loop is running."""
    return "trio" if sniffio.current_async_library() == "trio" else "asyncio"


def clock() -> Callable[[], float]:
    """A function that gives this loop's time."""
    if on_trio():
        import trio

        return trio.lowlevel.current_clock().current_time
    return asyncio.get_running_loop().time


def now() -> float:
    """As `anyio.current_time`."""
    return clock()()


def new_event() -> Event:
    event: Event = sys.modules["trio"].Event() if on_trio() else _AsyncioEvent()
    return event


def cancel_scope(deadline: float = math.inf) -> CancelScope:
    library = sys.modules["trio"] if on_trio() else anyio
    scope: CancelScope = library.CancelScope(deadline=deadline)
    return scope


def open_task_group() -> AbstractAsyncContextManager[TaskGroup]:
    """For a block that ends only by a cancellation or an error, its own or a task's."""
    if on_trio():
        import trio

        return trio.open_nursery()
    return _AsyncioTasks().opened()


class _AsyncioTasks:
    """anyio's task group would add a quarter to the cost of a pure step, and a tenth to a write's.

    asyncio's own cancels each task only once, which a shielded wait can swallow.
    """

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any] | None] = set()
        self._errors: list[BaseException] = []
        self._block = anyio.CancelScope()
        self._loop = asyncio.get_running_loop()

    def start_soon(self, work: Callable[..., Any], /, *arguments: Any) -> None:
        # `create_task` would run it at once, inside the caller, if the host's tasks start eagerly.
        self._running.add(asyncio.Task(self._run(work, arguments), loop=self._loop))

    async def _run(self, work: Callable[..., Any], arguments: Any) -> None:
        try:
            await work(*arguments)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self._errors.append(error)
            self._block.cancel()
        finally:
            self._running.discard(asyncio.current_task(self._loop))

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[TaskGroup]:
        with self._block:
            try:
                yield self
            finally:
                with anyio.CancelScope(shield=True):
                    while left := [task for task in self._running if task and task.cancel()]:
                        await asyncio.wait(left, timeout=_CANCEL_AGAIN_SECONDS)
        if self._errors:
            raise self._errors[0]


def current_task() -> object:
    if on_trio():
        return sys.modules["trio"].lowlevel.current_task()
    return asyncio.current_task()


async def let_others_run(rounds: int) -> None:
    """So many rounds of the scheduler, or fewer if it shows that no other task is ready."""
    if on_trio():
        for _ in range(rounds):
            await anyio.lowlevel.checkpoint()
        return
    ready = getattr(asyncio.get_running_loop(), "_ready", True)  # uvloop doesn't show it.
    for _ in range(rounds):
        await asyncio.sleep(0)
        if not ready:
            return


async def let_ready_tasks_run() -> None:
    """Until no other task is ready, or for long enough to pass an answer through nested tasks."""
    if not on_trio():
        return await let_others_run(_MOST_ROUNDS)
    import trio

    quiet = 0
    for _ in range(_MOST_ROUNDS):
        await trio.lowlevel.checkpoint()
        # The tasks of the present round aren't counted, and may come after this one.
        quiet = 0 if trio.lowlevel.current_statistics().tasks_runnable else quiet + 1
        if quiet == 3:
            return None


def wait_of(task: object) -> object:
    """Something that stays the same for as long as `task` stays at one `await`."""
    return getattr(task, "_abort_func" if on_trio() else "_fut_waiter", None)


def from_thread() -> Callable[[Callable[[], object]], object]:
    """What any thread can call to have this loop run a function soon."""
    if on_trio():
        import trio

        return trio.lowlevel.current_trio_token().run_sync_soon
    call_soon = asyncio.get_running_loop().call_soon_threadsafe
    return lambda work: call_soon(_call_on_asyncio, work)


async def until_done(future: "Future[Any]") -> None:
    """Wait for a future that any thread may complete. A cancellation leaves it to go on."""
    done, soon = new_event(), from_thread()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            soon(done.set)

    future.add_done_callback(wake)
    await done.wait()


def _call_on_asyncio(work: Callable[[], object]) -> None:
    """anyio finds its loop by the current task, and a callback has none, so it must be told."""
    before, _thread.name = _thread.name, "asyncio"
    try:
        work()
    finally:
        _thread.name = before
